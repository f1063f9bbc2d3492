"""Checks libgraft through ctypes against fp64 and PyTorch's autograd.

Without a GPU the C interface is checked on the CPU and the rest is skipped, unless
GRAFT_REQUIRE_GPU=1. GRAFT_LIBRARY names the library. It also runs as a script.
"""

import ctypes
import itertools
import math
import os
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent.parent
LIBRARY = os.environ.get("GRAFT_LIBRARY", ROOT / "build/lib/libgraft.so")
ON_GPU = torch.cuda.is_available() or os.environ.get("GRAFT_REQUIRE_GPU") == "1"
DEVICE = "cuda" if ON_GPU else "cpu"
needs_gpu = unittest.skipUnless(ON_GPU, "needs a GPU")
# As reference::Tolerance: of max|got - fp64| / max(1, max|fp64|), and of the
# relative error in the norm.
TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 2.5e-2}


class DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


def tensor_fields(names):
    return [(name, ctypes.POINTER(DLTensor)) for name in names.split()]


class AttentionArgs(ctypes.Structure):
    _fields_ = [
        ("size", ctypes.c_size_t),
        *tensor_fields("query key value output log_sum_exp bias mask sinks alibi"),
        ("scale", ctypes.c_double),
        ("softcap", ctypes.c_double),
        ("causal", ctypes.c_int64),
        ("window", ctypes.c_int64),
        ("kernel", ctypes.c_char_p),
    ]


class BackwardArgs(ctypes.Structure):
    _fields_ = [
        ("size", ctypes.c_size_t),
        *tensor_fields("output_gradient query_gradient key_gradient value_gradient"),
        ("nondeterministic", ctypes.c_int64),
        ("kernel", ctypes.c_char_p),
    ]


def dlpack(x):
    sizes = ctypes.c_int64 * x.ndim
    code = 4 if x.dtype == torch.bfloat16 else 2
    place = (2, x.device.index) if x.is_cuda else (1, 0)
    layout = (sizes(*x.shape), sizes(*x.stride()))
    bits = 8 * x.element_size()
    return ctypes.pointer(DLTensor(x.data_ptr(), place, x.ndim, code, bits, 1, *layout))


def current_stream():
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream if ON_GPU else 0)


def random_tensors(dtype, *shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(s, generator=generator).to(DEVICE, dtype) for s in shapes]


def poisoned(*like):
    return [torch.full_like(x, math.nan) for x in like]


def by_autograd(q, k, v, d_o, dtype, scale, causal, window=0, softcap=0):
    """O, L, dQ, dK and dV of attention spelled out in `dtype`."""
    inputs = [x.detach().to(dtype).requires_grad_() for x in (q, k, v)]
    q, k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in inputs)
    scores = scale * (q @ k.mT)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    keys = torch.arange(k.shape[2], device=DEVICE)
    behind = keys[-q.shape[2] :, None] - keys
    if causal:
        scores = scores.masked_fill(behind < 0, -math.inf)
    if window:
        scores = scores.masked_fill(behind >= window, -math.inf)
    o = scores.softmax(-1) @ v
    return [o, scores.logsumexp(-1), *torch.autograd.grad(o, inputs, d_o.to(dtype))]


def by_pytorch_attention(q, k, v, d_o, scale, causal):
    """O, dQ, dK and dV of PyTorch's own kernel."""
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    o = torch.nn.functional.scaled_dot_product_attention(
        *inputs, scale=scale, is_causal=causal
    )
    return [o, *torch.autograd.grad(o, inputs, d_o)]


