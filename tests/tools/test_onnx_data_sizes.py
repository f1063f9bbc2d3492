"""Sizes that come from tensor data, and arithmetic on sizes."""

import numpy as np
import pytest
from driver import floats, ints
from models_in_text import check, refusal

MOST = np.iinfo(np.int64).max


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_between_inputs(graft, step):
    bounds = [(1, 5), (-4, -1), (5, 1), (-2, -99), (2, MOST), (-MOST, 3), (9, 9)]
    check(
        graft,
        f"""(float[n, 2] x, int64[1] start, int64[1] end) => (float[m, 2] y)
        <int64[1] axes = {{0}}, int64[1] steps = {{{step}}}>
        {{ y = Slice(x, start, end, axes, steps) }}""",
        *(
            {"x": floats(7, 2), "start": ints(start), "end": ints(end)}
            for start, end in bounds
            # ONNX Runtime reads the greatest end of a backward slice as the least.
            if step > 0 or end != MOST
        ),
    )


def test_range_between_inputs(graft):
    for kind, dtype, limits in [
        ("int32", np.int32, [(0, 5, 1), (-3, 4, 2), (4, -4, -3), (3, 1, 1)]),
        ("float", np.float32, [(0.5, 3, 0.5), (1, -1, -0.75)]),
    ]:
        check(
            graft,
            f"({kind} a, {kind} b, {kind} c) => ({kind}[n] y) {{ y = Range(a, b, c) }}",
            *(dict(zip("abc", map(dtype, given), strict=True)) for given in limits),
        )


def test_shapes_that_are_inputs(graft):
    check(
        graft,
        """(float[a, b] x, int64[3] to, int64[3] more, int64[4] pads, int64[1] k)
        => (float[p, q, r] y, float[s, t] padded, float[u, v] top, int64[u, v] at)
        {
          shaped = Reshape(x, to)
          y = Tile(shaped, more)
          padded = Pad(x, pads)
          top, at = TopK(x, k)
        }""",
        *(
            {"x": floats(4, 6), "to": to, "more": more, "pads": pads, "k": k}
            for to, more, pads, k in [
                (ints(2, 3, 4), ints(1, 2, 1), ints(1, 0, 2, 3), ints(2)),
                (ints(0, -1, 2), ints(2, 1, 3), ints(-1, 2, 0, -2), ints(6)),
            ]
        ),
    )


@pytest.mark.parametrize("threshold", [-9, 0.3, 9])
def test_nonzero_and_compress(graft, threshold):
    check(
        graft,
        """(float[a, 3, b] x, float t) => (int64[3, n] at, float[n] y, float[m] z)
        <int64[1] flat = {-1}>
        {
          high = Greater(x, t)
          at = NonZero(high)
          tuples = Transpose(at)
          y = GatherND(x, tuples)
          flags = Reshape(high, flat)
          kept = Compress(x, flags)
          z = Mul(y, kept)
        }""",
        {"x": floats(2, 3, 5), "t": np.float32(threshold)},
    )


@pytest.mark.parametrize(
    "attributes", ["sorted = 1", "sorted = 0", "axis = 0", "axis = 0, sorted = 0"]
)
def test_unique(graft, attributes):
    rank = "n, 2" if "axis" in attributes else "n"
    check(
        graft,
        f"""(float[a, 2] x) => (float[{rank}] y, int64[n] i, int64[m] j, int64[n] c)
        {{ y, i, j, c = Unique <{attributes}> (x) }}""",
        {"x": np.round(floats(19, 2)) + 0},
    )


CACHE = """(float[1, 2, n, 8] q, float[1, 2, 12, 8] cache, int64 offset)
=> (float[1, 2, n, 8] y, float[1, 2, 12, 8] written)
<int64[1] zero = {0}, int64[1] two = {2}, int64 first = {0}, int64 step = {1},
 int64[1] one = {1}, int64[4] column = {1, 1, -1, 1}, float hidden = {-inf}>
{
  shape = Shape(q)
  axis = Squeeze(two)
  n = Gather(shape, axis)
  end = Add(offset, n)
  positions = Range(offset, end, step)
  upright = Reshape(positions, column)
  places = Expand(upright, shape)
  written = ScatterElements <axis = 2> (cache, places, q)
  ends = Unsqueeze(end, zero)
  k = Slice(written, zero, ends, two)
  turned = Transpose <perm = [0, 1, 3, 2]> (k)
  scores = MatMul(q, turned)
  keys = Range(first, end, step)
  seen = LessOrEqual(keys, upright)
  masked = Where(seen, scores, hidden)
  p = Softmax(masked)
  y = MatMul(p, k)
}"""


