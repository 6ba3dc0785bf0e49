"""Reads a DataLoader's batches, as its collator makes them, and keeps track of the dataset rows in each."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from safeops.scanning.chunks import Chunk, Wanted, chunks_of_rows, is_listed


def rows_of_batch(batch: Any, default_collated: bool = False) -> Sequence[Any]:
    if isinstance(batch, (list, tuple)) and all(isinstance(row, Mapping) for row in batch):
        return batch
    if not isinstance(batch, Mapping):
        raise TypeError(f"a batch is a {type(batch).__name__}; scan needs dicts such as {{'input_ids': [...]}}")
    columns = {name: _stacked(value) if default_collated else value for name, value in batch.items()}
    sizes = {name: len(value) for name, value in columns.items() if is_listed(value)}
    size = sizes.get("input_ids", next((n for name, n in sizes.items() if "ids" in str(name)), None))
    size = max(sizes.values(), default=0) if size is None else size
    if "position_ids" in sizes and getattr(columns["position_ids"], "ndim", 0) > getattr(
        batch.get("input_ids"), "ndim", 9
    ):
        del sizes["position_ids"]  # Rotary positions with several axes, which come first.
    # What has another length, such as image patches or cu_seqlens, belongs to no one row.
    return [{name: columns[name][at] for name in sizes if sizes[name] == size} for at in range(size)]


def _stacked(value: Any) -> Any:
    """Undo what torch's default collator does to Python lists: one tensor for each position, across the batch."""
    import torch

    if isinstance(value, list) and value and isinstance(value[0], (list, torch.Tensor)):
        parts = [_stacked(part) for part in value]
        if all(isinstance(part, torch.Tensor) and part.shape == parts[0].shape for part in parts):
            return torch.stack(parts, dim=1)
    return value


def _follows_sampler(loader: Any) -> bool:
    """Whether each batch is the collated rows that the sampler names. accelerate's loaders only move batches."""
    from torch.utils.data import IterableDataset

    home = type(loader).__iter__.__module__.partition(".")[0]
    return home in ("torch", "accelerate") and not isinstance(loader.dataset, IterableDataset)


def numbering_note(loader: Any) -> str:
    if _follows_sampler(loader):
        return ""
    return "rows are counted in the order that the DataLoader gave them; if it shuffles, scan its dataset instead"


class _Recorder:
    """A sampler that remembers what it gave out, which runs ahead of the batches when workers prefetch."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.pending: deque[Any] = deque()

    def __iter__(self) -> Iterator[Any]:
        for indices in self.sampler:
            self.pending.append(indices)
            yield indices


def chunks_of_loader(loader: Any, wanted: Wanted) -> Iterator[Chunk]:
    # The run that follows must shuffle as it would have without a scan.
    generators: set[Any] = {loader.generator, getattr(loader.sampler, "generator", None)} - {None}
    states = [(generator, generator.get_state()) for generator in generators]
    try:
        for rows in _sampled(loader) if _follows_sampler(loader) else _counted(loader):
            yield from chunks_of_rows(rows, wanted, collated=True)
    finally:
        for generator, state in states:
            generator.set_state(state)


def _split(loader: Any, batch: Any) -> Sequence[Any]:
    from torch.utils.data import default_collate

    return rows_of_batch(batch, default_collated=loader.collate_fn is default_collate)


def _counted(loader: Any) -> Iterator[list[tuple[int, Any]]]:
    first = 0
    for batch in loader:
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        unbatched = loader.batch_sampler is None and getattr(ids, "ndim", 1) == 1
        rows = [batch] if unbatched else _split(loader, batch)
        yield list(enumerate(rows, first))
        first += len(rows)


def _sampled(loader: Any) -> Iterator[list[tuple[int, Any]]]:
    from torch.utils.data import DataLoader

    batched = loader.batch_sampler is not None
    recorder = _Recorder(loader.batch_sampler if batched else loader.sampler)
    sampling: dict[str, Any] = {"batch_sampler": recorder} if batched else {"sampler": recorder, "batch_size": None}
    kept = ("collate_fn", "num_workers", "worker_init_fn", "timeout", "multiprocessing_context")
    for batch in DataLoader(loader.dataset, **sampling, **{name: getattr(loader, name) for name in kept}):
        indices = recorder.pending.popleft()
        if not batched and not is_listed(indices):
            yield [(int(indices), batch)]
            continue
        rows = _split(loader, batch)
        if len(rows) == len(indices) or not batched:
            yield list(zip(map(int, indices), rows, strict=True))
            continue
        # The collator packs rows or doubles them, so ask it about each alone.
        for index in indices:
            yield [(int(index), row) for row in _split(loader, loader.collate_fn([loader.dataset[index]]))]
