"""A training fault taints the step that it fed. This tracks which optimizers still have to drop theirs."""

from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim import Optimizer

from safeops.faults.callers import modules_numbered
from safeops.faults.fault import Fault


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def family(optimizer: Any) -> list[Any]:
    """An optimizer, and those that it wraps and hands its step to."""
    members = [optimizer]
    for member in members:
        for name, value in getattr(member, "__dict__", {}).items():
            held = value if type(value) in (list, tuple) and "opt" in name else (value,)
            for inner in held:
                is_optimizer = isinstance(inner, Optimizer) or (name == "optimizer" and hasattr(inner, "param_groups"))
                if is_optimizer and inner not in members:
                    members.append(inner)
    return members


def trains_modules(optimizer: Optimizer, serials: Iterable[int]) -> bool | None:
    """Whether the optimizer updates any of these modules; None if none of them is alive to tell."""
    own = {id(parameter) for module in modules_numbered(serials) for parameter in module.parameters()}
    return not own.isdisjoint(map(id, parameters_of(optimizer))) if own else None


known: WeakSet[Optimizer] = WeakSet()  # Made or stepped while the gates were in. Others take a search of the heap.
_census = None


def live_optimizers() -> list[Optimizer]:
    from safeops.faults.evidence.census import Census

    global _census
    _census = _census or Census()
    # Wrappers that never ran Optimizer.__init__, such as accelerate's, hand their step to one that did.
    return [found for found in _census.instances(Optimizer, known) if "param_groups" in vars(found)]


class Taint:
    def __init__(self, fault: Fault, after: "Taint | None" = None) -> None:
        self.fault: Fault = after.fault if after and after.open else fault
        # Until the error is raised or a step is dropped, backward may be yet to come, so zero_grad() proves nothing.
        self.open: bool = True
        self.faults: int = after.faults + 1 if after and after.open else 1
        self.counted = False  # Towards max_skips.
        self.agreed = False  # Every rank knows of it.
        # For each optimizer that has to drop a step, whether zero_grad() lets it off.
        self._owing: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary(dict.fromkeys(live_optimizers(), False))

    def __bool__(self) -> bool:
        return self.open or self.has_optimizers()

    def has_optimizers(self) -> bool:
        return len(self._owing) > 0

    def applies_to(self, optimizer: Optimizer) -> bool:
        return self.open or any(member in self._owing for member in family(optimizer))

    def was_raised(self) -> None:
        """The caller knows, and can throw the gradients away."""
        self.open = False
        self._owing.update(dict.fromkeys(self._owing, True))

    def release(self, optimizer: Optimizer) -> bool:
        """Returns whether it still owed a step."""
        owing = [member for member in family(optimizer) if member in self._owing]
        for member in owing:
            del self._owing[member]
        return bool(owing)

    def was_dropped_by(self, optimizer: Optimizer) -> None:
        """Other optimizers still owe a step if they hold gradients, or if a later backward can reach their modules."""
        self.release(optimizer)
        if not self.open:
            return
        self.open = False
        for other in list(self._owing):
            if any(parameter.grad is not None for parameter in parameters_of(other)):
                self._owing[other] = True
            elif not trains_modules(other, self.fault.serials):
                del self._owing[other]

    def gradients_zeroed(self, parameters: Iterable[torch.Tensor]) -> None:
        zeroed = set(map(id, parameters))
        for optimizer in [optimizer for optimizer, lets_off in self._owing.items() if lets_off]:
            own = list(parameters_of(optimizer))
            if any(id(one) in zeroed for one in own) and all(one.grad is None or id(one) in zeroed for one in own):
                del self._owing[optimizer]
