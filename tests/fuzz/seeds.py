"""Writes the fuzzers' first inputs into a folder of FOLDER for each target.

They come from the onnx package's node tests, and the graphs in Graft's own tests.
"""

import re
import shutil
import sys
from pathlib import Path

from safetensors.numpy import save

TESTS = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(TESTS / "tools"))

from driver import DTYPES, Graft, floats  # noqa: E402
from test_onnx_node_tests import CASES, with_constant_settings  # noqa: E402

MOST_BYTES = 16 << 10


def main():
    root = Path(sys.argv[1]).resolve()
    gir, onnx, tensors = (root / name for name in ("gir", "onnx", "safetensors"))
    for folder in (gir, onnx, tensors):
        folder.mkdir(parents=True, exist_ok=True)
    shutil.copytree(TESTS / "python/gguf_samples", root / "gguf", dirs_exist_ok=True)
    kinds = set()
    for case in CASES:
        model, _ = with_constant_settings(case)
        if model.ByteSize() > MOST_BYTES:
            continue
        path = Graft(onnx).save(model, f"{case.name}.onnx")
        kind = frozenset(node.op_type for node in model.graph.node)
        if kind not in kinds:
            kinds.add(kind)
            Graft(gir)("opt", path, "--target", "cuda:sm_90", "-o", f"{case.name}.gir")
    for source in [*TESTS.rglob("*.cc"), *TESTS.rglob("*.h")]:
        texts = re.findall(r'R"\((.*?)\)"', source.read_text(encoding="utf-8"), re.S)
        for i, text in enumerate(text for text in texts if "graph(" in text):
            (gir / f"{source.stem}_{i}.gir").write_text(text, encoding="utf-8")
    for name, dtype in DTYPES.items():
        if name != "F8_E4M3":
            pair = {"a": floats(2, 3, dtype=dtype), "b": floats(0, 1)}
            (tensors / name).write_bytes(save(pair, {"format": "np"}))


if __name__ == "__main__":
    main()
