"""Traces a step as one graph, and cuts that graph where it repeats.

Compiling thirty layers takes ten times as long as compiling the three pieces that differ: the
start, any layer, and the head.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]
FreeDims = Mapping[int, tuple[str, int]]
"""The dimensions of a tensor that may vary: each is a named size, plus a constant."""


def end_piece(*_: object) -> None:
    """While tracing, allow a cut here."""
    if mode := get_proxy_mode():
        next(iter(reversed(mode.tracer.graph.nodes))).meta["ends_piece"] = True


@contextmanager
def in_first_piece() -> Iterator[None]:
    """While tracing, move work that all layers share out of the one that happens to do it."""
    mode = get_proxy_mode()
    start = len(mode.tracer.graph.nodes) if mode else 0
    yield
    for node in list(mode.tracer.graph.nodes)[start:] if mode else ():
        node.meta["shared"] = True


def trace(
    function: Function, tensors: Sequence[Tensor], free: Sequence[FreeDims]
) -> fx.GraphModule:
    """The tensors traced hold no data, so a step that reads a value on the host fails here."""
    from torch._subclasses import FakeTensorMode

    mode = FakeTensorMode(shape_env=ShapeEnv(duck_shape=False), allow_non_fake_inputs=True)
    sizes = {
        name: tensor.shape[dim] - more
        for tensor, dims in zip(tensors, free, strict=True)
        for dim, (name, more) in dims.items()
    }
    symbols: dict[str, Any] = {
        name: mode.from_tensor(torch.empty(size), static_shapes=False).shape[0]
        for name, size in sizes.items()
    }

    def stand_in(tensor: Tensor, dims: FreeDims) -> Tensor:
        like: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
        if not dims:
            return torch.empty_strided(tensor.shape, tensor.stride(), **like)
        shape = [
            symbols[dims[d][0]] + dims[d][1] if d in dims else size
            for d, size in enumerate(tensor.shape)
        ]
        return torch.empty(shape, **like)

    with mode:
        fakes = list(map(stand_in, tensors, free))
        graph = make_fx(lambda *given: list(function(given)), tracing_mode="symbolic")(*fakes)
    if fixed := [name for name, size in symbols.items() if size.node.expr.is_number]:
        raise ValueError(f"The step holds only for the present {fixed[0]}.")
    return graph


@dataclass(frozen=True)
class Piece:
    """A part of a step that is compiled on its own."""

    graph: fx.GraphModule
    reads: list[int]
    """Indices into the step's tensors: its arguments, then each piece's results in turn."""
    examples: list[Tensor]
    """Stand-ins for what it reads."""


def _is_tensor(node: fx.Node) -> bool:
    return node.op != "get_attr" and isinstance(node.meta.get("val"), Tensor | list | tuple)


def _read_sizes_from_arguments(nodes: list[fx.Node], arguments: list[fx.Node]) -> None:
    """Tracing takes a size from any tensor that has it, which would tie one piece to another."""
    sources = {
        str(size): (argument, dim)
        for argument in arguments
        for dim, size in enumerate(argument.meta["val"].shape)
    }
    for node in nodes:
        if node.target is torch.ops.aten.sym_size.int:
            more, symbol = node.meta["val"].node.expr.as_coeff_Add()
            if source := sources.get(str(symbol)):
                with node.graph.inserting_before(node):
                    size = node.graph.call_function(node.target, source)
                node.target, node.args = operator.add, (size, int(more))
                size.meta["val"] = source[0].meta["val"].shape[source[1]]


def _used_outside(node: fx.Node, group: set[fx.Node]) -> bool:
    return any(
        _used_outside(user, group)
        if isinstance(user.meta.get("val"), torch.SymInt)
        else user not in group
        for user in node.users
    )


def cut(whole: fx.GraphModule) -> tuple[list[Piece], list[int]]:
    """The pieces, and the indices of the step's results."""
    nodes = list(whole.graph.nodes)
    arguments = [node for node in nodes if node.op == "placeholder"]
    _read_sizes_from_arguments(nodes, arguments)
    groups: list[list[fx.Node]] = [[]]
    for node in nodes[len(arguments) : -1]:
        schema = getattr(node.target, "_schema", None)
        if schema and schema.name.endswith("_") and schema.is_mutable:
            # Else a cache that is written in one piece would be copied to the next.
            node.replace_all_uses_with(node.all_input_nodes[0])
        if _is_tensor(node) or (schema and schema.is_mutable):
            groups[0 if node.meta.get("shared") else -1].append(node)
        if node.meta.get("ends_piece"):
            groups.append([])
    index = {node: place for place, node in enumerate(arguments)}
    pieces = [_piece(whole, group, index) for group in groups if group]
    return pieces, [index[node] for node in nodes[-1].args[0]]


def _piece(whole: fx.GraphModule, group: list[fx.Node], index: dict[fx.Node, int]) -> Piece:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    reads: list[fx.Node] = []

    def local(node: fx.Node) -> fx.Node:
        if node in copies:
            return copies[node]
        if node in index:
            reads.append(node)
            with graph.inserting_before():
                copies[node] = graph.placeholder(f"tensor{len(reads)}")
        else:
            # Sizes and constants are worked out again in each piece that needs them.
            args, kwargs = fx.map_arg((node.args, node.kwargs), local)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
        return copies[node]

    for node in group:
        local(node)
    members = set(group)
    results = [node for node in group if _used_outside(node, members)]
    graph.output([graph.call_method("contiguous", (copies[node],)) for node in results])
    reads.reverse()
    examples = [node.meta["val"] for node in reads]
    for place, node in enumerate(reads):
        if node.op != "placeholder":
            examples[place] = examples[place].new_empty(examples[place].shape)
    piece = Piece(fx.GraphModule(whole, graph), [index[node] for node in reads], examples)
    index.update({node: len(index) + place for place, node in enumerate(results)})
    return piece
