"""How ranks come to drop or raise at the same optimizer step."""

import sys
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from safeops.faults.fault import Fault
from safeops.faults.owners import Strand
from safeops.faults.settings import settings
from safeops.faults.taints import parameters_of
from safeops.faults.verdicts import is_distributed

_model_groups: WeakKeyDictionary[Optimizer, Sequence[Any]] = WeakKeyDictionary()


def groups_for(optimizer: Optimizer, strand: Strand) -> Sequence[Any]:
    """The process groups to agree over, one after the other. With none, safeops adds no collective."""
    if not is_distributed():
        return ()
    if settings.group is not None:
        return (dist.group.WORLD if settings.group == "world" else settings.group,)
    if strand.agrees:
        return (dist.group.WORLD,)
    if settings.on_fault != "skip":
        return ()
    if optimizer not in _model_groups:
        _model_groups[optimizer] = _groups_of_model(optimizer)
    return _model_groups[optimizer]


def _groups_of_model(optimizer: Optimizer) -> Sequence[Any]:
    from safeops.faults.evidence.census import Census

    stepped = list(parameters_of(optimizer))
    ids = set(map(id, stepped))
    wrappers: list[type] = [torch.nn.parallel.DistributedDataParallel]
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        wrappers.append(fsdp.FullyShardedDataParallel)
    for wrapper in wrappers:
        for model in Census().instances(wrapper):
            if "process_group" in vars(model) and not ids.isdisjoint(map(id, model.parameters())):
                return [group for group in (model.process_group, getattr(model, "_inter_node_pg", None)) if group]
    meshes = (parameter.device_mesh for parameter in stepped if hasattr(parameter, "device_mesh"))  # FSDP2
    mesh = max(meshes, key=lambda mesh: mesh.size(), default=None)
    return mesh.get_all_groups() if mesh is not None else ()


def agree(fault: Fault | None, groups: Sequence[Any]) -> Fault | None:
    """The fault of the lowest rank that has one. With none anywhere, this is one all-reduce of one number."""
    for group in groups:
        size = dist.get_world_size(group)
        if size < 2:
            continue
        on_card = "cpu" not in {device.type for device in group._device_types}
        device = torch.device("cuda", torch.cuda.current_device()) if on_card else torch.device("cpu")
        lowest = torch.full((1,), size if fault is None else dist.get_rank(group), dtype=torch.int32, device=device)
        dist.all_reduce(lowest, dist.ReduceOp.MIN, group)
        if (source := int(lowest)) < size:
            box = [fault]
            dist.broadcast_object_list(box, dist.get_global_rank(group, source), group, device)
            fault = box[0]
    return fault
