#!/usr/bin/env python3
"""Compares Graft's logits with transformers' on a tiny checkpoint of each family.

The folder keeps each family's checkpoint, transformers' logits and the verdict, so a
second run only tries the families that were not right. Needs torch and transformers,
and for a few vision towers timm, torchvision, pillow and scipy.
"""

import argparse
import gc
import json
import multiprocessing
import os
import resource
import sys
import traceback
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import graft
import numpy as np
import tiny_checkpoints
import torch
import transformers
from family_hints import NEEDS_MORE
from graft import _checkpoint
from tiny_checkpoints import CLASSES, STEPS

TOLERANCE = 2e-4
PROMPT_CHUNK = 16
CAPACITY = 32
PAGE_TOKENS = 4
TOP_TOKENS = 20
CPU_SECONDS = 120
PAGE = Path(__file__).resolve().parents[1] / "docs/families.md"
HEADING = "## Results\n\n"
SECTIONS = (
    ("Wrong", "How", ["wrong"]),
    ("Right", "State", ["right"]),
    ("Do not run", "Why", ["refused", "crashed"]),
    ("Continue no text in transformers", "Why", ["unbuilt"]),
)

# The arguments that say where a model runs.
Place = dict[str, Any]


class Verdict(NamedTuple):
    kind: str
    detail: str
    error: float = 0
    why_unpacked: str = ""


def graft_logits(decoder: graft.Decoder, sequences: list[list[int]]) -> Any:
    decoder.feed(*(tokens[:-STEPS] for tokens in sequences))
    logits = [decoder.logits()]
    for step in range(-STEPS, 0):
        decoder.feed(*([tokens[step]] for tokens in sequences))
        logits.append(decoder.logits())
    return np.stack(logits, 1)


def relative_error(got: Any, wanted: Any) -> float:
    """A family may rule tokens out, with a logit that is no scale for the rest."""
    wanted = wanted[: len(got)]
    if got.shape != wanted.shape:
        return np.inf
    allowed = wanted > -1e30
    if (got[~allowed] > -1e30).any():
        return np.inf
    return float(np.abs(got - wanted)[allowed].max() / np.abs(wanted[allowed]).max())


def compared(model: graft.Model, wanted: Any, place: Place) -> tuple[float, list[str]]:
    """The worst error, alone and in a padded batch, and the kinds of its state."""
    sequences, errors = tiny_checkpoints.sequences(), []
    for batch in (sequences[:1], sequences):
        decoder = graft.Decoder(
            model,
            **place,
            capacity=CAPACITY,
            batch=len(batch),
            prompt_chunk=PROMPT_CHUNK,
        )
        errors.append(relative_error(graft_logits(decoder, batch), wanted))
    return float(np.max(errors)), sorted({tensor.kind for tensor in decoder.state})


def engine_compared(model: graft.Model, wanted: Any, place: Place) -> tuple[float, str]:
    """The worst error of an engine's log-probabilities, and its `why_unpacked`."""
    engine = graft.Engine(
        model,
        **place,
        capacity=CAPACITY,
        max_requests=len(wanted),
        step_tokens=PROMPT_CHUNK,
        page_tokens=PAGE_TOKENS,
    )
    scores = wanted - np.logaddexp.reduce(wanted, -1, keepdims=True)
    left, errors = {}, []
    for tokens, rows in zip(tiny_checkpoints.sequences(), scores, strict=True):
        request = engine.add(tokens[:-STEPS], ignore_eos=True, logprobs=TOP_TOKENS)
        left[request] = list(zip(rows, tokens[-STEPS:], strict=False))
    while left:
        for request, steps in left.items():
            engine.allow(request, [steps[0][1]])
        for event in engine.step():
            if event.error:
                raise event.error
            row, _ = left[event.request].pop(0)
            errors += [abs(score - row[token]) for token, score in event.top]
            if not left[event.request]:
                del left[event.request]
                engine.cancel(event.request)
    scale = np.abs(wanted[wanted > -1e30]).max()
    return float(np.max(errors) / scale), engine.why_unpacked


def sentence(error: Exception, folder: Path) -> str:
    (folder / "error.txt").write_text(traceback.format_exc())
    text = " ".join(str(error).replace(str(folder), folder.name).split())
    return text.removeprefix(f"{folder.name} cannot run: ")


