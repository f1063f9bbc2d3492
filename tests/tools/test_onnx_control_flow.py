"""If, Loop and Scan, and the sequences that pass through them."""

import numpy as np
import pytest
from driver import floats, ints
from models_in_text import check, parse, refusal


def attend(q, k, y):
    return f"""
      {y}_t = Transpose({k})
      {y}_s = MatMul({q}, {y}_t)
      {y}_p = Softmax({y}_s)
      {y} = MatMul({y}_p, {k})"""


# Only the second branch needs the mask to be as long as the new tokens.
MERGED = f"""(bool[1] cached, float[n, 8] x, float[p, 8] past, float[t, 1] mask)
=> (float[n, 8] y, float[t, 8] present)
{{
  y, present = If(cached) <
    then_branch = a () => (float[n, 8] a_y, float[t, 8] a_k) {{
      all = Concat <axis = 0> (past, x)
      a_k = Mul(all, mask)
      {attend("x", "a_k", "a_y")}
    }},
    else_branch = b () => (float[n, 8] b_y, float[t, 8] b_k) {{
      b_k = Mul(x, mask)
      {attend("x", "b_k", "b_y")}
    }}>
}}"""


def merged_inputs(cached, mask):
    shapes = {"x": (3, 8), "past": (4, 8), "mask": (mask, 1)}
    return {"cached": [cached]} | {name: floats(*to) for name, to in shapes.items()}


def test_branches_keep_their_own_facts(graft):
    check(graft, MERGED, merged_inputs(True, 7), merged_inputs(False, 3), sites=2)
    graft("opt", "m.gir", "-o", "m.dot")
    assert 'label="else"' in (graft.folder / "m.dot").read_text(encoding="utf-8")
    report = graft.json("verify", "the model.onnx", "--inputs", "in", "--device", "cpu")
    assert [len(site["arms"]) for site in report["sites"]] == [0, 2]


def test_a_branch_checks_its_facts(graft):
    assert "else: " in refusal(graft, MERGED, merged_inputs(False, 7))


SQUEEZED = """(float[n, m] x) => (float[a] y)
<int64[1] one = {{1}}>
{{
  m = Shape <start = 1> (x)
  single = Equal(m, one)
  z = If(single) <
    then_branch = a () => (float[n] flat) {{ flat = Squeeze(x, one) }},
    else_branch = b () => (float[n, m] same) {{ same = Identity(x) }}>
  {use}
}}"""


def test_branches_of_two_ranks_take_the_one_that_the_rest_can_use(graft):
    check(
        graft,
        SQUEEZED.format(use="y = Transpose <perm = [0]> (z)"),
        {"x": floats(3, 1)},
    )
    general = SQUEEZED.format(use="y = ReduceSum <keepdims = 0> (z, one)")
    check(graft, general, {"x": floats(3, 2)})


@pytest.mark.parametrize("count", [0, 1, 30])
def test_loop_with_a_growing_cache(graft, count):
    check(
        graft,
        f"""(float[1, 8] x, int64 count) => (float[1, 8] y, float[n, 8] cache)
        {{
          y, cache = Loop(count, , x, x) <body = b (
              int64 i, bool on, float[1, 8] last, float[p, 8] keys)
              => (bool still, float[1, 8] next, float[q, 8] more) {{
            still = Identity(on)
            {attend("last", "keys", "o")}
            next = Sin(o)
            more = Concat <axis = 0> (keys, next)
          }}>
        }}""",
        {"x": floats(1, 8), "count": count},
        sites=1,
    )


def test_carried_value_that_starts_with_one_row_stretches(graft):
    check(
        graft,
        """(float[n, 2] x, int64 count) => (float[m, 2] y)
        <float[1, 2] start = {1, 2}, float[2, 2] w = {0.5, 1, -1, 0.25}>
        {
          y = Loop(count, , start) <body = b (int64 i, bool on, float[p, 2] h)
              => (bool still, float[q, 2] next) {
            still = Identity(on)
            mixed = MatMul(h, w)
            next = Add(mixed, x)
          }>
        }""",
        *({"x": floats(n, 2), "count": count} for n, count in [(3, 4), (3, 0), (1, 2)]),
    )


def test_while_loop_around_a_loop_and_a_condition(graft):
    check(
        graft,
        """(float[n] x, float limit) => (float[n] y, float[m] totals)
        <bool yes = {1}, int64 one = {1}, int64 two = {2}>
        {
          y, totals = Loop(, yes, x) <body = outer (int64 i, bool on, float[n] v)
              => (bool below, float[n] w, float total) {
            times = Add(i, one)
            w = Loop(times, , v) <body = inner (int64 j, bool go, float[n] u)
                => (bool still, float[n] next) {
              still = Identity(go)
              rest = Mod(j, two)
              even = Less(rest, one)
              next = If(even) <
                then_branch = a () => (float[n] sum) { sum = Add(u, x) },
                else_branch = b () => (float[n] root) { root = Sqrt(u) }>
            }>
            total = ReduceSum <keepdims = 0> (w)
            far = Cast <to = 1> (i)
            below = Less(far, limit)
          }>
        }""",
        *({"x": abs(floats(3)), "limit": np.float32(limit)} for limit in (0, 4.5)),
    )


