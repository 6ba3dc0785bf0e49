"""Tidies the guards of a graph that Inductor is about to reorder."""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from safeops.faults.sites import parse
from safeops.gates.replacing import replace, wrapping
from safeops.ops.registry import site_positions


def _recording(graph: Graph) -> list[tuple[Node, Any, list[str]]]:
    nodes: list[Any] = [node for node in graph.nodes if node.op == "call_function"]
    return [
        (node, node.target, [node.args[at] for at in site_positions[node.target]])
        for node in nodes
        if site_positions.get(node.target)
    ]


def _drop_needless(graph: Graph) -> None:
    """Backward gets a copy of every guard whose operand was saved, and all layers check the same positions."""
    is_backward = any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))
    seen: dict[str, Node] = {}
    for node, op, sites in _recording(graph):
        reports = any(site and (not is_backward or parse(site).own_backward) for site in sites)
        if not node.users and not reports:
            graph.erase_node(node)
        elif op.name() == "safeops::guard_index" and reports and parse(sites[0]).op != "checked_index":
            first = seen.setdefault(repr(node.args[: site_positions[op][0]]), node)
            if first is not node and all(user.op != "output" for user in node.users):
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _chain(graph: Graph) -> None:
    """The first fault wins, so the guard on the labels must not move ahead of the one on the same ids as input."""
    previous = None
    for node, op, sites in _recording(graph):
        if not any(sites):
            continue
        arguments = op._schema.arguments
        if previous is not None and arguments[-1].name == "after":
            node.args = (*node.args[: len(arguments) - 1], previous)
        if isinstance(node.meta.get("val"), Tensor):
            previous = node


@wrapping
def _tidying(original: Callable[..., None], module: GraphModule, *args: Any, **kwargs: Any) -> None:
    _drop_needless(module.graph)
    _chain(module.graph)
    original(module, *args, **kwargs)


def hook_inductor(compile_fx: ModuleType, undo: ExitStack) -> None:
    undo.callback(replace(compile_fx, "_recursive_post_grad_passes", _tidying))
