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


def test_autocast_casts_as_for_pytorchs_attention(device):
    q, k, v = operands(device, torch.float32)
    q.requires_grad_()
    want = graft.torch.attention(q.bfloat16(), k.bfloat16(), v.bfloat16())
    compiled = torch.compile(graft.torch.attention, fullgraph=True, backend="eager")
    for attend in (graft.torch.attention, compiled):
        with torch.autocast(device, torch.bfloat16):
            got = attend(q, k, v.half())
            assert torch.equal(attend(q, k, v), want) and got.dtype == torch.bfloat16
        assert torch.autograd.grad(got.sum(), q)[0].dtype == torch.float32


def writers(device):
    """Calls, each with the tensors that it writes."""
    q, k, v = operands(device, torch.float16)
    sums = [torch.zeros(2, 2, *shape, device=device) for shape in ([64, 64], [64])]
    starts = torch.tensor([0, 3], dtype=torch.int32, device=device)
    packed = [x[0, :, :3].transpose(0, 1) for x in (q, k, v)] + [starts, starts]
    cache = {f"past_{x}": k.new_zeros(1, 2, 8, 64) for x in ("key", "value")}
    totals = torch.zeros(q.shape[:3], device=device)
    return [
        (graft.attention, (q, k, v), dict(out=q.clone(), log_sum_exp=totals)),
        (graft.linear_attention, (q, k, v), dict(state=sums[0], normaliser=sums[1])),
        (graft.varlen_attention, packed, cache),
    ]


def test_a_write_spoils_what_autograd_has_saved(device):
    for call, read, written in writers(device):
        weight = torch.ones((), device=device, requires_grad=True)
        losses = [(weight * x).sum() for x in written.values()]
        with pytest.raises(graft.Error):
            call(*read, **written, kernel="none-such")
        sum(losses).backward(retain_graph=True)
        call(*read, **written)
        for loss in losses:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def test_it_refuses_the_writes_that_pytorch_refuses(device):
    forward_ad = torch.autograd.forward_ad
    for call, read, written in writers(device):
        for name, x in written.items():
            tracked = written | {name: x.clone().requires_grad_()}
            with pytest.raises(graft.Error, match="requires a gradient"):
                call(*read, **tracked)
            with torch.no_grad():
                call(*read, **tracked)
            with torch.inference_mode():
                frozen = written | {name: x.clone()}
                call(*read, **frozen)
            with pytest.raises(graft.Error, match="inference mode"):
                call(*read, **frozen)
            with forward_ad.dual_level(), pytest.raises(graft.Error, match="tangent"):
                call(*read, **written | {name: forward_ad.make_dual(x, x.clone())})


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
