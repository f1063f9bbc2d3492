"""torch.compile with Graft. Most cases skip Inductor's code generation."""

import logging
import math
import os
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

import graft.torch  # noqa: E402
from check_compile import architecture, spelt, with_graft  # noqa: E402
from spellings import SPELLINGS, lead, operands, scores  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402


class Compiled:
    """Keeps the remarks, and the ATen ops that are left once dead code is gone."""

    def __init__(self, function, **options):
        torch.compiler.reset()
        self.remarks, self.ops, self.graphs = [], [], 0
        self.eager = function
        self.call = torch.compile(function, backend=self.backend, **options)

    def backend(self, module, inputs):
        from functorch.compile import make_boxed_func
        from torch._dynamo.backends.common import aot_autograd

        def keep(graph, _):
            self.ops += [str(node.target) for node in graph.graph.nodes]
            return make_boxed_func(graph)

        remarks = graft.torch.fuse(module)
        compiled = aot_autograd(fw_compiler=keep)(module, inputs)
        self.remarks += remarks
        self.graphs += 1
        return compiled

    @property
    def fused(self):
        return [remark["fused"] for remark in self.remarks]

    def check(self, *inputs, tolerance=2e-5):
        """Results, strides, gradients and changed inputs are those of eager PyTorch."""
        sides = []
        for function in (self.call, self.eager):
            own = tree_map_only(torch.Tensor, copy, inputs)
            torch.manual_seed(1)
            results = tree_leaves(function(*own))
            strides = [x.stride() for x in results]
            losses = [(x * x).sum() for x in results if x.requires_grad]
            if losses:
                sum(losses).backward()
            tensors = [x for x in own if isinstance(x, torch.Tensor)]
            sides.append((results, strides, tensors, [x.grad for x in tensors]))
        torch.testing.assert_close(
            *sides, rtol=tolerance, atol=tolerance, equal_nan=True
        )
        return self


def copy(x):
    return x.detach().clone().requires_grad_(x.requires_grad)


def on(device, tensors, gradients=False):
    return [x.to(device).requires_grad_(gradients) for x in tensors]


def causal(q, k, v):
    return scores(q, k).masked_fill(lead(q, k) > 0, -math.inf).softmax(-1) @ v


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_fused_and_nothing_of_it_is_left(name, device):
    function, calls, sites = spelt(name)
    inputs = on(device, calls[0])
    tolerance = 4e-3 if inputs[0].dtype == torch.float16 else 2e-5
    compiled = Compiled(function).check(*inputs, tolerance=tolerance)
    assert sum(compiled.fused) == compiled.ops.count("graft.fused.default") == sites
    assert any("mm." in op for op in compiled.ops) == (sites == 0)


@pytest.mark.parametrize("name", ["gpt_oss", "mpnet"])
@torch.no_grad()
def test_every_site_of_an_architecture_is_fused(name):
    pytest.importorskip("transformers")
    function, calls, sites = architecture(name)
    fused, error = with_graft((function, calls[:1], sites), "eager")
    assert fused == [sites] and error <= 1


@pytest.mark.parametrize(
    "name",
    ["causal_top_left", "custom_score_function", "head_80_value_48", "gqa_interleaved"],
)
def test_one_graph_serves_every_length(name, device):
    spelling = SPELLINGS[name]
    compiled = Compiled(spelling.function, dynamic=True)
    for lengths in (5, 9), (7, 40), (33, 18):
        compiled.check(*on(device, spelling.inputs(*lengths)))
    assert compiled.fused == [True]


def test_lengths_share_plans(device):
    from graft.torch._fused import session_for

    compiled = Compiled(causal, dynamic=True)
    before = session_for.cache_info().misses
    for keys in range(33, 65, 3):
        compiled.check(*on(device, operands(5, keys)))
    assert compiled.fused == [True]
    assert session_for.cache_info().misses - before <= 1


def test_scalars_that_change_are_followed(device):
    def function(q, k, v, scale, past):
        ahead = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None] > past
        s = q @ k.mT * scale * math.log(k.shape[2])
        return s.masked_fill(ahead.to(q.device), -math.inf).softmax(-1) @ v

    compiled = Compiled(function)
    for keys, scale, past in (9, 0.1, 2), (12, 0.2, 3), (14, 0.05, 1), (14, 0.05, -1):
        compiled.check(*on(device, operands(5, keys)), scale, past)
    assert all(compiled.fused)


def written_in_place(q, k, v):
    s = q @ k.mT
    s *= 0.2
    s.masked_fill_(lead(q, k) > 0, -math.inf)
    s -= s.amax(-1, keepdim=True)
    s.exp_()
    out = s @ v
    out.div_(s.sum(-1, keepdim=True))
    return out


def operand_changed_within(q, k, v):
    s = scores(q, k)
    q.zero_()
    k[:, 1] += 1
    v[:, :, 2:4] = 3
    return s.softmax(-1) @ v


