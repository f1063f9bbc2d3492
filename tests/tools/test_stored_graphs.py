"""Files as each format version was released. They must open for good."""

from pathlib import Path

import numpy as np
import pytest
from driver import floats

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize(("arm", "fused"), [("auto", 1), ("decomposed", 0)])
def test_version_1_keeps_its_weights_arms_and_choice(graft, arm, fused):
    x = floats(5, 12)
    arguments = graft.run_arguments(STORED / "version-1.gir", {"x": x})
    assert graft.json(*arguments, "--arm", arm)["fused_sites"] == fused
    h = x @ ((np.arange(96) % 7 - 3) / 8).reshape(12, 8)
    weights = np.exp(h @ h.T)
    expected = weights @ h / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(graft.outputs()["y"], expected, atol=1e-5)
