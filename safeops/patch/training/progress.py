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
        self._began, self._searched = time.monotonic(), 0.0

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

        began = time.monotonic()
        # When faults keep coming, searches are held to a tenth of the run's time.
        if self._searched > _PATIENCE_SECONDS + (began - self._began) / 10 or not is_map_style(self._dataset):
            return None
        if sighting.operand != "index":
            return None
        wanted = self._tokens_at_position(sighting)
        if wanted is None and sighting.op not in _READ_FROM_DATA:
            return None
        dataset = self._dataset if is_arrow_dataset(self._dataset) else _Hurried(self._dataset)
        rows = find_rows(dataset, *wanted or ([int(value) for value in sighting.around], sighting.around_at))
        self._searched += time.monotonic() - began
        return rows or None

    def _tokens_at_position(self, sighting: Sighting) -> tuple[list[int], int] | None:
        """If the bad index is a position: it is in no dataset, but the tokens of the row that reaches it are."""
        if sighting.op == "nll_loss" or not _counts_up(sighting.around):
            return None
        at = sighting.position
        batches = [
            batch
            for batch in self.batches
            if isinstance(batch, Mapping)
            and isinstance(ids := batch.get("input_ids"), Tensor)
            and ids.shape[1:] == sighting.shape[-1:]
        ]
        every_ids = [batch["input_ids"] for batch in batches]
        if not batches or any(ids.shape == sighting.shape and ids[at] == sighting.value for ids in every_ids):
            return None
        ids, mask = batches[-1]["input_ids"], batches[-1].get("attention_mask")
        row, column = at[0], at[-1]
        if ids.shape != sighting.shape:  # The rows share their positions, and the longest sets how many.
            row = int(mask.sum(1).argmax()) if isinstance(mask, Tensor) and mask.shape == ids.shape else 0
        start = max(0, column - _NEIGHBOURS)
        return ids[row, start : column + _NEIGHBOURS].tolist(), column - start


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