def cache_inputs(new, offset):
    return {"q": floats(1, 2, new, 8), "cache": floats(1, 2, 12, 8), "offset": offset}


def test_cache_up_to_an_offset_has_a_proved_mask(graft):
    cases = (cache_inputs(*sizes) for sizes in [(5, 0), (1, 11), (3, 4)])
    text = check(graft, CACHE, *cases, sites=1)
    assert "causal=true" in text
    assert text.count("measure(") == 1


def test_offset_outside_the_cache_is_refused(graft):
    assert "outside an axis of 12" in refusal(graft, CACHE, cache_inputs(3, 10))
    assert "offset is -2" in refusal(graft, CACHE, cache_inputs(1, -2))


def test_batch_that_is_trimmed_to_its_longest_row_fuses(graft):
    check(
        graft,
        """(float[b, t, 8] x, int64[b] lengths) => (float[b, n, 8] y)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[2] two = {1, 2},
         int64 first = {0}, int64 step = {1}, float hidden = {-1e9}>
        {
          longest = ReduceMax <keepdims = 0> (lengths)
          end = Unsqueeze(longest, zero)
          q = Slice(x, zero, end, one)
          keys = Range(first, longest, step)
          limits = Unsqueeze(lengths, two)
          seen = Less(keys, limits)
          turned = Transpose <perm = [0, 2, 1]> (q)
          scores = MatMul(q, turned)
          masked = Where(seen, scores, hidden)
          p = Softmax(masked)
          y = MatMul(p, q)
        }""",
        {"x": floats(2, 7, 8), "lengths": ints(3, 5)},
        {"x": floats(3, 9, 8), "lengths": ints(9, 1, 2)},
        sites=1,
    )


def test_site_whose_probabilities_have_another_reader_is_listed_once(graft):
    check(
        graft,
        """(float[t, 8] x, int64 n) => (float[t, 8] y, float[t, u] both, int64[m] r)
        <int64 first = {0}, int64 step = {1}>
        {
          turned = Transpose(x)
          scores = MatMul(x, turned)
          p = Softmax(scores)
          y = MatMul(p, x)
          both = Concat <axis = 1> (p, p)
          r = Range(first, n, step)
        }""",
        {"x": floats(5, 8), "n": 3},
        sites=1,
    )
    for path in ("the model.onnx", "m.gir"):
        report = graft.json("verify", path, "--inputs", "in", "--device", "cpu")
        assert [site["fused"] for site in report["sites"]] == [True]


def test_huge_size_is_refused(graft):
    graph = "(int64[2] shape) => (float[a, b] y) { y = ConstantOfShape(shape) }"
    assert "must be in 0..1073741823" in refusal(
        graft, graph, {"shape": ints(1, 2**40)}
    )
    assert "too large" in refusal(graft, graph, {"shape": ints(2**29, 2**29)})


# As PyTorch's two exporters write (n - 4) // 2, and as C would.
DIVISIONS = {
    "script": """
      truncated = Div(less, two)
      below = Less(less, zero)
      other = Less(two, zero)
      negative = Xor(below, other)
      rest = Mod(less, two)
      whole = Equal(rest, zero)
      broken = Not(whole)
      fix = And(negative, broken)
      lower = Sub(truncated, one)
      half = Where(fix, lower, truncated)""",
    "dynamo": """
      truncated = Div(less, two)
      sign = Sign(less)
      other = Sign(two)
      opposite = Neg(other)
      negative = Equal(sign, opposite)
      rest = Mod(less, two)
      broken = Cast <to = 9> (rest)
      fix = And(negative, broken)
      offset = Cast <to = 7> (fix)
      half = Sub(truncated, offset)""",
    "truncating": "half = Div(less, two)",
}


@pytest.mark.parametrize("division", DIVISIONS)
def test_division_of_a_size_that_may_be_negative(graft, division):
    text = check(
        graft,
        f"""(float[n, 8] x) => (float[m, 8] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}},
         int64[1] four = {{4}}>
        {{
          n = Shape <end = 1> (x)
          less = Sub(n, four)
          {DIVISIONS[division]}
          q = Slice(x, zero, half)
          turned = Transpose(q)
          scores = MatMul(q, turned)
          p = Softmax(scores)
          y = MatMul(p, q)
        }}""",
        *({"x": floats(n, 8)} for n in (11, 3, 1, 4, 8)),
        sites=1,
    )
    assert "measure(" not in text