@pytest.mark.parametrize("backwards", [0, 1])
def test_scan(graft, backwards):
    check(
        graft,
        f"""(float[2] h, float[2, n] x, float[n, 2] g) => (float[2] last, float[2, n] y)
        {{
          last, y = Scan(h, x, g) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
              scan_input_directions = [{backwards}, 0], scan_output_axes = [1],
              scan_output_directions = [{backwards}],
              body = b (float[2] s, float[2] a, float[2] k)
              => (float[2] t, float[2] o) {{
            kept = Mul(s, k)
            t = Add(kept, a)
            o = Tanh(t)
          }}>
        }}""",
        *({"h": floats(2), "x": floats(2, n), "g": floats(n, 2)} for n in (5, 1)),
    )


@pytest.mark.parametrize("split", ["x", "x, ones", "x, others"])
def test_repeat_interleave(graft, split):
    check(
        graft,
        f"""(float[2, n] x, int64[n] repeats) => (float[2, m] y, int64 count)
        <int64[1] one = {{1}}, int64[1] open = {{-1}}>
        {{
          shape = Shape(repeats)
          ones = ConstantOfShape <value = int64[1] {{1}}> (shape)
          others = Abs(ones)
          columns = SplitToSequence <axis = 1> ({split})
          n = SequenceLength(columns)
          empty = SequenceEmpty()
          all = Loop(n, , empty) <body = b (int64 i, bool on, seq(float) so_far)
              => (bool still, seq(float) more) {{
            still = Identity(on)
            column = SequenceAt(columns, i)
            times = Gather(repeats, i)
            width = Reshape(times, one)
            given = Concat <axis = 0> (open, width)
            kept = Equal(given, open)
            to = Where(kept, one, given)
            repeated = Expand(column, to)
            more = SequenceInsert(so_far, repeated)
          }}>
          y = ConcatFromSequence <axis = 1> (all)
          count = SequenceLength(all)
        }}""",
        {"x": floats(2, 4), "repeats": ints(2, 0, 30, 1)},
        {"x": floats(2, 1), "repeats": ints(1)},
    )


@pytest.mark.parametrize("join", ["axis = 1", "axis = -1, new_axis = 1", "axis = 0"])
def test_loop_adds_to_one_sequence(graft, join):
    rank = "a, b, c" if "new" in join else "a, b"
    check(
        graft,
        f"""(float[2, n] x, int64 count, int64 at) => (float[{rank}] y, float[2, n] z)
        {{
          first = SequenceConstruct(x)
          last, all = Loop(count, , x, first) <body = b (
              int64 i, bool on, float[2, n] v, seq(float) so_far)
              => (bool still, float[2, n] w, seq(float) more) {{
            still = Identity(on)
            w = Cos(v)
            more = SequenceInsert(so_far, w)
          }}>
          y = ConcatFromSequence <{join}> (all)
          z = SequenceAt(all, at)
        }}""",
        {"x": floats(2, 3), "count": 4, "at": -2},
        {"x": floats(2, 3), "count": 0, "at": 0},
    )


def test_loop_reads_a_sequence_that_keeps_its_length(graft):
    check(
        graft,
        """(float[2] x, int64 count) => (float[n] y)
        <int64 zero = {0}, int64 one = {1}>
        {
          pair = SequenceConstruct(x, x)
          last = Loop(count, , pair) <body = b (int64 i, bool on, seq(float[p]) two)
              => (bool still, seq(float[q]) next) {
            still = Identity(on)
            a = SequenceAt(two, zero)
            b = SequenceAt(two, one)
            both = Concat <axis = 0> (a, b)
            c = Sin(both)
            next = SequenceConstruct(b, c)
          }>
          y = ConcatFromSequence <axis = 0> (last)
        }""",
        {"x": floats(2), "count": 5},
    )


def test_nesting_that_would_take_for_ever_is_refused(graft):
    body = "v30 = Concat <axis = 0> (u30, u30)"
    for n in range(30, 0, -1):
        body = f"""
          w{n} = Loop(count, , u{n - 1}) <body = b{n} (
              int64 i{n}, bool c{n}, float[a] u{n})
              => (bool c{n}, float[b] v{n}) {{ {body} }}>
          v{n - 1} = Identity(w{n})"""
    model = parse(f"(float[2] u0, int64 count) => (float[n] v0) {{ {body} }}")
    assert "nest too deeply" in graft.error("explain", graft.save(model))