def result_changed_through_a_view(q, k, v):
    out = causal(q, k, v)
    out.transpose(1, 2)[:, 0].add_(1)
    return out


def divided_through_a_view(q, k, v):
    weights = scores(q, k).exp()
    out = weights @ v
    flat = out.view(-1)
    out /= weights.sum(-1, keepdim=True)
    return flat


def mask_written_in_parts(q, k, v):
    mask = q.new_zeros(q.shape[2], k.shape[2])
    row = mask[1]
    mask[:, 6:] = -math.inf
    row[2] = -math.inf
    mask.unsqueeze_(0)
    return (scores(q, k) + mask).softmax(-1) @ v


def scores_written_in_parts(q, k, v):
    s = scores(q, k)
    s[..., 0] = 0
    return s.softmax(-1) @ v


def heads_joined(q, k, v):
    return causal(q, k, v).transpose(1, 2).contiguous().view(2, 5, -1)


def unknown_ops_around(q, k, v):
    q, k = torch.fft.fft(q).real, k.sort(-1).values.cumprod(0)
    bias = torch.atan2(q[..., :1], k[..., :1].mT)
    return torch.lgamma((scores(q, k) + bias).softmax(-1) @ v + 9)


def one_after_another(q, k, v):
    return causal(causal(q, k, v), k, v)


@pytest.mark.parametrize(
    "function",
    [
        written_in_place,
        operand_changed_within,
        result_changed_through_a_view,
        divided_through_a_view,
        mask_written_in_parts,
        heads_joined,
        unknown_ops_around,
        one_after_another,
    ],
)
def test_writes_aliases_and_unknown_ops_keep_their_meaning(function, device):
    compiled = Compiled(function).check(*on(device, operands(5, 9)))
    assert compiled.fused and all(compiled.fused)


def test_scores_that_are_overwritten_in_part_give_the_same_answer(device):
    Compiled(scores_written_in_parts).check(*on(device, operands(5, 9)))


def test_the_result_is_written_where_its_reader_wants_it(device):
    compiled = Compiled(heads_joined).check(*on(device, operands(5, 9)))
    assert not any("clone" in op for op in compiled.ops)


def test_inputs_that_share_memory_see_each_others_writes():
    def function(q, k, v):
        k.mul_(2)
        return causal(q, k, v)

    compiled, results = Compiled(function), []
    for call in (compiled.call, function):
        q, both = torch.ones(2, 4, 5, 32), torch.arange(2560.0).view(2, 4, 10, 32).sin()
        results.append(call(q, both[:, :, 1:], both[:, :, :-1]))
    torch.testing.assert_close(*results)
    assert compiled.fused == [True]


def test_pytorchs_own_attention_is_a_site(device):
    def function(q, k, v, mask):
        first = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return functional.scaled_dot_product_attention(first, k, v, attn_mask=mask)

    mask = torch.rand(5, 9, device=device) < 0.6
    assert (
        Compiled(function).check(*on(device, operands(5, 9)), mask).fused == [True] * 2
    )


@torch.no_grad()
def test_a_site_within_one_call_is_found(device):
    layer = torch.nn.MultiheadAttention(32, 4).to(device).eval()
    compiled = Compiled(lambda x, y: layer(x, y, y)[0])
    compiled.check(*on(device, [torch.randn(5, 2, 32), torch.randn(9, 2, 32)]))
    assert compiled.fused == [True]


def test_dropout_leaves_a_site_alone_and_the_remark_names_the_line():
    def function(q, k, v):
        return functional.dropout(scores(q, k).softmax(-1), 0.5) @ v

    (remark,) = Compiled(function).check(*operands(5, 9)).remarks
    assert not remark["fused"]
    assert remark["node"].startswith(
        f"test_compile.py:{function.__code__.co_firstlineno + 1}"
    )


@pytest.mark.parametrize("gradients", [False, True])
def test_autocast_gives_a_kernel_of_its_type(gradients, device):
    def function(q, k, v):
        with torch.autocast(device, torch.bfloat16):
            return causal(q * 0.3, k, v)

    inputs = on(device, operands(5, 9), gradients)
    (remark,) = Compiled(function).check(*inputs, tolerance=4e-2).remarks
    assert remark["fused"] and remark["description"].startswith("bf16")
    assert not torch.is_autocast_enabled(device)


def test_inference_mode(device):
    with torch.inference_mode():
        compiled = Compiled(written_in_place).check(*on(device, operands(5, 9)))
    assert compiled.fused == [True]


def capped_and_grouped(q, k, v):
    k, v = (x[:, :2].repeat_interleave(2, 1) for x in (k, v))
    s = 3 * torch.tanh(scores(q, k) / 3)
    s = s.masked_fill((lead(q, k) > 0) | (lead(q, k) < -3), -math.inf)
    return (s.softmax(-1) @ v).transpose(1, 2).flatten(2)


def stable_by_hand(q, k, v):
    s = scores(q, k)
    weights = (s - s.amax(-1, keepdim=True).detach()).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def keys_detached(q, k, v):
    with torch.no_grad():
        frozen = v * 2
    return causal(q, k.detach(), frozen) + causal(q, k, v * 2)


