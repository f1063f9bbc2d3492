"""Planned calls, against the plain ones that test_kernels.py checks."""

import graft
import numpy as np
import pytest


def layer(seed, keys=9):
    random = np.random.default_rng(seed)
    shapes = [(1, 4, 3, 16), (1, 2, keys, 16), (1, 2, keys, 16)]
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("function", [graft.attention, graft.linear_attention])
def test_a_plan_keeps_its_options_and_runs_only_when_called(function):
    out = np.full((1, 4, 3, 16), 7, np.float32)
    plan = graft.Plan(function, *layer(0), causal=True, out=out)
    assert (out == 7).all()
    assert plan.kernel.startswith("cpu_")
    for seed in (1, 2):
        wanted = function(*layer(seed), causal=True)
        np.testing.assert_array_equal(plan(*layer(seed)), wanted)


def test_gradients_use_the_given_workspace():
    q, k, v = layer(0)
    operands = (q, q, k, v, graft.attention(q, k, v))
    plan = graft.Plan(graft.attention_backward, *operands)
    got = plan(*operands, workspace=plan.new_workspace())
    for mine, wanted in zip(got, graft.attention_backward(*operands), strict=True):
        np.testing.assert_array_equal(mine, wanted)
    with pytest.raises(graft.Error, match="the workspace is 0 bytes"):
        plan(*operands, workspace=np.empty(0, np.uint8))
    with pytest.raises(graft.Error, match="contiguous"):
        plan(*operands, workspace=np.empty(1 << 20, np.uint8)[::2])


def test_a_launch_that_differs_is_refused():
    plan = graft.Plan(graft.attention, *layer(0))
    with pytest.raises(graft.Error, match=r"key is f32\[1,2,8,16\], but in the plan"):
        plan(*layer(0, keys=8))
    with pytest.raises(graft.Error, match="the option window"):
        plan(*layer(0), window=2)
    with pytest.raises(TypeError, match="no argument 'windows'"):
        plan(*layer(0), windows=2)
    with pytest.raises(TypeError, match="query, key, value, once each"):
        plan(*layer(0), key=layer(0)[1])
    with pytest.raises(TypeError, match=r"graft\.attention"):
        graft.Plan(print)


def test_a_deferred_bad_index_is_read_from_the_workspace():
    x = np.ones((3, 2, 8), np.float32)
    good, bad = np.array([0, 3]), np.array([0, 4])
    plan = graft.Plan(graft.varlen_attention, x, x, x, good, good, asynchronous=True)
    workspace = plan.new_workspace()
    plan(x, x, x, bad, good, workspace=workspace)
    with pytest.raises(graft.Error, match="query has 3 tokens"):
        plan.check(workspace)
    np.testing.assert_allclose(plan(x, x, x, good, good, workspace=workspace), x)
    plan.check(workspace)


def test_a_launch_follows_pytorchs_rules(device):
    import torch

    q, k, v = (torch.tensor(x, device=device) for x in layer(0))
    plan = graft.Plan(graft.attention, q, k, v, causal=True)
    out = torch.full_like(q, torch.nan)
    assert plan(q, k, value=v, out=out, causal=True) is out
    assert out._version == 1
    wanted = graft.attention(*layer(0), causal=True)
    np.testing.assert_allclose(out.cpu(), wanted, rtol=0, atol=2e-5)
    assert torch.equal(plan(q, k, v), out)
    with pytest.raises(graft.Error, match="key requires a gradient"):
        plan(q, k.clone().requires_grad_(), v)
    with pytest.raises(graft.Error, match="query has strides"):
        plan(q.mT.contiguous().mT, k, v, out=out)
    assert out._version == 1


def test_graphs_of_plain_and_planned_calls_replay_together(device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    import torch

    layers = [[torch.tensor(x).cuda() for x in layer(i, keys=4000)] for i in range(4)]
    plan = graft.Plan(graft.attention, *layers[0])
    graphs, results = [torch.cuda.CUDAGraph() for _ in layers], []
    for graph, tensors in zip(graphs, layers, strict=True):
        with torch.cuda.graph(graph):
            results.append((graft.attention(*tensors), plan(*tensors)))
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(50):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for tensors, outputs in zip(layers, results, strict=True):
        wanted = torch.nn.functional.scaled_dot_product_attention(
            *(x.cpu().double() for x in tensors), enable_gqa=True
        )
        for output in outputs:
            torch.testing.assert_close(output.cpu().double(), wanted, rtol=0, atol=2e-5)