def verdict(folder: Path, place: Place) -> Verdict:
    family, kept = folder.name, folder / "logits.npy"
    if family in NEEDS_MORE:
        return Verdict("unbuilt", NEEDS_MORE[family])
    try:
        if not kept.exists():
            tiny_checkpoints.save(family, folder)
            np.save(kept, tiny_checkpoints.answers(family, folder))
    except Exception as error:  # transformers raises all kinds.
        return Verdict("unbuilt", sentence(error, folder))
    try:
        model, wanted = graft.Model(folder), np.load(kept)
        worst, kinds = compared(model, wanted, place)
        served, why_unpacked = engine_compared(model, wanted, place)
    except graft.Error as error:
        return Verdict("refused", sentence(error, folder))
    worst = float(np.max([worst, served]))
    if worst <= TOLERANCE:
        return Verdict("right", ", ".join(kinds) or "none", worst, why_unpacked)
    return Verdict("wrong", f"Its logits are off by {worst:.0e}.", worst)


def check(folder: Path, place: Place) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    (folder / "verdict.json").write_text(json.dumps(verdict(folder, place)._asdict()))


def recorded(folder: Path) -> Verdict:
    path = folder / "verdict.json"
    if not path.exists():
        return Verdict("crashed", "Its check did not end.")
    return Verdict(**json.loads(path.read_text()))


def check_apart(folder: Path, place: Place) -> None:
    """In a fork, which has the imports of this process and cannot end it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "verdict.json").unlink(missing_ok=True)
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=check, args=(folder, place))
    child.start()
    child.join()
    found = recorded(folder)
    note = found.why_unpacked and f"; not packed: {found.why_unpacked}"
    print(
        f"{found.kind:8}{folder.name:28}{found.error:.0e}  {found.detail}{note}",
        flush=True,
    )


def warm_up(folder: Path) -> None:
    """Does the imports that transformers and PyTorch put off, once for all forks."""
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tiny_checkpoints.save("llama", folder)
    tiny_checkpoints.answers("llama", folder)
    _checkpoint.trace(folder)
    gc.freeze()


def rows(verdicts: dict[str, Verdict], *kinds: str) -> list[str]:
    """One for each detail, with the families that have it."""
    families = defaultdict(list)
    for family, found in verdicts.items():
        if found.kind in kinds:
            families[found.detail.replace("|", "\\|")].append(f"`{family}`")
    return [f"| {', '.join(names)} | {detail} |" for detail, names in families.items()]


def results(verdicts: dict[str, Verdict]) -> str:
    counts = Counter(found.kind for found in verdicts.values())
    worst = max(x.error for x in verdicts.values() if x.kind == "right")
    lines = [
        f"Of the {len(verdicts)} families in transformers {transformers.__version__}, "
        f"{counts['right']} are right ({counts['right'] / len(verdicts):.0%}), "
        f"{counts['refused'] + counts['crashed']} do not run and "
        f"{counts['wrong']} are wrong.",
        f"transformers itself continues no text with the other {counts['unbuilt']}. "
        f"The largest error of a right one is {worst:.0e}.",
    ]
    for title, column, kinds in SECTIONS:
        if found := rows(verdicts, *kinds):
            lines += [
                "",
                f"### {title}",
                "",
                f"| Model types | {column} |",
                "|---|---|",
            ]
            lines += found
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the checkpoints are kept")
    parser.add_argument("--only", nargs="+", choices=CLASSES, metavar="TYPE")
    parser.add_argument("--again", action="store_true", help="also the right ones")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", default="auto")
    where.add_argument(
        "--devices", metavar="LIST", help="split among these, as cpu,cpu"
    )
    parser.add_argument("--write", action="store_true", help="update docs/families.md")
    options = parser.parse_args()
    place = {"device": options.device, "devices": options.devices}
    os.environ["GRAFT_CACHE_DIR"] = str(options.folder / "cache")
    warm_up(options.folder / "warm-up")
    folders = {family: options.folder / family for family in CLASSES}
    for family in options.only or CLASSES:
        if options.again or options.only or recorded(folders[family]).kind != "right":
            check_apart(folders[family], place)
    verdicts = {family: recorded(folder) for family, folder in folders.items()}
    if options.write:
        start = PAGE.read_text("utf-8").partition(HEADING)[0]
        PAGE.write_text(start + HEADING + results(verdicts), "utf-8")
    counts = Counter(verdicts[family].kind for family in options.only or CLASSES)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return 1 if counts["wrong"] or counts["crashed"] else 0


if __name__ == "__main__":
    sys.exit(main())
