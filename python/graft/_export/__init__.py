"""Exports a Hugging Face causal or encoder-decoder model to ONNX, with its KV cache.

Needs torch, transformers, onnx and onnxscript.
"""

# scripts/export_model.py uses this from a checkout, so it must not need _native.
from .._pretrained import load_tokenizer
from .command import add_model_arguments, load_model, main
from .decoder import WithFlatCache, cache_names, export, flatten
from .encoder_decoder import export_with_encoder
from .onnx_file import OPSETS, write_onnx

__all__ = [
    "OPSETS",
    "WithFlatCache",
    "add_model_arguments",
    "cache_names",
    "export",
    "export_with_encoder",
    "flatten",
    "load_model",
    "load_tokenizer",
    "main",
    "write_onnx",
]