def checkpointed(q, k, v):
    return torch.utils.checkpoint.checkpoint(causal, q, k, v, use_reentrant=False)


@pytest.mark.parametrize(
    "function",
    [causal, capped_and_grouped, stable_by_hand, keys_detached, checkpointed],
)
def test_training_uses_the_backward_kernel(function, device):
    compiled = Compiled(function).check(
        *on(device, operands(5, 9), True), tolerance=1e-4
    )
    assert compiled.fused and all(compiled.fused)
    assert "graft.attention_backward.default" in compiled.ops
    assert not any("softmax" in op for op in compiled.ops)


def test_a_padded_batch_trains(device):
    def padded(q, k, v, shown):
        shown = shown[:, None, None] & (lead(q, k) <= 0)
        lowest = torch.finfo(q.dtype).min
        return scores(q, k).masked_fill(~shown, lowest).softmax(-1) @ v

    shown = torch.arange(9, device=device) >= torch.tensor([[0], [3]], device=device)
    inputs = on(device, operands(9, 9), True)
    assert Compiled(padded).check(*inputs, shown, tolerance=1e-4).fused == [True]


def test_a_row_without_keys_is_nan_in_training_too():
    inputs = on("cpu", operands(9, 5), True)
    compiled = Compiled(causal)
    torch.testing.assert_close(compiled.call(*inputs), causal(*inputs), equal_nan=True)
    assert compiled.fused == [True]


@pytest.mark.parametrize(
    "name",
    [
        "bias_on_the_left",
        "custom_score_function",
        "empty_row_finite_fill",
        "key_mask_with_holes",
        "linear_state_form",
        "sink_column",
    ],
)
def test_training_is_right_or_says_why_the_site_is_left(name, device):
    function, calls, _ = spelt(name)
    # Without the row that sees no key, whose gradient follows the spelling.
    inputs = [x.requires_grad_(x.is_floating_point()) for x in on(device, calls[0])]
    if name == "empty_row_finite_fill":
        inputs[3][0, 0] = True
    (remark,) = Compiled(function).check(*inputs, tolerance=1e-4).remarks
    assert remark["fused"] or "gradient" in remark["reason"]


def test_a_stopped_gradient_within_a_site_stays_stopped():
    def function(q, k, v):
        return scores(q, k).softmax(-1).detach() @ v

    assert not any(Compiled(function).check(*on("cpu", operands(5, 9), True)).fused)


def test_a_wrong_option_is_refused_as_inductor_refuses_it():
    torch.compiler.reset()
    with pytest.raises(Exception, match="Unexpected optimization option no_such"):
        torch.compile(causal, backend="graft", options={"no_such": 1})(*operands(5, 9))


def test_cuda_graphs_replay_with_new_inputs(device, caplog):
    torch.compiler.reset()
    counts = torch._dynamo.utils.counters["inductor"]
    skips = counts["cudagraph_skips"]
    compiled = torch.compile(heads_joined, backend="graft", mode="reduce-overhead")
    with caplog.at_level(logging.INFO, "graft"):
        for _ in range(4):
            inputs = on(device, operands(5, 9))
            torch.testing.assert_close(compiled(*inputs), heads_joined(*inputs))
    assert "fused by" in caplog.text
    assert counts["cudagraph_skips"] == skips or device == "cpu"


CACHED = """
import torch
from torch._dynamo.utils import counters

def attend(q, k, v):
    return (q @ k.mT).softmax(-1) @ v

q, k, v = torch.randn(3, 2, 4, 9, 16)
compiled = torch.compile(attend, backend="graft")
torch.testing.assert_close(compiled(q, k, v), attend(q, k, v))
with torch.profiler.profile() as profile:
    compiled(q, k, v)
assert any(event.name == "graft::fused" for event in profile.events())
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_a_cached_graph_finds_its_sites_in_a_new_process(tmp_path):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    # Spares Inductor its trial compilations.
    environment["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
    command = [sys.executable, "-c", CACHED]
    hits = [
        subprocess.check_output(command, env=environment, text=True) for _ in range(2)
    ]
    assert hits == ["0\n", "1\n"]


def test_a_token_of_a_recurrence_gives_its_output_and_its_state(device):
    def token(state, q, k, v, decay, beta):
        state = state * decay.exp()[..., None, None]
        error = v - torch.einsum("bhk,bhkv->bhv", k, state)
        state = state + torch.einsum("bhk,bhv->bhkv", k, error * beta[..., None])
        return torch.einsum("bhk,bhkv->bhv", q, state), state

    torch.manual_seed(0)
    shapes = [(16, 8), (16,), (16,), (8,), (), ()]
    compiled = Compiled(token)
    compiled.check(*(torch.randn(2, 3, *x, device=device) / 2 for x in shapes))
    assert compiled.fused == [True]
    assert not any("bmm" in op for op in compiled.ops)
