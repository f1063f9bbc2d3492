"""A PyTorch module and example inputs, as a graph of the IR."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch._guards import detect_fake_mode
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_flatten, tree_flatten_with_path, tree_unflatten

from .. import _native
from .._builder import Builder
from .._errors import Error, reason
from .graph import Interpreter, example_of, settings_restored
from .sizes import Sizes
from .tracer import Tracer, tensors_in

# For an input's name, the names of its axes that may have any size.
Axes: TypeAlias = Mapping[str, Mapping[int, str]]


def named_leaves(tree: Any) -> Iterator[tuple[str, Any]]:
    """Each under the keys that lead to it, joined by dots."""
    for path, leaf in tree_flatten_with_path(tree)[0]:
        yield ".".join(str(key).strip("[.']") for key in path), leaf


def by_name(module: torch.nn.Module, inputs: Any) -> inspect.BoundArguments:
    signature = inspect.signature(module.forward)
    try:
        if isinstance(inputs, Mapping):
            return signature.bind(**inputs)
        return signature.bind(
            *(inputs if isinstance(inputs, tuple | list) else [inputs])
        )
    except TypeError as error:
        raise Error(f"the inputs do not fit {type(module).__name__}: {error}") from None


def named_inputs(module: torch.nn.Module, inputs: Any) -> dict[str, Any]:
    """The leaves, in the order of the call. Keywords keep their own names."""
    bound = by_name(module, inputs)
    positional = [
        (name, x)
        for name, x in bound.arguments.items()
        if name not in bound.kwargs
        and bound.signature.parameters[name].kind != inspect.Parameter.VAR_KEYWORD
    ]
    return dict(named_leaves(dict(positional) | bound.kwargs))


def export(module: torch.nn.Module, inputs: Any, axes: Axes) -> ExportedProgram:
    bound = by_name(module, inputs)
    leaves = named_inputs(module, inputs)
    tensors = {name: x for name, x in leaves.items() if isinstance(x, torch.Tensor)}
    for name, named in axes.items():
        if name not in tensors:
            raise Error(f"there is no input {name!r}; there are {', '.join(tensors)}")
        for axis in named:
            if not 0 <= axis < tensors[name].dim() or tensors[name].shape[axis] < 2:
                raise Error(
                    f"the example of {name!r} needs an axis {axis} of 2 or more"
                )
    # PyTorch takes one tensor that is given twice for one input.
    flat, structure = tree_flatten((bound.args, bound.kwargs))
    flat = [x.detach() if isinstance(x, torch.Tensor) else x for x in flat]
    dynamic = torch.export.ShapesCollection()
    for name, x in zip(leaves, flat, strict=True):
        if name in axes:
            dynamic[x] = dict.fromkeys(axes[name], Dim.DYNAMIC)
    args, kwargs = tree_unflatten(flat, structure)
    try:
        with torch.no_grad():
            return torch.export.export(
                module,
                args,
                kwargs,
                dynamic_shapes=dynamic if axes else None,
                strict=False,
            )
    except Exception as error:  # It raises all kinds, and the module's own.
        raise Error(f"torch.export failed: {reason(error)}", "unsupported") from error


def check_guards(shape_env: Any, sizes: Sizes) -> None:
    """The graph holds only what the code did at the example's sizes."""
    for guard in [*shape_env.guards, *shape_env.deferred_runtime_asserts.get(None, ())]:
        condition = shape_env.replace(guard.expr)
        # Without axioms, only the ranges count, which the model has.
        if shape_env._maybe_evaluate_static(condition, axioms=()) is None:
            names = {s: sympy.Symbol(sizes.name(s)) for s in condition.free_symbols}
            raise Error(
                f"the module's code depends on whether {condition.xreplace(names)}; "
                "leave that size out of `axes`",
                "unsupported",
            )


def add_outputs(
    tracer: Tracer, program: ExportedProgram, results: Sequence[Any]
) -> None:
    specs = program.graph_signature.output_specs
    given = [
        x
        for x, s in zip(results, specs, strict=True)
        if s.kind == OutputKind.USER_OUTPUT
    ]
    tree = tree_unflatten(list(range(len(given))), program.call_spec.out_spec)
    for name, i in named_leaves(tree):
        if isinstance(given[i], torch.Tensor):
            name = f"output.{name}".rstrip(".") if not name[:1].isalpha() else name
            tracer.builder.output(name, tracer.memory.read(given[i]))


def tracer_for(inputs: Mapping[str, Any], axes: Axes, shape_env: Any) -> Tracer:
    """`inputs` has the fake ones."""
    symbols = {
        inputs[name].shape[axis].node.expr: symbol
        for name, named in axes.items()
        for axis, symbol in named.items()
    }
    sizes = Sizes(shape_env, symbols)
    # PyTorch traces as if no size were 1, and takes its graphs to hold for that too.
    ranges = {
        name: (1 if low == 2 else low, high)
        for name, (low, high) in sizes.ranges().items()
        if name in symbols.values()
    }
    return Tracer(sizes, Builder(ranges))


def graph_of(module: torch.nn.Module, inputs: Any, axes: Axes) -> _native.Model:
    """Weights on the meta device become inputs, under their names in the module."""
    program = export(module, inputs, axes)
    nodes = list(program.graph.nodes)
    specs = dict(zip(nodes, program.graph_signature.input_specs, strict=False))
    users = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
    names = dict(zip(users, named_inputs(module, inputs), strict=True))
    own = {node: spec.target for node, spec in specs.items() if node not in names}
    weights = program.state_dict | program.constants
    fake_mode = detect_fake_mode(tensors_in(list(map(example_of, nodes))))
    fakes = {name: example_of(node) for node, name in names.items()}
    tracer = tracer_for(fakes, axes, fake_mode.shape_env)
    interpreter = Interpreter(program.graph_module, tracer, fake_mode)
    with settings_restored(), torch.no_grad():
        for node in nodes:
            if node not in specs:
                interpreter.run(node)
            elif node in own and not weights[own[node]].is_meta:
                interpreter.add_constant(node, own[node], weights[own[node]])
            else:
                interpreter.add_input(node, own.get(node) or names[node])
    results = interpreter.results
    if changed := [own[x] for x in own if tracer.memory.storage(results[x]).writes]:
        raise Error(f"the module changes its own {', '.join(changed)}", "unsupported")
    check_guards(fake_mode.shape_env, tracer.sizes)
    add_outputs(tracer, program, results[nodes[-1]])
    return tracer.builder.handle.model()


def translate(module: torch.nn.Module, inputs: Any, axes: Axes) -> _native.Model:
    # PyTorch's other kernels branch on the lengths, to pad them.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return graph_of(module, inputs, axes)
