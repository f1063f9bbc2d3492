"""Random chains of ops over symbolic sizes: refused, or right at every size."""

import random

import numpy as np
from driver import assert_matches_reference, ints, make_model, node
from safetensors.numpy import load_file


class Chain:
    """Keeps its value a matrix, so that any op may follow any other."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.nodes = []
        self.constants = {}

    def add(self, op, *inputs, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(node(op, ",".join(inputs), name, **attributes))
        return name

    def vector(self, *values):
        name = " ".join(map(str, values))
        self.constants[name] = ints(*values)
        return name

    def size(self, x):
        pick = self.random.choice
        if pick([True, False]):
            return self.vector(pick([-2, -1, 0, 1, 2, 3, 2**62]))
        size = self.add(
            "Gather", self.add("Shape", pick([x, "x"])), self.vector(pick([0, 1]))
        )
        op = pick(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"])
        return self.add(op, size, self.vector(pick([-1, 1, 2])))

    def sliced(self, x, axis):
        step = self.vector(self.random.choice([1, 1, 2]))
        return self.add("Slice", x, self.size(x), self.size(x), self.vector(axis), step)

    def step(self, x):
        add, vector = self.add, self.vector
        axis = self.random.choice([0, 1])
        last = [vector(-1), vector(2**62), vector(axis)]
        steps = [
            lambda: self.sliced(x, axis),
            lambda: add(
                "Slice", x, vector(-1), vector(-(2**62)), vector(axis), vector(-1)
            ),
            lambda: add("Concat", x, self.sliced(x, axis), axis=axis),
            lambda: add("Sub", x, add("Slice", x, *last)),
            lambda: add("Add", x, add("ReduceSum", x, vector(axis))),
            lambda: add("Add", x, add("Cast", self.size(x), to=7)),
            lambda: add("Transpose", x),
            lambda: add("Reshape", x, add("Shape", add("Transpose", x)), allowzero=1),
            lambda: add("Tile", x, vector(1 + axis, 2 - axis)),
            lambda: add("Trilu", x, upper=axis),
            lambda: add("MatMul", x, add("Transpose", x)),
        ]
        return self.random.choice(steps)()


def test_random_chains(graft):
    compared = 0
    for seed in range(80):
        chain = Chain(seed)
        chain.step(chain.step(chain.step("x")))
        model = make_model(
            chain.nodes, {"x": ints([0])}, chain.constants, {"x": ["n", "m"]}
        )
        path = graft.save(model)
        for shape in ((1, 1), (2, 5), (4, 3)):
            inputs = {"x": np.arange(1, np.prod(shape) + 1).reshape(shape)}
            result = graft(*graft.run_arguments(path, inputs), code=None)
            assert result.returncode in (0, 2), seed
            if result.returncode == 0:
                assert_matches_reference(load_file(graft.folder / "out"), model, inputs)
                compared += 1
    assert compared > 200
