"""The kernels on PyTorch's tensors, streams, graphs and autograd."""

import graft
import pytest

torch = pytest.importorskip("torch")
import graft.torch  # noqa: E402

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2.5e-2}


def operands(device, dtype):
    torch.manual_seed(0)
    shapes = [(2, 70, 4, 64), (2, 131, 2, 64), (2, 131, 2, 64)]
    return [torch.randn(shape).to(device, dtype).transpose(1, 2) for shape in shapes]


def exact(q, k, v, window=999):
    keys = torch.arange(k.shape[2], device=q.device)
    behind = keys[-q.shape[2] :, None] - keys
    scores = q @ k.repeat_interleave(2, 1).mT / 8
    scores = scores.masked_fill((behind < 0) | (behind >= window), -torch.inf)
    return scores.softmax(-1) @ v.repeat_interleave(2, 1)


def assert_near(got, want):
    tolerance = TOLERANCES[got.dtype] * max(1, want.abs().max().item())
    torch.testing.assert_close(got.double(), want, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_gradients_match_autograd_in_fp64(device, dtype):
    inputs = [x.requires_grad_() for x in operands(device, dtype)]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    got = graft.torch.attention(*inputs, causal=True, window=50)
    want = exact(*wide, window=50)
    assert_near(got, want)
    # A sum's gradient has strides of zero.
    for upstream in (torch.randn_like(got), got.new_ones(1).expand_as(got)):
        mine = torch.autograd.grad(got, inputs, upstream, retain_graph=True)
        theirs = torch.autograd.grad(want, wide, upstream.double(), retain_graph=True)
        for pair in zip(mine, theirs, strict=True):
            assert_near(*pair)


def test_it_compiles_as_one_graph(device):
    inputs = [x.requires_grad_() for x in operands(device, torch.float16)]

    def loss(q, k, v):
        return graft.torch.attention(q, k, v, causal=True).float().square().sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    results = [torch.autograd.grad(f(*inputs), inputs) for f in (loss, compiled)]
    assert all(map(torch.equal, *results))


def test_a_plain_call_never_drops_gradients_in_silence(device):
    q, k, v = operands(device, torch.float32)
    with pytest.raises(graft.Error, match="use graft.torch.attention"):
        graft.attention(q.requires_grad_(), k, v)
    with torch.no_grad():
        got = graft.attention(q, k, v, causal=True)
        assert_near(got, exact(q.double(), k.double(), v.double()))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_calls_follow_the_current_stream(device):
    q, k, v = operands(device, torch.float16)
    want = graft.attention(-q, k, v, causal=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A call on any other stream would read the query before it changes.
        torch.cuda._sleep(100_000_000)
        got = graft.attention(q.neg_(), k, v, causal=True)
    torch.cuda.synchronize()
    assert torch.equal(got, want)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = graft.attention(q, k, v, causal=True)
    q.mul_(0.5)
    graph.replay()
    assert torch.equal(replayed, graft.attention(q, k, v, causal=True))
    with pytest.raises(graft.Error, match="key: it is on cuda|query: it is on the CPU"):
        graft.attention(q.cpu(), k, v)
