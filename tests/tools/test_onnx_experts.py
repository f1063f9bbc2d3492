"""Mixtures of experts: ONNX Runtime's ops, and products with a chosen matrix."""

import numpy as np
import pytest
from against_runtime import assert_close, runtime
from driver import assert_matches_reference, contrib, floats, make_model, node
from test_onnx_quantised import codes, compare, scales, unpacked

EXPERTS, WIDTH, INNER = 5, 64, 96
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
LIMITED = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def routed(tokens):
    return {"x": floats(tokens, WIDTH), "r": floats(tokens, EXPERTS)}


def kernels(graft, path):
    """Nothing in these models may be taken for attention."""
    report = graft.json("explain", path, "--target", "cpu")
    assert report["sites"] == []
    return [x["kernel"] for x in report["fusions"]]


@pytest.mark.parametrize("tokens", [1, 11])
@pytest.mark.parametrize(
    "attributes",
    [
        {"activation_type": "relu", "k": 1},
        {"activation_type": "gelu", "k": 2, "normalize_routing_weights": 1},
        {"activation_type": "silu", "k": 3},
        {"activation_type": "identity", "k": 2},
        SWIGLU | {"k": 2},
        SWIGLU | LIMITED | {"k": 2, "normalize_routing_weights": 1},
    ],
    ids=str,
)
def test_float_experts(graft, tokens, attributes):
    first = INNER * (2 if "swiglu_fusion" in attributes else 1)
    weights = {
        "w1": floats(EXPERTS, first, WIDTH) / 8,
        "b1": floats(EXPERTS, first),
        "w2": floats(EXPERTS, WIDTH, INNER) / 8,
        "b2": floats(EXPERTS, WIDTH),
    }
    op = contrib("MoE", "x,r,w1,b1,w2,b2", **attributes)
    shapes = {"x": ["n", WIDTH], "r": ["n", EXPERTS]}
    path = compare(
        graft, make_model([op], routed(tokens), weights, shapes), routed(tokens)
    )
    assert kernels(graft, path).count("cpu_expert_product") == 2


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("block", [0, 32])
@pytest.mark.parametrize("zeros", [False, True])
def test_quantised_experts(graft, bits, block, zeros):
    weights, plain = {}, {}
    for i, (n, k) in enumerate([(2 * INNER, WIDTH), (WIDTH, INNER)]):
        grid = (EXPERTS, n, k // block) if block else (EXPERTS, n)
        w = weights[f"w{i}"] = codes(EXPERTS, n, k * bits // 8)
        s = weights[f"s{i}"] = scales(*grid) * 16 / 2**bits
        z = np.full(grid, 2 ** (bits - 1), np.float32)
        if zeros:
            weights[f"z{i}"] = codes(*grid[:-1], -(-grid[-1] * bits // 8))
            z = unpacked(weights[f"z{i}"], bits)[..., : grid[-1]]
        s, z = (x.reshape(EXPERTS, n, -1).repeat(block or k, -1) for x in (s, z))
        plain[f"w{i}"] = (unpacked(w, bits) - z) * s
        plain[f"b{i}"] = weights[f"b{i}"] = floats(EXPERTS, n)
    shared = SWIGLU | LIMITED | {"k": 2, "normalize_routing_weights": 1}
    own = {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    op = contrib("QMoE", "x,r,w0,s0,b0,w1,s1,b1" + ",,,,z0,z1" * zeros, **shared, **own)
    inputs = routed(7)
    model = make_model([op], inputs, weights)
    floating = make_model([contrib("MoE", "x,r,w0,b0,w1,b1", **shared)], inputs, plain)
    (exact,) = runtime(floating).run(None, inputs)
    path = graft.save(model)
    assert_close(graft.run(path, inputs), "y", [exact])
    assert kernels(graft, path).count("cpu_expert_product") == 2
    # ONNX Runtime reads the same weights, though it may round the rows to 8 bits.
    assert np.abs(runtime(model).run(None, inputs)[0] - exact).max() < 0.03


def test_experts_that_are_prepacked_for_cuda_are_refused(graft):
    """Only their shapes show it."""
    weights = {}
    for i, (n, k) in enumerate([(WIDTH, WIDTH), (WIDTH, WIDTH // 2)]):
        weights |= {
            f"w{i}": codes(EXPERTS, k, n // 2),
            f"s{i}": scales(EXPERTS, n, k // 32),
        }
    op = contrib("QMoE", "x,r,w0,s0,,w1,s1", block_size=32, **SWIGLU)
    path = graft.save(make_model([op], routed(2), weights))
    assert "prepacked" in graft.error(*graft.run_arguments(path, routed(2)))


SPELLINGS = {
    "rows times matrices": [
        node("Gather", "w,i", "chosen"),
        node("Unsqueeze", "x,middle", "rows"),
        node("MatMul", "rows,chosen"),
    ],
    "matrices times columns": [
        node("Transpose", "w", "turned", perm=[0, 2, 1]),
        node("Gather", "turned,i", "chosen"),
        node("Unsqueeze", "x,around", "columns"),
        node("MatMul", "chosen,columns"),
    ],
    "turned once chosen": [
        node("Transpose", "w", "turned", perm=[0, 2, 1]),
        node("Gather", "turned,i", "chosen"),
        node("Transpose", "chosen", "back", perm=[0, 1, 3, 2]),
        node("Unsqueeze", "x,middle", "rows"),
        node("MatMul", "rows,back"),
    ],
    "einsum": [
        node("Gather", "w,i", "chosen"),
        node("Einsum", "x,chosen", equation="td,tkdn->tkn"),
    ],
}


def chosen_model(spelling, tokens, depth=WIDTH, columns=INNER):
    inputs = {
        "x": floats(tokens, depth),
        "i": np.random.default_rng(0).integers(-EXPERTS, EXPERTS, (tokens, 2)),
    }
    weights = {
        "w": floats(EXPERTS, depth, columns) / 8,
        "middle": np.array([1, 2]),
        "around": np.array([1, 3]),
    }
    shapes = {"x": ["n", depth], "i": ["n", 2]}
    return make_model(SPELLINGS[spelling], inputs, weights, shapes), inputs


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_product_reads_only_the_chosen_matrices(graft, spelling):
    model, inputs = chosen_model(spelling, 9)
    path = graft.save(model)
    assert_matches_reference(graft.run(path, inputs), model, inputs)
    assert "cpu_expert_product" in kernels(graft, path)
    exact = graft.outputs()["y"]
    rounded = graft.run(path, inputs, "--weights", "int8")["y"]
    assert 1e-4 < np.abs(rounded - exact).max() < 0.05
    inputs["i"][4, 1] = EXPERTS
    assert f"index {EXPERTS}" in graft.error(*graft.run_arguments(path, inputs))


def test_memory_follows_the_tokens_and_not_their_experts(graft):
    def peak(tokens):
        model, inputs = chosen_model("einsum", tokens, 512, 512)
        arguments = graft.run_arguments(graft.save(model), inputs)
        return graft.peak_megabytes(*arguments[:-1], "cpu")

    # Copies would take 2,000 MB.
    assert peak(1000) - peak(1) < 40
