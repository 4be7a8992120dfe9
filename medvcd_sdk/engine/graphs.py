"""Traces a step as one graph, and cuts that graph where it repeats.

Compiling thirty layers takes ten times as long as compiling the three pieces that differ: the start
with the first layer, any later layer, and the head.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]
FreeDims = Mapping[int, str]
"""The dimensions of a tensor that may have any size. Those of one name have the same."""


def end_piece(*_: object) -> None:
    """While tracing, allow a cut here."""
    if mode := get_proxy_mode():
        next(iter(reversed(mode.tracer.graph.nodes))).meta["ends_piece"] = True


def trace(
    function: Function, tensors: Sequence[Tensor], free: Sequence[FreeDims]
) -> fx.GraphModule:
    """The tensors traced hold no data, so a step that reads a value on the host fails here."""
    mode = FakeTensorMode(shape_env=ShapeEnv(duck_shape=False), allow_non_fake_inputs=True)
    sizes = {n: t.shape[d] for t, dims in zip(tensors, free, strict=True) for d, n in dims.items()}
    symbols: dict[str, Any] = {
        name: mode.from_tensor(torch.empty(size), static_shapes=False).shape[0]
        for name, size in sizes.items()
    }

    def stand_in(tensor: Tensor, dims: FreeDims) -> Tensor:
        like: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
        if not dims:
            return torch.empty_strided(tensor.shape, tensor.stride(), **like)
        shape = [symbols[dims[d]] if d in dims else size for d, size in enumerate(tensor.shape)]
        return torch.empty(shape, **like)

    with mode:
        fakes = list(map(stand_in, tensors, free))
        graph = make_fx(lambda *given: list(function(given)), tracing_mode="symbolic")(*fakes)
    if fixed := [name for name, size in symbols.items() if size.node.expr.is_number]:
        raise ValueError(f"The step holds only for the present {fixed[0]}.")
    return graph


@dataclass(frozen=True)
class Piece:
    graph: fx.GraphModule
    reads: list[int]
    """Indices into the step's tensors: its arguments, then each piece's results in turn."""
    examples: list[Tensor]
    """Stand-ins for what it reads."""


def _is_tensor(node: fx.Node) -> bool:
    return node.op != "get_attr" and isinstance(node.meta.get("val"), Tensor | list | tuple)


def cut(whole: fx.GraphModule) -> tuple[list[Piece], list[int]]:
    """The pieces, and the indices of the step's results."""
    nodes = list(whole.graph.nodes)
    arguments = [node for node in nodes if node.op == "placeholder"]
    groups: list[list[fx.Node]] = [[]]
    for node in nodes[len(arguments) : -1]:
        schema = getattr(node.target, "_schema", None)
        if schema and schema.name.endswith("_") and schema.is_mutable:
            # Else a cache that is written in one piece would be copied to the next.
            node.replace_all_uses_with(node.all_input_nodes[0])
        if _is_tensor(node) or (schema and schema.is_mutable):
            groups[-1].append(node)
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
    results = [node for node in group if not node.users.keys() <= set(group)]
    graph.output([graph.call_method("contiguous", (copies[node],)) for node in results])
    reads.reverse()
    examples = [node.meta["val"] for node in reads]
    for place, node in enumerate(reads):
        if node.op != "placeholder":
            examples[place] = examples[place].new_empty(examples[place].shape)
    piece = Piece(fx.GraphModule(whole, graph), [index[node] for node in reads], examples)
    index.update({node: len(index) + place for place, node in enumerate(results)})
    return piece
