"""Attention whose spelling the importer must leave recognisable."""

import pytest
from driver import assert_matches_reference, floats, make_model, node


@pytest.mark.parametrize("axis, fused", [(1, 1), (0, 0)])
def test_exponential_of_log_softmax(graft, axis, fused):
    inputs = {"q": floats(3, 4), "kt": floats(4, 3), "v": floats(3, 2)}
    nodes = [
        node("MatMul", "q,kt", "s"),
        node("LogSoftmax", "s", "log", axis=axis),
        node("Exp", "log", "p"),
        node("MatMul", "p,v"),
    ]
    model = make_model(nodes, inputs)
    arguments = graft.run_arguments(graft.save(model), inputs)
    assert graft.json(*arguments, "--arm", "fused")["fused_sites"] == fused
    assert_matches_reference(graft.outputs(), model, inputs)