class AgainstPyTorch(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.graft = ctypes.CDLL(str(LIBRARY))
        cls.graft.graft_last_error.restype = ctypes.c_char_p

    def call(self, function, *arguments):
        code = getattr(self.graft, function)(*arguments, current_stream())
        self.assertEqual(code, 0, self.graft.graft_last_error())

    def by_cuflash(self, q, k, v, d_o, scale, causal):
        o, sums, d_q, d_k, d_v = results = poisoned(q, q[..., 0].clone(), q, k, v)
        for name, tensors in [
            ("forward", (q, k, v, o, sums)),
            ("backward", (q, k, v, o, sums, d_o, d_q, d_k, d_v)),
        ]:
            self.call(
                f"cuflash_attention_{name}_f{8 * q.element_size()}",
                *(ctypes.c_void_p(x.data_ptr()) for x in tensors),
                *q.shape,
                ctypes.c_float(scale),
                ctypes.c_bool(causal),
            )
        return results

    def assert_near(self, results, expected, tolerance):
        for i, (got, want) in enumerate(zip(results, expected, strict=True)):
            want = want.detach().double()
            error = got.double() - want
            worst = error.abs().max() / want.abs().max().clamp(min=1)
            self.assertLessEqual(worst.item(), tolerance, f"result {i}")
            # With one key, or a scale of 0, some gradients are exactly zero.
            if want.abs().max() > 1e-3:
                relative = error.norm() / want.norm()
                self.assertLessEqual(relative.item(), tolerance, f"result {i}")

    @needs_gpu
    def test_cuflash_gradients(self):
        for name, width, causal, length in itertools.product(
            ["float32", "float16"], [32, 64, 128], [False, True], [77, 300]
        ):
            with self.subTest(dtype=name, width=width, causal=causal, length=length):
                x = random_tensors(getattr(torch, name), *4 * [(2, 3, length, width)])
                scale = ctypes.c_float(width**-0.5).value
                got = self.by_cuflash(*x, scale, causal)
                exact = by_autograd(*x, torch.float64, scale, causal)
                self.assert_near(got, exact, TOLERANCES[name])
                # Each of the two may be that far from the truth.
                theirs = by_pytorch_attention(*x, scale, causal)
                self.assert_near([got[0], *got[2:]], theirs, 2 * TOLERANCES[name])

    def test_c_interface_gradients_of_strided_grouped_heads(self):
        options = {"causal": True, "window": 50, "softcap": 20}
        shapes = [(2, 70, 4, 64), (2, 131, 2, 64), (2, 131, 2, 64), (2, 70, 4, 64)]
        x = [t.transpose(1, 2) for t in random_tensors(torch.bfloat16, *shapes)]
        q, k, v, d_o = x
        o, sums, *gradients = got = poisoned(q, q[..., 0].float(), q, k, v)
        forward = AttentionArgs(
            ctypes.sizeof(AttentionArgs), *map(dlpack, (q, k, v, o, sums)), **options
        )
        backward = BackwardArgs(
            ctypes.sizeof(BackwardArgs), *map(dlpack, (d_o, *gradients))
        )
        self.call("graft_attention", ctypes.byref(forward))
        self.call("graft_attention_backward", *map(ctypes.byref, (forward, backward)))
        exact = by_autograd(*x, torch.float64, 1 / 8, **options)
        self.assert_near(got, exact, TOLERANCES["bfloat16"])

    @needs_gpu
    def test_eight_threads_on_eight_streams(self):
        shapes = 4 * [(2, 3, 300, 64)]
        cases = [random_tensors(torch.float16, *shapes, seed=i) for i in range(8)]
        alone = [self.by_cuflash(*x, 0.125, True) for x in cases]
        torch.cuda.synchronize()

        def repeat(x):
            with torch.cuda.stream(torch.cuda.Stream()):
                return [self.by_cuflash(*x, 0.125, True) for _ in range(20)]

        with ThreadPoolExecutor(8) as pool:
            together = list(pool.map(repeat, cases))
        torch.cuda.synchronize()
        for expected, runs in zip(alone, together, strict=True):
            for results in runs:
                self.assertTrue(all(map(torch.equal, results, expected)))

    @needs_gpu
    def test_a_graph_that_pytorch_captures_follows_its_inputs(self):
        x = random_tensors(torch.float16, *4 * [(2, 3, 300, 64)])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = self.by_cuflash(*x, 0.125, True)
        for _ in range(2):
            x[0].mul_(-0.5)
            graph.replay()
            direct = self.by_cuflash(*x, 0.125, True)
            self.assertTrue(all(map(torch.equal, replayed, direct)))


if __name__ == "__main__":
    unittest.main()
