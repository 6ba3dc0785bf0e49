"""Tells the autograd graph of a faulty batch from later ones, by the numbers that its thread gave the nodes."""

import sys
from collections.abc import Iterable
from typing import Any

import torch


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def next_node_number() -> int:
    """Autograd's own thread counts by itself, so in backward no node is known to be later."""
    if in_backward():
        return sys.maxsize
    return int(vars(torch.autograd)["_get_sequence_nr"]())


def has_node_before(number: int, roots: Iterable[Any]) -> bool:
    """`roots` are tensors or gradient edges. A leaf's node has the highest number there is."""
    nodes = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if node._sequence_nr() < number:
                return True
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return False
