"""Local functions, branches and sequences."""

import numpy as np
import onnx
import pytest
from driver import floats, ints, make_model, node

X = floats(2, 3)


def parse(nodes, *functions, inputs="float[2,3] x"):
    """In ONNX's text form, with the functions in the domain `f`."""
    imports = '["": 21, "f": 1]'
    text = (
        f"<ir_version: 10, opset_import: {imports}> main ({inputs}) => (y) {{{nodes}}}"
    )
    for function in functions:
        overload, body = function if isinstance(function, tuple) else ("", function)
        text += f'<domain: "f", overload: "{overload}", opset_import: {imports}> {body}'
    return onnx.parser.parse_model(text)


def run(graft, model, **inputs):
    return graft.run(graft.save(model), {"x": X} | inputs)["y"]


LEAKY = (
    "leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"
)
OUTER = "outer <gain> (a) => (b) { t = f.leaky<slope: float = @gain>(a) b = Neg(t) }"
BARE = "bare <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"


@pytest.mark.parametrize(
    "call, slope, sign",
    [
        ("f.leaky<slope=3.0>", 3, 1),
        ("f.leaky", 0.5, 1),
        ("f.outer<gain=2.0>", 2, -1),
        ("f.outer", 0.5, -1),
        ("f.bare", 0.01, 1),
    ],
)
def test_attributes_pass_through_calls(graft, call, slope, sign):
    got = run(graft, parse(f"y = {call}(x)", OUTER, LEAKY, BARE))
    np.testing.assert_allclose(got, sign * np.where(X > 0, X, slope * X), rtol=1e-6)


def test_overloads_and_local_names(graft):
    model = parse(
        "t = f.step:double(x) u = f.step:square(t) y = f.step(u)",
        ("double", "step (t) => (x) { x = Add(t, t) }"),
        ("square", "step (x) => (y) { y = Mul(x, x) }"),
        "step (x) => (y) { t = Neg(x) y = Identity(t) }",
    )
    np.testing.assert_array_equal(run(graft, model), -((X + X) ** 2))


def test_omitted_inputs_and_outputs(graft):
    clip = "clip (a, low, high) => (b, c) { b = Clip(a, low, high) c = Neg(b) }"
    model = parse(
        'zero = Constant<value_float=0.0>() t = f.clip(x, "", zero) u, y = f.clip(t)',
        clip,
    )
    np.testing.assert_array_equal(run(graft, model), -np.minimum(X, 0))


def test_function_has_its_own_opset(graft):
    model = parse("y = f.soft(x)", "soft (a) => (b) { b = Softmax<axis=0>(a) }")
    model.functions[0].opset_import[0].version = 11
    np.testing.assert_allclose(run(graft, model), np.exp(X) / np.exp(X).sum(), 1e-6)


def test_each_call_is_a_site_with_a_name_of_its_own(graft):
    attend = """attend (q) => (o) {
        k = Transpose(q) s = MatMul(q, k) p = Softmax(s) o = MatMul(p, q) }"""
    model = parse("t = f.attend(x) y = f.attend(t)", attend, inputs="float[n,32] x")
    report = graft.json("explain", graft.save(model), "--target", "cuda:sm_90")
    sites = [(site["node"], site["fused"]) for site in report["sites"]]
    assert sites == [("t/p", True), ("y/p", True)]


def chain(depth, calls):
    """Each function calls the next one `calls` times."""
    functions = [f"f{depth} (t0) => (t1) {{ t1 = Neg(t0) }}"]
    for i in range(1, depth):
        body = " ".join(f"t{j + 1} = f.f{i + 1}(t{j})" for j in range(calls))
        functions.append(f"f{i} (t0) => (t{calls}) {{ {body} }}")
    return parse("y = f.f1(x)", *functions)


def test_calls_nest_to_the_limit(graft):
    np.testing.assert_array_equal(run(graft, chain(64, 1)), -X)


