"""Models in ONNX's text form, checked against ONNX Runtime."""

import numpy as np
import onnx.parser
import onnxruntime


def parse(graph, opset=21):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]>\nmodel {graph}'
    )


def check(graft, graph, *cases, sites=None, opset=21):
    """Runs the file and its saved graph. Returns the text of that."""
    model = parse(graph, opset)
    path = graft.save(model)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    peer = onnxruntime.InferenceSession(model.SerializeToString(), options)
    report = graft.json("opt", path, "--target", "cpu", "--arm", "fused", "-o", "m.gir")
    if sites is not None:
        assert [site["fused"] for site in report["sites"]] == [True] * sites
    for number, case in enumerate(cases):
        inputs = {name: np.asarray(value) for name, value in case.items()}
        outputs = graft.run("m.gir" if number % 2 else path, inputs)
        for output, want in zip(
            model.graph.output, peer.run(None, inputs), strict=True
        ):
            got = outputs[output.name]
            assert (got.dtype, got.shape) == (want.dtype, want.shape), output.name
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)
    return (graft.folder / "m.gir").read_text(encoding="utf-8")


def refusal(graft, graph, inputs):
    path = graft.save(parse(graph))
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    message = graft.error(*graft.run_arguments(path, arrays))
    assert not (graft.folder / "out").exists()
    return message
