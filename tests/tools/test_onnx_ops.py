"""Ops against ONNX's reference implementation, also with symbolic sizes."""

import itertools

import numpy as np
import pytest
from driver import assert_matches_reference, floats, ints, make_model, node
from onnx import TensorProto, numpy_helper

X = floats(2, 3, 4)
HALF = X.astype(np.float16)
WHOLE = np.arange(-12, 12).reshape(2, 3, 4)
DIVISORS = ints(-5, 3, 2, -1)
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -1.5], np.float32)
FLAGS = X > 0
END = np.iinfo(np.int64).max


class Fixed:
    """An operand that is an initializer, not an input."""

    def __init__(self, value, dtype=None):
        self.value = np.array(value, dtype)


class Given(Fixed):
    """An input of a constant shape."""


def case(op, *operands, outputs=1, opset=21, **attributes):
    return pytest.param(op, operands, outputs, opset, attributes, id=op)


def unary(ops, *operands):
    return [case(op, operand) for op in ops.split() for operand in operands]


def binary(ops, *pairs):
    return [case(op, *pair) for op in ops.split() for pair in pairs]


ELEMENTWISE = [
    *unary("Ceil Cos Elu Exp Floor Reciprocal Sigmoid Sin Tanh", X, HALF),
    *unary("Erf Gelu", X),
    *unary("Abs Neg Relu Identity", X, WHOLE, SPECIAL),
    *unary("Log Sqrt", np.abs(X), np.abs(X).astype(np.float64)),
    *unary("IsNaN IsInf", SPECIAL),
    *unary("Not", FLAGS),
    *binary(
        "Add Sub Mul Div Max Min Equal Less LessOrEqual Greater GreaterOrEqual",
        (X, floats(3, 1)),
        (WHOLE, DIVISORS),
        (SPECIAL, SPECIAL[:, None]),
    ),
    *binary("And Or Xor", (FLAGS, FLAGS[0, 1])),
    *binary("Pow", (np.abs(X), floats(4)), (X, Fixed(3)), (WHOLE, Fixed(2))),
    *binary("Mod", (WHOLE, DIVISORS), (WHOLE, Fixed(5))),
    case("Mod", WHOLE, DIVISORS, fmod=1),
    case("Mod", X, floats(4), fmod=1),
    case("Sum", X, floats(4), floats(2, 1, 1)),
    case("Max", X),
    case("Where", FLAGS[0], X, floats(4)),
    case("Elu", X, alpha=0.3),
    case("Gelu", X, approximate="tanh"),
    case("IsInf", SPECIAL, detect_negative=0),
    case("Clip", X, Fixed(-0.5, "f"), Fixed(0.25, "f")),
    case("Clip", X, Fixed(1, "f"), Fixed(-1, "f")),
    case("Clip", WHOLE, None, np.array(3)),
    case("Cast", X * 9, to=TensorProto.INT32),
    case("Cast", SPECIAL, to=TensorProto.BOOL),
    case("Cast", WHOLE * 20, to=TensorProto.INT8),
    case("Cast", FLAGS, to=TensorProto.DOUBLE),
    case("CastLike", X, HALF),
    case("Dropout", X, Fixed(0.5, "f"), Fixed(False), outputs=2),
]

LAYOUT = [
    case("Concat", X, floats(2, 5, 4), floats(2, 0, 4), axis=-2),
    case("Constant", value=numpy_helper.from_array(HALF)),
    case("Constant", value_float=1.5),
    case("Constant", value_floats=[1.5, 2]),
    case("Constant", value_int=-3),
    case("Constant", value_ints=[END, 2]),
    case("ConstantOfShape", Fixed([2, 50])),
    case("ConstantOfShape", Fixed([3]), value=numpy_helper.from_array(ints(7))),
    case("Expand", floats(3, 1), Fixed([2, 1, 6])),
    case("Expand", X, Fixed([1])),
    *[case("Flatten", X, axis=axis) for axis in (0, 1, -1, 3)],
    case("Range", Fixed(10), Fixed(-300), Fixed(-3)),
    case("Range", Fixed(5), Fixed(2), Fixed(1)),
    case("Range", Fixed(0.5, "f"), Fixed(2, "f"), Fixed(0.25, "f")),
    case("Reshape", X, Fixed([0, -1, 2])),
    case("Reshape", floats(0, 3), Fixed([3, 0]), allowzero=1),
    case("Shape", X),
    case("Shape", X, start=-2, end=9),
    case("Size", X),
    case("Squeeze", floats(1, 3, 1), Fixed([-1])),
    case("Squeeze", Fixed(floats(1, 3, 1))),
    case("Tile", X, Fixed([2, 1, 3])),
    case("Transpose", X),
    case("Transpose", X, perm=[1, 2, 0]),
    case("Unsqueeze", X, Fixed([-1, 1])),
]

