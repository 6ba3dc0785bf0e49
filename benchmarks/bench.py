"""Where and at what size a run takes place, and its inputs."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

import torch
from torch import Tensor

from benchmarks.figures import Row

Size = Literal["full", "quick", "tiny"]
Cases = dict[str, Callable[[], Iterable[Row]]]  # A case makes its inputs only when it is called.

_Value = TypeVar("_Value")
_BLOCK = 100_003  # A prime, so that the rows of a tiled tensor still differ.


@dataclass(frozen=True)
class Bench:
    device: torch.device
    size: Size = "full"
    longer: float = 1.0

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.on_gpu else torch.float32

    @property
    def least_rounds(self) -> int:
        return {"full": 6, "quick": 3, "tiny": 2}[self.size]

    def budget(self, seconds: float) -> float:
        return seconds * self.longer * {"full": 1, "quick": 0.05, "tiny": 0}[self.size]

    def pick(self, cpu: _Value, gpu: _Value) -> _Value:
        return gpu if self.on_gpu else cpu

    def fit(self, count: int, least: int = 1) -> int:
        """A count at this run's size. A GPU is quick enough at the full one."""
        return max(count // {"full": 1, "quick": self.pick(8, 1), "tiny": 256}[self.size], least)

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Normal values. Drawing gigabytes of them would take longer than the benchmark, so one block is tiled."""
        count = math.prod(shape)
        block = torch.randn(min(count, _BLOCK), device=self.device).mul_(scale).to(self.dtype)
        return block.repeat(-(-count // len(block)))[:count].view(shape).detach()

    def indices(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, device=self.device)

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()