@pytest.mark.parametrize(
    "model, message",
    [
        (chain(65, 1), "nest deeper than the limit of 64"),
        (chain(60, 2), "more nodes than the limit of 2000000"),
        (
            parse(
                "y = f.a(x)",
                "a (x) => (y) { y = f.b(x) }",
                "b (x) => (y) { y = f.a(x) }",
            ),
            'function "a" calls itself',
        ),
        (parse("y = f.leaky(x)", LEAKY, LEAKY), 'function "leaky" is defined twice'),
        (parse("y = f.leaky:other(x)", LEAKY), "unsupported ops: f.leaky (1)"),
        (parse("y = f.leaky(x, x)", LEAKY), "has 2 inputs, but the function takes 1"),
        (
            parse("y = f.a(x)", "a (x) => (y) { y = Turn(x) }"),
            "unsupported ops: Turn (1)",
        ),
        (
            parse("y = f.a(x)", "a (t) => (u) { u = Add(t, x) }"),
            'node "y" (a): node "u" (Add): "x" is read before anything defines it',
        ),
        (parse("y = SequenceConstruct(x)"), 'node "y" (output): is a sequence'),
        (parse("s = SequenceConstruct(x) y = Neg(s)"), "input 0 is a sequence"),
        (parse("y = SequenceLength(x)"), "input 0 is not a sequence"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(graft, model, message):
    assert message in graft.error(*graft.run_arguments(graft.save(model), {"x": X}))


def branches(otherwise):
    return f"""y = If(c) <then_branch = a () => (t) {{ t = Neg(x) }},
        else_branch = b () => (t) {{ t = {otherwise} }}>"""


@pytest.mark.parametrize("width, want", [(3, -X), (4, X.T)])
def test_condition_that_folds_picks_a_branch(graft, width, want):
    condition = (
        f"w = Shape<start=1>(x) k = Constant<value_int={width}>() c = Equal(w, k)"
    )
    model = parse(f"{condition} {branches('Transpose(x)')}", inputs="float[n,3] x")
    np.testing.assert_array_equal(run(graft, model), want)


@pytest.mark.parametrize("op", ["Greater", "GreaterOrEqual", "Less", "LessOrEqual"])
def test_a_size_picks_one_of_two_tables(graft, op):
    model = parse(
        f"""n = Shape<end=1>(x) k = Constant<value_int=2>() c = {op}(n, k)
        y = If(c) <
            then_branch = a () => (t) <float[1,2] t = {{1,2}}> {{}},
            else_branch = b () => (t) <float[2,2] t = {{3,4,5,6}}> {{}}>""",
        inputs="float[n,3] x",
    )
    for rows in (1, 2, 3):
        graft.check(model, {"x": floats(rows, 3)})


def test_condition_from_data(graft):
    inputs = "float[2,3] x, bool c"
    model = parse(branches("Abs(x)"), inputs=inputs)
    np.testing.assert_array_equal(run(graft, model, c=np.array(True)), -X)
    np.testing.assert_array_equal(run(graft, model, c=np.array(False)), abs(X))
    unlike = parse(branches("Transpose(x)"), inputs=inputs)
    np.testing.assert_array_equal(run(graft, unlike, c=np.array(False)), X.T)


@pytest.mark.parametrize("split, keepdims", [("", 0), ("", 1), ("two", 1), ("both", 1)])
def test_sequences(graft, split, keepdims):
    nodes = [
        node("SplitToSequence", f"x,{split}", "parts", axis=1, keepdims=keepdims),
        node("Identity", "parts", "same"),
        node("SequenceAt", "same,last", "tail"),
        node("SequenceErase", "same", "fewer"),
        node("SequenceLength", "fewer", "count"),
        node("SequenceInsert", "fewer,tail,zero", "turned"),
        node("SequenceInsert", "turned,tail,count", "more"),
        node("ConcatFromSequence", "more", "joined", axis=-1, new_axis=1 - keepdims),
        node("SequenceEmpty", "", "none"),
        node("SequenceInsert", "none,joined", "one"),
        node("SequenceAt", "one,zero", "again"),
        node("SequenceConstruct", "joined,again", "pair"),
        node("ConcatFromSequence", "pair", axis=0, new_axis=1),
    ]
    constants = {"zero": 0, "last": -1, "two": 2, "both": ints(1, 4)}
    inputs = {"x": floats(2, 5)}
    graft.check(make_model(nodes, inputs, constants, {"x": ["n", 5]}), inputs)