INDEXING = [
    case("Gather", X, ints([0, -1], [2, 2]), axis=1),
    case("Gather", X, Fixed(-1), axis=-1),
    case("Gather", X, Fixed([[1]])),
    case("GatherElements", X, WHOLE[:, :2] % 3, axis=1),
    case("GatherElements", X, WHOLE % 4 - 4, axis=-1),
    case("GatherND", X, Fixed([[1, -1], [0, 2], [1, 0]])),
    case("GatherND", X, Fixed([[[1], [2]], [[0], [0]]]), batch_dims=1),
    case("Slice", X, Fixed([1, -2]), Fixed([END, -1])),
    case("Slice", X, Fixed([-1]), Fixed([-END]), Fixed([-1]), Fixed([-2])),
    case("Split", X, Fixed([1, 0, 3]), axis=-1, outputs=3),
    case("Split", floats(7), num_outputs=3, outputs=3),
    case("Split", X, axis=2, outputs=2, opset=13),
    case("Trilu", X),
    case("Trilu", WHOLE, np.array(-1), upper=0),
]

REDUCTIONS = [
    *[
        case(op, X, *axes, keepdims=keepdims)
        for op in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
        for axes, keepdims in (([], 1), ([Fixed([-1, 0])], 0), ([Fixed([1])], 1))
    ],
    case("ReduceMean", X, axes=[1], opset=13),
    case("ReduceSum", X, noop_with_empty_axes=1),
    case("ReduceSum", floats(2, 0), Fixed([1])),
    case("ReduceSum", WHOLE, Fixed([2])),
    case("ReduceMax", FLAGS, Fixed([0])),
    case("ReduceMin", FLAGS, Fixed([0])),
    case("ArgMax", X),
    case("ArgMax", WHOLE // 2, axis=-1, keepdims=0),
    *[
        case("CumSum", WHOLE, Fixed(-2), exclusive=exclusive, reverse=reverse)
        for exclusive in (0, 1)
        for reverse in (0, 1)
    ],
    case("Softmax", X * 50),
    case("Softmax", HALF, axis=0),
    case("LayerNormalization", X, floats(4)),
    case("LayerNormalization", X, X[0], X[1], axis=1, epsilon=0.5, outputs=3),
    case("MatMul", X, floats(5, 1, 4, 6)),
    case("MatMul", floats(3), X),
    case("MatMul", X, floats(4)),
    case("MatMul", floats(4), floats(4)),
    case("MatMul", WHOLE, WHOLE[0].T),
    case("MatMul", floats(2, 0), floats(0, 3)),
    case("Gemm", floats(2, 3), floats(3, 4)),
    case(
        "Gemm", X[0], floats(5, 3), floats(5), transA=1, transB=1, alpha=0.5, beta=2.0
    ),
    case("Gemm", WHOLE[0], WHOLE[1].T, WHOLE[0, :, :1], alpha=0.5, beta=1.5),
]

IMAGE = floats(2, 4, 7, 6)
SOUND = floats(2, 4, 11)

PLACING = [
    case("ScatterElements", X, WHOLE[:, :1] % 3 - 3, X[:, 1:2], axis=1),
    *[
        case(
            "ScatterElements",
            X,
            WHOLE[:1, :, :2] % 2,
            X[1:, :, 2:],
            axis=1,
            reduction=kind,
        )
        for kind in ("add", "mul", "min", "max")
    ],
    case("ScatterND", X, Fixed([[1, -1], [0, 1]]), floats(2, 4)),
    case("ScatterND", WHOLE, Fixed([[[1]], [[1]]]), WHOLE[:, None], reduction="add"),
    case("TensorScatter", IMAGE, floats(2, 4, 2, 6), ints(5, 0), opset=24),
    case("TensorScatter", X, X[:, :2] * 2, ints(2, 7), mode="circular", opset=24),
    case("OneHot", WHOLE % 7 - 3, Fixed(4), floats(2), axis=1),
    case("EyeLike", X[0], k=1),
    case("TopK", X, Fixed([2]), axis=1, outputs=2),
    case("TopK", WHOLE // 3, Fixed([4]), largest=0, outputs=2),
    *[
        case("Pad", X, Fixed([0, 1, 3, 1, 0, 2]), mode=mode)
        for mode in ("constant", "edge", "reflect", "wrap")
    ],
    case("Pad", WHOLE, Fixed([2, 1]), np.array(7), Fixed([-2])),
    case("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    case("SpaceToDepth", floats(1, 2, 4, 6), blocksize=2),
]

WINDOWS = [
    case("Conv", SOUND, Fixed(floats(6, 2, 3)), floats(6), group=2, pads=[2, 0]),
    case("Conv", SOUND, Fixed(floats(4, 1, 3)), group=4, dilations=[2], strides=[3]),
    case("Conv", IMAGE, Fixed(floats(5, 4, 2, 3)), strides=[2, 3]),
    case(
        "Conv", IMAGE, Fixed(floats(5, 4, 2, 3)), strides=[2, 2], auto_pad="SAME_LOWER"
    ),
    case("MaxPool", IMAGE, kernel_shape=[3, 2], strides=[3, 2], ceil_mode=1),
    case("AveragePool", SOUND, kernel_shape=[3], strides=[2], pads=[1, 1]),
    case("GlobalAveragePool", IMAGE),
    case("Resize", IMAGE, None, Fixed([1, 1, 1.5, 0.5], "f"), mode="linear"),
    case("Resize", IMAGE, None, None, Fixed([9, 4]), axes=[2, 3], mode="cubic"),
    case("Resize", IMAGE, None, None, Fixed([20]), axes=[2], nearest_mode="floor"),
]

NORMS = [
    case("RMSNormalization", X, X[0], axis=1, opset=23),
    case("InstanceNormalization", SOUND, floats(4), X[0, 0]),
    case("BatchNormalization", SOUND, *X[0], np.abs(X[1, 0])),
    case("LpNormalization", X, axis=1),
    case("LogSoftmax", X * 50, axis=1),
    case("ReduceLogSumExp", X * 50, Fixed([0, 2])),
    case("ReduceProd", Fixed(floats(2, 7)), Fixed([1])),
    case("ArgMin", WHOLE // 2, axis=2, select_last_index=1),
]


def einsum(equation, *shapes):
    return case("Einsum", *(floats(*shape) for shape in shapes), equation=equation)


EINSUM = [
    einsum("bqhd,bkhd->bhqk", (2, 3, 4, 5), (2, 6, 4, 5)),
    einsum("ibnd,snd->ibns", (3, 2, 4, 5), (6, 4, 5)),
    einsum("...ij, ...jk", (2, 1, 3, 4), (5, 4, 2)),
    einsum("a...b,b->...a", (2, 3, 4, 5), (5,)),
    einsum("ba,aB", (2, 3), (3, 4)),
    einsum("iij,jk,kl->li", (3, 3, 2), (2, 4), (4, 5)),
    einsum("ij,kl->ki", (2, 3), (4, 5)),
    einsum("ij,ij->j", (1, 3), (4, 3)),
    einsum("i,,i->", (3,), (), (3,)),
    einsum("ii", (4, 4)),
    case("Einsum", WHOLE, WHOLE, equation="abc,adc->bd"),
]

QUERY = Fixed(floats(2, 4, 3, 8))
KEY, VALUE, PAST = floats(2, 2, 5, 8), floats(2, 2, 5, 6), floats(2, 2, 4, 8)


def attention(*further, **attributes):
    """The key is a weight, so that the numbers of heads are constant."""
    return case("Attention", QUERY, Fixed(KEY), VALUE, *further, opset=25, **attributes)


ATTENTION = [
    attention(is_causal=1),
    attention(floats(3, 5) > 0, right_window_size=1),
    attention(floats(2, 1, 3, 9), PAST, PAST[..., :6], left_window_size=1, outputs=3),
    attention(
        None, PAST, PAST[..., :6], is_causal=1, outputs=4, qk_matmul_output_mode=2
    ),
    attention(
        floats(4), None, None, ints(4, 2), left_window_size=0, right_window_size=1
    ),
    case(
        "RotaryEmbedding",
        IMAGE,
        floats(9, 3),
        floats(10, 3),
        floats(2, 7).argsort(),
        opset=23,
    ),
    case(
        "RotaryEmbedding",
        IMAGE,
        floats(2, 7, 2),
        floats(2, 7, 4)[..., 2:],
        rotary_embedding_dim=4,
        interleaved=1,
        opset=23,
    ),
]

OLD_OPSETS = [
    case("Squeeze", floats(1, 3, 1), axes=[-1], opset=11),
    case("Unsqueeze", X, axes=[1], opset=11),
    case("Split", X, axis=2, split=[1, 3], outputs=2, opset=11),
    case("ReduceSum", X, axes=[1], opset=11),
]


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.max, 0, limits.min + 1, limits.max // 2 + 1, 3], dtype)


INTEGERS = [
    made
    for x in map(extremes, (np.uint8, np.int16, np.uint32, np.uint64))
    for made in (
        *binary("Sub Mul Less Max BitwiseXor", (x, x[:, None])),
        *unary("ArgMin BitwiseNot", x),
        case("TopK", x, Fixed([2]), outputs=2, largest=0),
    )
]
FURTHER = [
    case("Det", Fixed([floats(5, 5), np.ones((5, 5))], np.float32)),
    case("CumProd", X, np.array(-2), exclusive=1, reverse=1, opset=26),
    case("LogCumSumExp", SPECIAL[[2, 2, 4, 1, 1, 0, 3]], opset=29),
    case("ReduceProd", X, Given([2, 0]), keepdims=0),
    case("ReduceL2", X, Given([-2])),
    case("Squeeze", X[:, :1], Given([-2])),
    case("Unsqueeze", X, Given([-1, 1])),
    case("Slice", X, *map(Given, ([END, 1], [-END, 9], [-1, 0], [-3, 1]))),
    case("CenterCropPad", X, Given([5, 2, 1])),
    case("ReverseSequence", X, ints(2, 0, 1)),
]

CASES = ELEMENTWISE + LAYOUT + INDEXING + REDUCTIONS + PLACING + WINDOWS + NORMS
CASES += EINSUM + ATTENTION + OLD_OPSETS + INTEGERS + FURTHER


def symbolic(inputs):
    """A symbol of its own for each extent but 1, so equalities must be inferred."""
    return {
        name: [1 if size == 1 else f"{name}{axis}" for axis, size in enumerate(x.shape)]
        for name, x in inputs.items()
    }


@pytest.mark.parametrize("sizes", ["symbolic", "folded"])
@pytest.mark.parametrize("op, operands, outputs, opset, attributes", CASES)
def test_op(graft, op, operands, outputs, opset, attributes, sizes):
    names, inputs, given, constants = [], {}, {}, {}
    for name, operand in zip("abcdefg", operands, strict=False):
        names.append("" if operand is None else name)
        if isinstance(operand, Given):
            given[name] = operand.value
        elif isinstance(operand, Fixed):
            constants[name] = operand.value
        elif operand is not None:
            (constants if sizes == "folded" else inputs)[name] = operand
    nodes = [node(op, ",".join(names), ",".join("wxyz"[:outputs]), **attributes)]
    shapes = symbolic(inputs) if sizes == "symbolic" else None
    inputs |= given
    graft.check(make_model(nodes, inputs, constants, shapes, opset), inputs)


def test_softmax_before_opset_13_is_over_all_axes_from_1(graft):
    model = make_model([node("Softmax", "x")], {"x": X}, opset=12)
    want = np.exp(X) / np.exp(X).sum((1, 2), keepdims=True)
    np.testing.assert_allclose(graft.run(graft.save(model), {"x": X})["y"], want, 1e-6)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_of_a_symbolic_axis(graft, step):
    bounds = [-END, -4, -1, 0, 1, 3, END]
    # ONNX clamps a start before the axis to 0, where NumPy gives nothing.
    starts = bounds if step > 0 else bounds[2:]
    constants = {f"at{bound}": ints(bound) for bound in bounds}
    nodes = [
        node("Slice", f"x,at{start},at{end},at0,step", f"{start}:{end}")
        for start, end in itertools.product(starts, bounds)
    ]
    nodes.append(node("Concat", ",".join(n.output[0] for n in nodes[::5]), axis=0))
    model = make_model(
        nodes, {"x": floats(1)}, constants | {"step": ints(step)}, {"x": ["n"]}
    )
    for sliced in nodes[:-1]:
        model.graph.output.add().name = sliced.output[0]
    for length in (0, 1, 3, 7):
        graft.check(model, {"x": floats(length)})


SIZES = {"zero": np.array(0), "one": np.array(1), "two": np.array(2)}
VECTORS = {
    "three": ints(3),
    "v0": ints(0),
    "v1": ints(1),
    "last": ints(-1),
    "end": ints(END),
}
LENGTH = [node("Shape", "x", "shape"), node("Gather", "shape,zero", "n")]
FIRST_ROW = node("Slice", "x,v0,v1", "row")
LAST_ROW = node("Slice", "x,last,end", "row")

SHAPE_ARITHMETIC = {
    "causal mask": [
        *LENGTH,
        node("Range", "zero,n,one", "keys"),
        node("Unsqueeze", "keys,v1", "queries"),
        node("LessOrEqual", "keys,queries"),
    ],
    "second half": [
        *LENGTH,
        node("Div", "n,two", "half"),
        node("Unsqueeze", "half,v0", "start"),
        node("Slice", "x,start,end"),
    ],
    "padding to even": [
        *LENGTH,
        node("Neg", "n", "minus"),
        node("Mod", "minus,two", "spare"),
        node("Range", "zero,spare,one"),
    ],
    "expand with -1 for as it is": [
        node("Shape", "x", "shape"),
        node("Concat", "last,shape", "wanted", axis=0),
        node("Equal", "wanted,last", "open"),
        node("Where", "open,v1,wanted", "target"),
        node("Expand", "x,target"),
    ],
    "size as a float": [
        *LENGTH,
        node("CastLike", "n,x", "count"),
        node("Div", "x,count"),
    ],
    "bound of either sign": [
        *LENGTH,
        node("Sub", "n,three", "spare"),
        node("Slice", "x,spare,end"),
    ],
    "padding of either sign": [
        *LENGTH,
        node("Sub", "three,n", "missing"),
        node("Concat", "v0,missing", "pads", axis=0),
        node("Pad", "x,pads,,v0"),
    ],
    "range of floats": [
        *LENGTH,
        *[node("CastLike", f"{name},x", f"{name}.f") for name in ("one", "n", "two")],
        node("Range", "one.f,n.f,two.f"),
    ],
    "count of elements": [
        node("Shape", "x", "shape"),
        node("ReduceProd", "shape", "count"),
        node("Reshape", "x,count"),
    ],
    "roll": [
        *LENGTH,
        node("Mod", "last,n", "cut"),
        node("Slice", "x,v0,cut", "front"),
        node("Slice", "x,cut,end", "back"),
        node("Concat", "back,front", "rolled", axis=0),
        node("Sub", "rolled,x"),
    ],
    "one extent replaced": [
        node("Shape", "x", "shape"),
        node("ScatterElements", "shape,last,v1", "thin"),
        node("ConstantOfShape", "thin"),
    ],
    "longest side": [
        node("Shape", "x", "shape"),
        node("ReduceMax", "shape", "side"),
        node("ConstantOfShape", "side"),
    ],
    "first row broadcasts": [FIRST_ROW, node("Sub", "x,row")],
    "last row broadcasts": [LAST_ROW, node("Sub", "row,x")],
    "last row expands": [*LENGTH, LAST_ROW, node("Expand", "row,shape")],
    "last row is squeezed": [LAST_ROW, node("Squeeze", "row")],
}


@pytest.mark.parametrize("name", SHAPE_ARITHMETIC)
def test_one_saved_graph_serves_every_size(graft, name):
    model = make_model(
        SHAPE_ARITHMETIC[name], {"x": floats(1, 3)}, SIZES | VECTORS, {"x": ["n", 3]}
    )
    graft("opt", graft.save(model), "-o", "m.gir")
    for length in (1, 2, 5):
        inputs = {"x": floats(length, 3)}
        assert_matches_reference(graft.run("m.gir", inputs), model, inputs)


def test_a_sum_of_sizes_stays_within_the_table_that_it_slices(graft):
    nodes = [
        node("Shape", "past", "start"),
        node("Concat", "past,x", "all", axis=0),
        node("Shape", "all", "stop"),
        node("Slice", "table,start,stop", "rows"),
        node("Add", "rows,x"),
    ]
    inputs = {"past": floats(3), "x": floats(2)}
    model = make_model(nodes, inputs, {"table": floats(6)}, {"past": ["p"], "x": ["n"]})
    graft.check(model, inputs)
    graft("opt", graft.save(model), "-o", "m.gir")
    assert "min(" not in (graft.folder / "m.gir").read_text(encoding="utf-8")
    longer = graft.run_arguments("m.gir", inputs | {"x": floats(4)})
    assert "index 6 is outside axis 0" in graft.error(*longer)


def test_length_after_strided_convolutions(graft):
    nodes = [
        node("Conv", "x,wide", "once", strides=[5]),
        node("Conv", "once,narrow", strides=[2]),
    ]
    weights = {"wide": floats(2, 1, 10), "narrow": floats(3, 2, 3)}
    model = make_model(nodes, {"x": floats(1)}, weights, {"x": [1, 1, "n"]})
    graft("opt", graft.save(model), "-o", "m.gir")
    text = (graft.folder / "m.gir").read_text(encoding="utf-8")
    assert "symbol n in [20, " in text
    assert "f32[1,3,floordiv(n, 10) - 1]" in text
    for length in (20, 29, 30):
        graft.check(model, {"x": floats(1, 1, length)})
