"""`safeops.scan` beside the `Dataset.filter` that one would write instead."""

import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import transformers

import safeops
from benchmarks.bench import Bench, Cases
from benchmarks.figures import Figure, Row
from benchmarks.harness import OURS, Contender, race, speedups

VOCABULARY = 50257
POSITIONS = 1024
FAULTY_ROWS = 5


def saved_dataset(folder: str, rows: int, mean_length: int) -> tuple[Any, int]:
    """A memory-mapped dataset with the types that `Dataset.map` gives a tokenizer's output, and its token count."""
    random = np.random.default_rng(0)
    offsets = np.concatenate([[0], np.cumsum(random.integers(1, 2 * mean_length, rows))]).astype(np.int32)
    ids = random.integers(0, VOCABULARY, offsets[-1], dtype=np.int32)
    ids[offsets[random.choice(rows, FAULTY_ROWS, replace=False)]] = VOCABULARY
    labels = np.where(random.integers(0, 4, len(ids), dtype=np.int8) == 0, -100, ids).astype(np.int64)
    columns = {"input_ids": ids, "attention_mask": np.ones(len(ids), np.int8), "labels": labels}
    table = pa.table({name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()})
    datasets.Dataset(table, fingerprint="benchmark").save_to_disk(folder)
    return datasets.load_from_disk(folder), len(ids)


def would_fault(batch: dict[str, list[list[int]]]) -> list[bool]:
    """Less than a scan checks: no negative labels, token types or positions."""
    return [
        len(ids) > POSITIONS or min(ids) < 0 or max(ids) >= VOCABULARY or max(labels) >= VOCABULARY
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True)
    ]


def _case(bench: Bench, rows: int, mean_length: int, shuffled: bool) -> Iterator[Row]:
    datasets.disable_progress_bars()
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_positions=POSITIONS)
    with tempfile.TemporaryDirectory() as folder:
        dataset, tokens = saved_dataset(folder, rows, mean_length)
        dataset = dataset.shuffle(seed=0, keep_in_memory=True) if shuffled else dataset
        needed = dataset.select_columns(["input_ids", "labels"])
        keep = partial(needed.filter, would_fault, batched=True, keep_in_memory=True, load_from_cache_file=False)
        contenders = {
            OURS: Contender(lambda: len(safeops.scan(dataset, config, progress=False).rows)),
            "Dataset.filter": Contender(lambda: len(keep())),
        }
        figures = speedups(race(bench, contenders, 1, wall=True))
    yield Row("scan", {**figures, "tokens a second": Figure(tokens / figures[OURS].value, "count")})


def cases(bench: Bench) -> Cases:
    tokens = {"full": 8_000_000, "quick": 500_000, "tiny": 5_000}[bench.size]
    shapes = [(tokens // length, length, shuffled) for length, shuffled in ((512, False), (512, True), (32, False))]
    return {
        f"{rows:,} rows of {length} tokens{', shuffled' * shuffled}": partial(_case, bench, rows, length, shuffled)
        for rows, length, shuffled in shapes
    }
