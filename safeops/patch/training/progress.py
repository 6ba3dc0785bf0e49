"""Where a Trainer is when a fault is read: the step, and the dataset rows that hold the bad ids."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from safeops.diagnosis.sighting import Sighting
from safeops.faults.owners import current

# Whose index can be a column of the data. Others get theirs from a computation, and a match would be chance.
_READ_FROM_DATA = ("embedding", "embedding_bag", "nll_loss", "one_hot", "multi_margin_loss", "gather", "index")
_NEIGHBOURS = 32
_PATIENCE_SECONDS = 60  # The other ranks are waiting in a collective.


class Position:
    """The `Progress` of one call of train, evaluate or predict."""

    def __init__(self, trainer: Any, dataset: Any, *, training: bool) -> None:
        self.trainer, self._dataset, self._training = trainer, dataset, training
        self.batches: list[Any] = []  # Those that have run since the last gate that waited.

    @contextmanager
    def followed(self) -> Iterator[None]:
        strand = current().strand
        before = strand.progress, strand.agrees, strand.feeding
        strand.progress, strand.agrees, strand.feeding = self, self.trainer.accelerator.num_processes > 1, False
        try:
            yield
        finally:
            strand.progress, strand.agrees, strand.feeding = before

    def step(self) -> int | None:
        """The step in progress; in an evaluation, the last one taken."""
        return int(self.trainer.state.global_step + self._training) or None

    def dataset_rows(self, sighting: Sighting) -> list[int] | None:
        from safeops.scanning.locate import find_rows
        from safeops.scanning.sources import is_arrow_dataset, is_map_style

        if sighting.operand != "index" or not is_map_style(self._dataset):
            return None
        dataset = self._dataset if is_arrow_dataset(self._dataset) else _Hurried(self._dataset)
        if _counts_up(sighting.around) and (tokens := self._tokens_at(sighting)):
            return find_rows(dataset, *tokens) or None
        if sighting.op not in _READ_FROM_DATA:
            return None
        return find_rows(dataset, [int(value) for value in sighting.around], sighting.around_at) or None

    def _tokens_at(self, sighting: Sighting) -> tuple[list[int], int] | None:
        """A position is in no dataset, but the tokens of the row that reaches it are."""
        for batch in reversed(self.batches):
            ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
            if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.shape[-1:] != sighting.shape[-1:]:
                continue
            row, column, mask = sighting.position[0], sighting.position[-1], batch.get("attention_mask")
            if ids.shape != sighting.shape:  # The rows share their positions, and the longest sets how many.
                row = int(mask.sum(1).argmax()) if isinstance(mask, Tensor) and mask.shape == ids.shape else 0
            start = max(0, column - _NEIGHBOURS)
            return ids[row, start : column + _NEIGHBOURS].tolist(), column - start
        return None


def _counts_up(values: Sequence[float]) -> bool:
    steps = [after - before for before, after in itertools.pairwise(values)]
    return 2 * steps.count(1) > len(steps) > 1


class _Hurried:
    """A dataset that decodes each row may take hours to read. Past the deadline its rows are empty."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._deadline = dataset, time.monotonic() + _PATIENCE_SECONDS

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, number: int) -> Any:
        return self._dataset[number] if time.monotonic() < self._deadline else {}
