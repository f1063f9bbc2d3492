"""Quantised weights and integer ops, beside ONNX Runtime and its quantisers."""

import logging

import gguf
import ml_dtypes
import numpy as np
import onnx
import pytest
from against_runtime import assert_close, runtime
from driver import (
    DEVICE,
    assert_matches_reference,
    contrib,
    floats,
    ints,
    make_model,
    node,
)
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer as nbits

RANDOM = np.random.default_rng(5)


def codes(*shape, dtype=np.uint8):
    limits = ml_dtypes.iinfo(dtype)
    random = np.random.default_rng([3, *shape])
    return random.integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape, dtype=np.float32):
    return ((np.abs(floats(*shape)) + 0.5) / 64).astype(dtype)


def packed_products(graft, path):
    """How many a kernel takes on the CPU."""
    report = graft.json("explain", path, "--target", "cpu")
    assert report["sites"] == []
    return sum(x["kernel"] == "cpu_packed_product" for x in report["fusions"])


def compare(graft, model, inputs, tolerance=2e-5):
    """Both arms, and the graph as it is saved."""
    expected = runtime(model).run(None, inputs)
    names = [x.name for x in model.graph.output]
    path = graft.save(model)
    graft("opt", path, "-o", "m.gir", "--target", DEVICE)
    for file, flags in ((path, ()), (path, ("--arm", "decomposed")), ("m.gir", ())):
        assert_close(graft.run(file, inputs, *flags), names, expected, tolerance)
    return path


