"""Sessions on PyTorch's own tensors, and models from memory."""

import gc

import graft
import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

torch = pytest.importorskip("torch")

LAYER = """
<ir_version: 10, opset_import: ["": 21]>
layer (int64[b, n] ids, float[b, n, 16] x) => (float[b, n, 16] y, float[b, n, 16] q)
{
  rows = Gather(table, ids)
  sum = Add(rows, x)
  q = MatMul(sum, w)
  turned = Transpose <perm = [0, 2, 1]> (x)
  scores = MatMul(q, turned)
  p = Softmax(scores)
  mixed = MatMul(p, x)
  y = MatMul(mixed, w)
}"""
SHAPES = {"table": (20, 16), "w": (16, 16)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layer_bytes():
    """Its weights are in a file that does not exist."""
    model = onnx.parser.parse_model(LAYER)
    for name, shape in SHAPES.items():
        weight = numpy_helper.from_array(np.zeros(shape, np.float32), name)
        onnx.external_data_helper.set_external_data(weight, "weights.bin")
        weight.ClearField("raw_data")
        model.graph.initializer.append(weight)
    return model.SerializeToString()


class Layer:
    def __init__(self, device, **options):
        self.device = device
        weights = {
            name: torch.randn(to, device=device) / 4 for name, to in SHAPES.items()
        }
        self.table, self.w = (x.double() for x in weights.values())
        model = graft.Model("layer.onnx", data=layer_bytes(), weights=weights)
        self.session = graft.Session(model, device=device, arm="fused", **options)
        # The session alone must keep the weights.
        del model, weights
        gc.collect()
        self.litter = [torch.full(to, 9.0, device=device) for to in SHAPES.values()]

    def inputs(self, batch, tokens):
        return {
            "ids": torch.randint(20, (batch, tokens), device=self.device),
            "x": torch.randn(tokens, batch, 19, device=self.device).transpose(0, 1)[
                ..., 1:17
            ],
        }

    def check(self, inputs, y):
        x = inputs["x"].double()
        q = (self.table[torch.as_tensor(inputs["ids"]).long()] + x) @ self.w
        want = torch.softmax(q @ x.mT, -1) @ x @ self.w
        assert y.device == x.device
        torch.testing.assert_close(y.double(), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bounds", [None, {"b": (1, 4), "n": (1, 64)}])
def test_views_of_any_size(device, bounds):
    layer = Layer(device, bounds=bounds, no_copies=True)
    for batch, tokens in [(2, 9), (2, 9), (2, 9), (1, 33), (2, 9)]:
        inputs = layer.inputs(batch, tokens)
        layer.check(inputs, layer.session.run(inputs)["y"])


def test_inputs_from_elsewhere_are_converted(device):
    layer = Layer(device)
    x, ids = (layer.inputs(2, 5)[name] for name in ("x", "ids"))
    for given in (ids.int().T.contiguous().T, ids.cpu(), ids.tolist()):
        inputs = {"x": x, "ids": given}
        outputs = layer.session.run(inputs, "y")
        assert list(outputs) == ["y"]
        layer.check(inputs, outputs["y"])
    with pytest.raises(graft.Error, match='no output "z"'):
        layer.session.run(inputs, "z")


def test_bad_index_is_raised_at_once_or_by_wait(device):
    layer = Layer(device)
    inputs = layer.inputs(1, 4)
    inputs["ids"][0, 2] = 20
    with pytest.raises(graft.Error, match="index 20"):
        layer.session.run(inputs)
    layer.session.run(inputs, asynchronous=True)
    with pytest.raises(graft.Error, match="index 20"):
        layer.session.wait()


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("bounds", [None, {"b": (1, 4), "n": (1, 64)}])
def test_streams_and_captures(device, bounds):
    layer = Layer(device, bounds=bounds)
    captures = []
    for tokens in (9, 30):
        inputs = layer.inputs(2, tokens)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**7)
            inputs["x"].mul_(2)
            layer.check(inputs, layer.session.run(inputs, asynchronous=True)["y"])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captures.append((graph, inputs, layer.session.run(inputs)["y"]))
    for graph, inputs, y in captures * 2:
        other = layer.inputs(3, 17)
        layer.check(other, layer.session.run(other)["y"])
        inputs["x"].normal_()
        graph.replay()
        layer.check(inputs, y)
    layer.session.wait()


def test_weights_are_not_copied(device):
    weights = {name: torch.ones(to, device=device) for name, to in SHAPES.items()}
    model = graft.Model("layer.onnx", data=layer_bytes(), weights=weights)
    session = graft.Session(model, device=device, arm="decomposed")
    ids = torch.zeros(2, 9, dtype=torch.int64, device=device)
    inputs = {"ids": ids, "x": torch.zeros(2, 9, 16, device=device)}
    assert session.run(inputs)["q"].unique().tolist() == [16]
    weights["table"] *= 2
    assert session.run(inputs)["q"].unique().tolist() == [32]


def test_model_with_weights_on_a_device_is_saved_whole(device, tmp_path):
    weights = {name: torch.randn(to, device=device) for name, to in SHAPES.items()}
    graft.Model("layer.onnx", data=layer_bytes(), weights=weights).save(
        tmp_path / "m.gir"
    )
    inputs = {"ids": [[3]], "x": np.zeros((1, 1, 16), np.float32)}
    q = graft.Session(tmp_path / "m.gir", device="cpu").run(inputs)["q"]
    want = weights["table"][3].cpu() @ weights["w"].cpu()
    np.testing.assert_allclose(q[0, 0], want, atol=1e-5)


def test_whole_file_from_memory(tiny_llama):
    model = graft.Model("any.onnx", data=tiny_llama.read_bytes())
    assert graft.generate(model, [5, 17, 42], max_new=4) == [77, 16, 61, 29]


@pytest.mark.parametrize(
    "shapes, message",
    [
        ({"w": (16, 16)}, "cannot read weights.bin; give those tensors as weights"),
        (
            SHAPES | {"w": (16, 8)},
            r'"w" is f32\[16,8\], but the model.s is f32\[16,16\]',
        ),
        (SHAPES | {"v": (1,)}, 'no initializer "v"'),
    ],
)
def test_wrong_weights_are_named(shapes, message):
    weights = {name: np.zeros(to, np.float32) for name, to in shapes.items()}
    with pytest.raises(graft.Error, match=message):
        graft.Model("layer.onnx", data=layer_bytes(), weights=weights)
