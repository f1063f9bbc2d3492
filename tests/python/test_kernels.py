"""The direct kernels on NumPy arrays, against plain NumPy in fp64."""

import pickle

import graft
import ml_dtypes
import numpy as np
import pytest

TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 2.5e-2}


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def operands(dtype=np.float32):
    shapes = [(2, 4, 5, 16), (2, 2, 9, 16), (2, 2, 9, 8)]
    return [normal(*shape, dtype=dtype) for shape in shapes]


def widened(q, k, v):
    return (np.repeat(x.astype(float), q.shape[1] // x.shape[1], 1) for x in (q, k, v))


def behind(q, k):
    keys = np.arange(k.shape[2])
    return keys[-q.shape[2] :, None] - keys


def exact(q, k, v, bias=0):
    """Causal attention, and its log-sum-exp."""
    q, k, v = widened(q, k, v)
    weights = np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) + bias)
    weights *= behind(q, k) >= 0
    return weights @ v / weights.sum(3, keepdims=True), np.log(weights.sum(3))


def assert_near(got, want):
    tolerance = TOLERANCES[got.dtype.name] * max(1, np.abs(want).max())
    np.testing.assert_allclose(got.astype(float), want, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_attention(dtype):
    q, k, v = operands(dtype)
    sums = np.full(q.shape[:3], np.nan, np.float32)
    out = graft.attention(q, k, v, causal=True, log_sum_exp=sums)
    assert out.dtype == dtype
    assert_near(out, exact(q, k, v)[0])
    assert_near(sums, exact(q, k, v)[1])


def test_each_option_reaches_the_kernel():
    q, k, v = operands()
    bias, keep = normal(1, 4, 5, 9), np.arange(9).reshape(1, 1, 1, 9) != 4
    slopes, sinks = normal(4), normal(4, seed=1)
    got = graft.attention(
        *(q, k, v),
        **dict(causal=True, scale=0.5, window=6, softcap=2.0),
        **dict(bias=bias, mask=keep, alibi=slopes, sinks=sinks),
    )
    q, k, v = widened(q, k, v)
    distance = behind(q, k)
    scores = 2 * np.tanh(q @ k.swapaxes(2, 3) / 4) - slopes[:, None, None] * distance
    weights = np.exp(scores + bias) * (keep & (distance >= 0) & (distance < 6))
    total = weights.sum(3, keepdims=True) + np.exp(sinks)[:, None, None]
    assert_near(got, weights @ v / total)


def test_views_are_read_and_written_in_place():
    q = normal(2, 5, 4, 16).swapaxes(1, 2)
    k = normal(2, 2, 9, 16)[:, :, ::-1]
    v = np.broadcast_to(normal(1, 1, 9, 8), (2, 2, 9, 8))
    memory = np.full((2, 4, 5, 16), np.nan, np.float32)
    out = memory[..., ::2]
    assert graft.attention(q, k, v, causal=True, out=out) is out
    assert_near(out, exact(q, k, v)[0])
    assert np.isnan(memory[..., 1::2]).all()
    assert_near(graft.attention(q.astype(">f4"), k, v, causal=True), out)


def test_gradients_match_finite_differences():
    inputs = operands()
    out = graft.attention(*inputs, causal=True)
    upstream = normal(*out.shape)
    gradients = graft.attention_backward(upstream, *inputs, out, causal=True)
    for i, gradient in enumerate(gradients):
        step = normal(*gradient.shape, dtype=float, seed=1)
        up, down = (
            exact(*inputs[:i], inputs[i] + size * step, *inputs[i + 1 :])[0]
            for size in (1e-6, -1e-6)
        )
        slope = ((up - down) * upstream).sum() / 2e-6
        assert (gradient * step).sum() == pytest.approx(slope, rel=1e-4)


def test_linear_attention_carries_its_state():
    q, k, v = (normal(1, 2, 9, 8, seed=i) for i in range(3))
    a, b = (np.where(x > 0, x + 1, np.exp(x)).astype(float) for x in (q, k))
    weights = np.tril(a @ b.swapaxes(2, 3))
    state = dict(state=np.zeros((1, 2, 8, 8), "f"), normaliser=np.zeros((1, 2, 8), "f"))
    parts = [
        graft.linear_attention(
            *(x[:, :, part] for x in (q, k, v)), causal=True, **state
        )
        for part in (slice(6), slice(6, 9))
    ]
    assert_near(np.concatenate(parts, 2), weights @ v / weights.sum(3, keepdims=True))


def test_varlen_attention_appends_in_place_or_not_at_all():
    q, k, v = (normal(3, heads, 16, seed=i) for i, heads in enumerate((4, 2, 2)))
    cache = dict(past_key=normal(1, 2, 8, 16), past_value=normal(1, 2, 8, 16, seed=1))
    before = cache["past_key"].copy()
    starts = np.array([0, 3], np.int32)
    with pytest.raises(graft.Error, match="9"):
        graft.varlen_attention(q, k, v, starts, 3 * starts, causal=True, **cache)
    np.testing.assert_array_equal(cache["past_key"], before)
    out = graft.varlen_attention(q, k, v, starts, 2 * starts, causal=True, **cache)
    np.testing.assert_array_equal(cache["past_key"][0, :, 3:6], k.swapaxes(0, 1))
    want = exact(q.swapaxes(0, 1)[None], *(x[:, :, :6] for x in cache.values()))[0]
    assert_near(out, want[0].swapaxes(0, 1))
    again = graft.varlen_attention(
        q, None, None, starts, 2 * starts, causal=True, **cache
    )
    assert_near(again, out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(key=normal(2, 3, 9, 16)), "3"),
        (dict(key=normal(2, 2, 9, 16, dtype=np.float16)), "f16"),
        (dict(mask=np.ones(9, np.complex64)), "mask: complex64 is none of"),
        (dict(out=np.broadcast_to(np.float32(0), (2, 4, 5, 8))), "must be writeable"),
        (dict(scale=0.0), "the scale is 0"),
        (dict(kernel="flash_hopper"), "flash_hopper"),
    ],
)
def test_a_bad_call_names_its_cause(change, message):
    given = dict(zip(("query", "key", "value"), operands(), strict=True))
    with pytest.raises(graft.Error, match=message) as caught:
        graft.attention(**given | change)
    assert pickle.loads(pickle.dumps(caught.value)).code == caught.value.code


def test_a_list_is_no_tensor():
    q, k, v = operands()
    with pytest.raises(TypeError, match="key is a list"):
        graft.attention(q, k.tolist(), v)
