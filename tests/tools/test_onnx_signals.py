"""Fourier transforms against NumPy's, and their tables against ONNX Runtime."""

import numpy as np
import pytest
from against_runtime import check
from driver import floats, make_model, node


def as_complex(x):
    return x @ np.array([1, 1j] if x.shape[-1] == 2 else [1.0])


def as_parts(x):
    parts = [x.real, x.imag] if np.iscomplexobj(x) else [x]
    return np.stack(parts, -1).astype(np.float32)


TRANSFORMS = {
    (0, 0): np.fft.fft,
    (0, 1): np.fft.rfft,
    (1, 0): np.fft.ifft,
    (1, 1): np.fft.irfft,
}


@pytest.mark.parametrize("inverse, onesided", TRANSFORMS)
@pytest.mark.parametrize(
    "given, length",
    [(20, None), (9, 15), (700, 1200), (4200, 2 * 1031), (1031, None)],
    ids=["short", "padded", "factors", "long factor", "prime"],
)
def test_transform(graft, given, length, inverse, onesided):
    x = floats(2, given, 3, 1 if onesided and not inverse else 2) / given**0.5
    x = x.astype(np.float32)
    names = "x,length,axis" if length else "x,,axis"
    op = node("DFT", names, inverse=inverse, onesided=onesided)
    weights = {"length": np.int64(length or 0), "axis": np.int64(-3)}
    want = as_parts(TRANSFORMS[inverse, onesided](as_complex(x), length, 1))
    shapes = {"x": ["batch", "n", "rest", x.shape[-1]]}
    check(graft, op, {"x": x}, weights, shapes, expected=[want])


def test_long_transform_needs_no_square_matrix(graft):
    inputs = {"x": floats(1, 100_003, 1)}
    model = make_model([node("DFT", "x")], inputs, shapes={"x": [1, "n", 1]})
    assert graft.peak_megabytes(*graft.run_arguments(graft.save(model), inputs)) < 200
    want = as_parts(np.fft.fft(as_complex(inputs["x"])))
    np.testing.assert_allclose(graft.outputs()["y"], want, atol=1e-5 * want.std())


@pytest.mark.parametrize("length", [20, 600, 1042])
def test_negative_real_bins_have_the_phase_pi(graft, length):
    """An export of atan2 tells pi from -pi by `imaginary > 0`."""
    inputs = {"x": floats(16, length, 1)}
    model = make_model([node("DFT", "x", onesided=1)], inputs)
    real, imaginary = graft.run(graft.save(model), inputs)["y"][:, [0, -1]].T
    np.testing.assert_array_equal(imaginary > 0, real < 0)
    assert abs(imaginary).max() < 1e-15


@pytest.mark.parametrize(
    "names, parts, size",
    [
        ("x,hop,window,size", (1,), 20),
        ("x,hop,window", (), 1024),
        ("x,hop,,size", (2,), 16),
    ],
)
def test_short_time_transform(graft, names, parts, size):
    x, window = floats(2, 1100, *parts) / 32, floats(size)
    signal = as_complex(x) if parts else x.astype(np.float64)
    frames = np.lib.stride_tricks.sliding_window_view(signal, size, 1)[:, ::7]
    want = np.fft.fft(frames * (window if "window" in names else 1))
    onesided = parts != (2,)
    check(
        graft,
        node("STFT", names, onesided=onesided),
        {"x": x},
        {"hop": np.int64(7), "window": window, "size": np.int64(size)},
        {"x": ["batch", "n", *parts]},
        expected=[as_parts(want[..., : size // 2 + 1] if onesided else want)],
    )


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("op", ["BlackmanWindow", "HammingWindow", "HannWindow"])
def test_window(graft, op, periodic):
    check(graft, node(op, "size", periodic=periodic), {}, {"size": np.int32(25)})


@pytest.mark.parametrize("bands, length", [(80, 400), (8, 15)])
def test_mel_weights(graft, bands, length):
    sizes = {"bands": np.int64(bands), "length": np.int64(length)}
    inputs = {"rate": np.array(16000), "low": np.float32(20), "high": np.float32(7600)}
    inputs = {name: np.asarray(x) for name, x in inputs.items()}
    check(graft, node("MelWeightMatrix", "bands,length,rate,low,high"), inputs, sizes)
