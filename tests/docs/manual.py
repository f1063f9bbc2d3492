"""The code blocks of the README and the manual."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def blocks(*languages):
    """As parameters of a test."""
    return [
        pytest.param(text, id=f"{page.stem}-{i}")
        for page in PAGES
        for i, (language, text) in enumerate(BLOCK.findall(page.read_text("utf-8")))
        if language in languages
    ]
