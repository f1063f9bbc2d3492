from collections import Counter

import pytest
from driver import Graft


@pytest.fixture
def graft(tmp_path):
    folder = tmp_path / "a folder, é"
    folder.mkdir()
    return Graft(folder)


def pytest_terminal_summary(terminalreporter):
    """With -v, the outcomes of ONNX's node tests, which the manual quotes."""
    reports = (
        terminalreporter.stats.get("passed", [])
        if terminalreporter.verbosity > 0
        else []
    )
    outcomes = Counter(entry for report in reports for entry in report.user_properties)
    for (kind, outcome), count in outcomes.most_common():
        terminalreporter.write_line(f"{count:5} {kind} {outcome}")
