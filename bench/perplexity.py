"""The perplexity of a float checkpoint on the CPU, as it is and with each `--weights`.

The text is cut into windows, and each token is predicted from those before it in its
window. The default text is the language reference that comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import graft
import numpy as np
import transformers

FORMATS = ["int8", "fp8", "int4:32", "int4:64", "int4"]


def perplexity(model: graft.Model, windows: Any) -> float:
    count, length = windows.shape
    decoder = graft.Decoder(model, capacity=length, batch=count, device="cpu")
    losses = []
    for known, following in zip(windows.T[:-1], windows.T[1:], strict=True):
        decoder.feed(*known[:, None].tolist())
        logits = np.asarray(decoder.logits(), np.float64)
        logits -= logits.max(1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(1)) - logits[range(count), following])
    return float(np.exp(np.mean(losses)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("others", nargs="*", help="quantised files of the same model")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--formats", nargs="*", default=FORMATS)
    options = parser.parse_args()
    reference = "\n".join(dict.fromkeys(topics.values()))
    text = options.text.read_text(encoding="utf-8") if options.text else reference
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.checkpoint)
    tokens = tokenizer(text, verbose=False).input_ids
    if len(tokens) < options.windows * options.length:
        raise SystemExit(f"the text has only {len(tokens)} tokens")
    starts = np.linspace(0, len(tokens) - options.length, options.windows, dtype=int)
    windows = np.array([tokens[start : start + options.length] for start in starts])
    runs = [(options.checkpoint, format) for format in (None, *options.formats)]
    for source, format in runs + [(other, None) for other in options.others]:
        model = graft.Model(source, quantise=format)
        print(f"{perplexity(model, windows):8.3f}  {format or source}", flush=True)


if __name__ == "__main__":
    main()
