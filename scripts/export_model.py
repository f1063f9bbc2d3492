#!/usr/bin/env python3
"""Exports a Hugging Face causal language model to ONNX, with its KV cache.

Needs torch, transformers, onnx and onnxscript. The exporter is part of the Python
package; this runs the checkout's, for which nothing has to be built or installed.
"""

import sys
import types
from pathlib import Path

# The package without its __init__.py, which would load the compiled module.
package = types.ModuleType("graft")
package.__path__ = [str(Path(__file__).resolve().parents[1] / "python" / "graft")]
sys.modules.setdefault("graft", package)

from graft._export import *  # noqa: E402, F403
from graft._export import main  # noqa: E402

if __name__ == "__main__":
    sys.exit(main())