def n_bit_model(rows, n=70, k=200, bits=4, block=32, zeros=None, **attributes):
    blocks = -(-k // block)
    weights = {"b": codes(n, blocks, block * bits // 8), "s": scales(n * blocks) / bits}
    if zeros == "packed":
        weights["z"] = codes(n * -(-blocks * bits // 8))
    elif zeros == "floats":
        weights["z"] = floats(n * blocks) + 2 ** (bits - 1)
    if groups := attributes.pop("groups", None):
        weights["g"] = groups(np.arange(blocks * block) // block).astype(np.int32)
    weights["bias"] = floats(n)
    names = ",".join(x if x in weights else "" for x in ("b", "s", "z", "g", "bias"))
    op = contrib(
        "MatMulNBits", f"x,{names}", K=k, N=n, bits=bits, block_size=block, **attributes
    )
    inputs = {"x": floats(2, rows, k)[:1]}
    return make_model([op], inputs, weights, {"x": [1, "rows", k]}), inputs


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 2},
        {"bits": 2, "zeros": "packed", "block": 64},
        {"block": 16},
        {"block": 256, "zeros": "packed"},
        {"zeros": "packed"},
        {"zeros": "floats"},
        {"bits": 8, "block": 128},
        {"bits": 8, "zeros": "packed"},
    ],
    ids=str,
)
def test_n_bit_products(graft, rows, settings):
    path = compare(graft, *n_bit_model(rows, **settings), tolerance=1e-4)
    assert packed_products(graft, path) == 1


def test_packed_weights_serve_a_model_that_is_imported_again(graft):
    product, inputs = n_bit_model(5)
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in product.graph.initializer}
    inputs["one"] = floats(1, 1, 70)
    shapes = {"x": [1, "rows", 200], "one": [1, "rows", 70]}
    nodes = [*product.graph.node, node("Mul", "y,one", "z")]
    model = make_model(nodes, inputs, weights, shapes)
    expected = runtime(model).run(None, inputs)
    assert_close(graft.run(graft.save(model), inputs), "z", expected)


def unpacked(x, bits):
    parts = [x >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(*x.shape[:-1], -1).astype(np.float32)


def test_n_bit_products_whose_groups_are_in_any_order(graft):
    """ONNX Runtime's CPU kernel does not follow its own definition of these."""
    model, inputs = n_bit_model(3, k=192, zeros="packed", groups=RANDOM.permutation)
    b, s, z, g, bias = map(onnx.numpy_helper.to_array, model.graph.initializer)
    b, s, z = (x.reshape(len(b), -1) for x in (b, s, z))
    weights = (unpacked(b, 4) - unpacked(z, 4)[:, g]) * s[:, g]
    path = graft.save(model)
    assert_close(graft.run(path, inputs), "y", [inputs["x"] @ weights.T + bias])
    assert packed_products(graft, path) == 1


def test_rows_are_narrowed_only_at_accuracy_level_4(graft):
    def error(level, *flags):
        exact, inputs = n_bit_model(9)
        path = graft.save(n_bit_model(9, accuracy_level=level)[0])
        (want,) = runtime(exact).run(None, inputs)
        return np.abs(graft.run(path, inputs, *flags)["y"] - want).max()

    model, inputs = n_bit_model(9, accuracy_level=4)
    theirs = runtime(model).run(None, inputs)[0]
    allowed = np.abs(theirs - runtime(n_bit_model(9)[0]).run(None, inputs)[0]).max()
    assert error(3) < 1e-5
    assert error(4, "--no-fusion", "narrowing") < 1e-5
    if DEVICE == "cpu":
        assert 1e-4 < error(4) < 1.1 * allowed


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.uint8])
@pytest.mark.parametrize("zeros", [False, True])
def test_block_quantised_tables(graft, dtype, zeros):
    in_bytes = dtype == np.uint8
    weights = {"t": codes(37, 48 if in_bytes else 96, dtype=dtype), "s": scales(37, 3)}
    weights |= {"z": codes(37, 2 if in_bytes else 3, dtype=dtype)} if zeros else {}
    op = contrib("GatherBlockQuantized", "t,i,s" + ",z" * zeros, block_size=32)
    inputs = {"i": ints(0, 36, 17, -2, 5, 16).reshape(2, 3)}
    path = compare(graft, make_model([op], inputs, weights), inputs)
    beyond = graft.run_arguments(path, {"i": inputs["i"] + 1})
    assert "index 37" in graft.error(*beyond)


@pytest.mark.parametrize(
    "dtype",
    [
        ml_dtypes.int2,
        ml_dtypes.uint2,
        ml_dtypes.int4,
        ml_dtypes.uint4,
        np.int8,
        np.uint8,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float4_e2m1fn,
    ],
)
@pytest.mark.parametrize(
    ("grid", "attributes"),
    [
        ((), {}),
        ((35,), {"axis": 1}),
        ((80,), {"axis": 0}),
        ((3, 35), {"axis": 0, "block_size": 32}),
        ((80, 3), {"axis": 1, "block_size": 16}),
    ],
    ids=str,
)
def test_dequantize_linear_before_a_product(graft, dtype, grid, attributes):
    weights = {"s": scales(*grid)}
    if "float" in dtype.__name__:
        weights["w"] = (floats(80, 35) * 2).astype(dtype)
    else:
        weights |= {"w": codes(80, 35, dtype=dtype), "z": codes(*grid, dtype=dtype)}
        weights["s"] /= 2 ** (ml_dtypes.iinfo(dtype).bits - 2)
    names = ",".join(x for x in "wsz" if x in weights)
    nodes = [node("DequantizeLinear", names, "d", **attributes), node("MatMul", "x,d")]
    inputs = {"x": floats(3, 80)}
    model = make_model(nodes, inputs, weights, opset=25)
    path = graft.save(model)
    assert_matches_reference(graft.run(path, inputs), model, inputs)
    if grid in ((), (35,), (3, 35)):
        assert packed_products(graft, path) == 1


def random_blocks(kind, rows, depth):
    """Any bytes that stand for weights of an ordinary size."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    count = rows * depth // values
    blocks = codes(64 * count, size)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[(largest > 0.01) & (largest < 8)][:count].reshape(rows, -1)


GGUF_FORMATS = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"


def packed_model(format, blocks, shape, last, inputs):
    op = node("DequantizePacked", "w", "d", format=format, shape=shape)
    return make_model([op, *last], inputs, {"w": blocks.reshape(-1)}, opset=29)


@pytest.mark.parametrize("name", GGUF_FORMATS.split())
def test_gguf_blocks_are_what_the_gguf_package_reads(graft, name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = random_blocks(kind, 21, 512)
    weights = gguf.dequantize(blocks, kind)

    def run(nodes, inputs):
        model = packed_model(f"gguf:{name.lower()}", blocks, [21, 512], nodes, inputs)
        return graft.run(graft.save(model), inputs)["y"]

    order = RANDOM.permutation(21)
    assert (run([node("Gather", "d,i")], {"i": order}) == weights[order]).all()
    assert (run([node("Neg", "d")], {}) == -weights).all()
    for rows in (1, 5):
        x = floats(rows, 512) / 16
        y = run([node("Gemm", "x,d", transB=1)], {"x": x})
        np.testing.assert_allclose(y, x.astype(float) @ weights.T, atol=2e-5)
        assert packed_products(graft, "the model.onnx") == 1


@pytest.mark.parametrize(
    ("format", "size", "message"),
    [("gguf:iq1_s", 50, "iq1_s"), ("other", 18, "other"), ("gguf:q4_0", 143, "143")],
)
def test_other_and_damaged_blocks_are_refused_by_name(graft, format, size, message):
    model = packed_model(format, codes(size), [1, 256], [node("Neg", "d")], {})
    assert message in graft.error(*graft.run_arguments(graft.save(model), {}))


@pytest.mark.parametrize("left", [np.uint8, np.int8])
@pytest.mark.parametrize("right", [np.uint8, np.int8])
@pytest.mark.parametrize("rows", [1, 13])
def test_integer_products_are_exact(graft, left, right, rows):
    # The sums pass 2^24.
    inputs = {"x": codes(rows, 3000, dtype=left) | 0x70, "a": codes(dtype=left)}
    weights = {"w": codes(3000, 19, dtype=right) | 0x70, "b": codes(19, dtype=right)}
    model = make_model([node("MatMulInteger", "x,w,a,b")], inputs, weights)
    x, w = inputs["x"].astype(int), weights["w"].astype(int)
    y = graft.run(graft.save(model), inputs)["y"]
    assert y.dtype == np.int32
    assert (y == (x - inputs["a"]) @ (w - weights["b"])).all()
    assert packed_products(graft, "the model.onnx") > 0


def small_network():
    nodes = [
        node("Gather", "table,ids", "e"),
        node("MatMul", "e,first", "a"),
        node("Add", "a,bias", "b"),
        node("Sigmoid", "b", "c"),
        node("MatMul", "c,second", "d"),
        node("Reshape", "d,image", "f"),
        node("Conv", "f,filters,shift", "g", pads=[1] * 4),
        node("Mul", "g,f", "h"),
        node("Concat", "h,g", "i", axis=1),
        node("GlobalAveragePool", "i", "j"),
        node("Flatten", "j", "k"),
        node("Gemm", "k,last,shift", transB=1),
    ]
    weights = {
        "table": floats(50, 64),
        "first": floats(64, 96) / 8,
        "bias": floats(96),
        "second": floats(96, 64) / 8,
        "image": ints(0, 4, -1, 16),
        "filters": floats(4, 4, 3, 3) / 6,
        "shift": floats(4),
        "last": floats(4, 8),
    }
    inputs = {"ids": np.random.default_rng(2).integers(0, 50, (3, 6))}
    model = make_model(nodes, inputs, weights)
    model.ir_version = 10
    return onnx.shape_inference.infer_shapes(model), inputs


class Samples:
    def __init__(self, inputs):
        self.rest = [inputs]

    def get_next(self):
        return self.rest.pop() if self.rest else None


def in_blocks(**settings):
    def quantise(source, target, inputs):
        quantiser = nbits.MatMulNBitsQuantizer(onnx.load(source), **settings)
        quantiser.process()
        onnx.save(quantiser.model.model, target)

    return quantise


def dynamically(**settings):
    return lambda source, target, inputs: quantization.quantize_dynamic(
        source, target, **settings
    )


def statically(**settings):
    return lambda source, target, inputs: quantization.quantize_static(
        source, target, Samples(inputs), **settings
    )


FORMS, TYPES = quantization.QuantFormat, quantization.QuantType
QUANTISERS = {
    "blocks": in_blocks(block_size=32, op_types_to_quantize=("MatMul", "Gather")),
    "symmetric blocks": in_blocks(block_size=16, is_symmetric=True),
    "blocks of bytes": in_blocks(block_size=32, bits=8),
    "blocks in QDQ": in_blocks(block_size=32, quant_format=FORMS.QDQ),
    "HQQ": in_blocks(algo_config=nbits.HQQWeightOnlyQuantConfig(block_size=32)),
    "dynamic": dynamically(weight_type=TYPES.QUInt8),
    "dynamic by channel": dynamically(
        per_channel=True, reduce_range=True, op_types_to_quantize=["MatMul"]
    ),
    "QDQ": statically(per_channel=True, reduce_range=True),
    "QDQ in 16 bits": statically(activation_type=TYPES.QUInt16),
    "operators": statically(
        quant_format=FORMS.QOperator,
        activation_type=TYPES.QUInt8,
        weight_type=TYPES.QUInt8,
    ),
}


@pytest.mark.parametrize("name", QUANTISERS)
def test_what_onnx_runtimes_quantisers_write(graft, name, caplog):
    caplog.set_level(logging.ERROR)
    model, inputs = small_network()
    target = graft.folder / "quantised.onnx"
    QUANTISERS[name](graft.save(model), target, inputs)
    (exact,) = runtime(model).run(None, inputs)
    (theirs,) = runtime(onnx.load(target), optimise=False).run(None, inputs)
    ours = graft.run(target, inputs)["y"]
    # Where activations are rounded, a last bit may move one of them by a step.
    assert np.abs(ours - theirs).max() < np.abs(theirs - exact).max() / 10
    assert packed_products(graft, target) >= 2


@pytest.mark.parametrize("book", [0, 1])
def test_bitsandbytes_products(graft, book):
    op = contrib("MatMulBnb4", "x,w,s", K=48, N=10, block_size=32, quant_type=book)
    inputs = {"x": floats(3, 48)}
    weights = {"w": codes(240), "s": scales(15) * 16}
    compare(graft, make_model([op], inputs, weights), inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"N": 71}, "the codes are"),
        ({"bits": 3}, "bits is 3"),
        ({"block_size": 0}, "block_size is 0"),
        ({"weight_prepacked": 1}, "weight_prepacked"),
    ],
)
def test_a_damaged_n_bit_product_is_refused(graft, change, message):
    model, inputs = n_bit_model(1, weight_prepacked=0)
    for attribute in model.graph.node[0].attribute:
        attribute.i = change.get(attribute.name, attribute.i)
    assert message in graft.error(*graft.run_arguments(graft.save(model), inputs))


def test_weights_stay_packed(graft):
    def peak(n):
        model, inputs = n_bit_model(40, n=n, k=4096, block=128)
        halves = [
            onnx.compose.add_prefix(model, f"{i}", rename_inputs=False)
            for i in range(8)
        ]
        for other in halves[1:]:
            for part in ("node", "initializer", "output"):
                getattr(halves[0].graph, part).extend(getattr(other.graph, part))
        path = graft.folder / f"{n}.onnx"
        onnx.save(halves[0], path, save_as_external_data=True, location=f"{n}.data")
        size = (graft.folder / f"{n}.data").stat().st_size / 2**20
        return size, graft.peak_megabytes(
            *graft.run_arguments(path, inputs)[:-1], "cpu"
        )

    (_, base), (size, used) = peak(16), peak(4096)
    assert used - base < 1.3 * size
