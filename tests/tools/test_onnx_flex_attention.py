"""FlexAttention with graphs that read tensors from around them."""

import numpy as np
import onnx
import pytest
from driver import TOLERANCES, floats

MODEL = """<ir_version: 10, opset_import: ["": 23, "ai.onnx.preview": 1]>
main (T[b,4,n,32] q, T[b,2,n,32] k, T[b,2,n,32] v, int64[n] document, float[4,1,1] gain)
    => (y) {
  y = ai.onnx.preview.FlexAttention<score_mod = g (s) => (t) {
    last = Constant<value_ints=[1]>()
    hidden = Constant<value_float=-inf>()
    column = Unsqueeze(document, last)
    same = Equal(column, document)
    gained = Mul(s, gain)
    t = Where(same, gained, hidden)
  }>(q, k, v)
}"""


@pytest.mark.parametrize("arm", ["fused", "decomposed"])
@pytest.mark.parametrize("name, dtype", [("float", "float32"), ("float16", "float16")])
def test_a_mask_of_documents_and_a_gain_fuse(graft, name, dtype, arm):
    path = graft.save(onnx.parser.parse_model(MODEL.replace("T[", f"{name}[")))
    q, k, v = np.split(floats(2, 8, 37, 32, dtype=dtype), [4, 6], axis=1)
    document, gain = np.arange(37) // 9, floats(4, 1, 1)
    inputs = {"q": q, "k": k, "v": v, "document": document, "gain": gain}
    got = graft.run(path, inputs, "--arm", arm)["y"]

    k, v = (np.repeat(x, 2, axis=1).astype(np.float64) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) / np.sqrt(32) * gain
    weights = np.exp(scores) * (document[:, None] == document)
    want = weights @ v / weights.sum(-1, keepdims=True)
    np.testing.assert_allclose(got, want, TOLERANCES[dtype], TOLERANCES[dtype])
    (site,) = graft.json("explain", path, "--target", "cuda:sm_90")["sites"]
    assert site["fused"] and site["description"].startswith(f"f{dtype[-2:]}, heads 4/2")
