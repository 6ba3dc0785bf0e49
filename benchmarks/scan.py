"""`safeops.scan` beside the `Dataset.filter` that one would write instead. Run: python benchmarks/scan.py [--quick]"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import transformers

import safeops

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


def compare(case: str, dataset: Any, tokens: int, repeats: int) -> dict[str, Any]:
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_positions=POSITIONS)
    needed = dataset.select_columns(["input_ids", "labels"])
    sides: dict[str, Callable[[], Any]] = {
        "safeops": lambda: safeops.scan(dataset, config, progress=False).rows,
        "peer": lambda: needed.filter(would_fault, batched=True, keep_in_memory=True, load_from_cache_file=False),
    }
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(repeats + 1):
        for side, work in sides.items():
            start = time.perf_counter()
            found = len(work())
            seconds[side].append(time.perf_counter() - start)
            if found != FAULTY_ROWS:
                raise AssertionError(f"{side} found {found} rows of {FAULTY_ROWS}")
    result: dict[str, Any] = {"case": case, "peer": "Dataset.filter", "tokens": tokens, "repeats": repeats}
    for side, (_warm_up, *times) in seconds.items():
        median = statistics.median(times)
        result |= {f"{side}_seconds": median, f"{side}_spread": (max(times) - min(times)) / median}
    return result | {"speedup": result["peer_seconds"] / result["safeops_seconds"]}


def measure(quick: bool) -> list[dict[str, Any]]:
    """Medians of interleaved runs, each a whole call from config to report. A spread is (max - min) / median."""
    datasets.disable_progress_bars()
    size, repeats = (500_000, 3) if quick else (30_000_000, 5)
    results = []
    for mean_length in (512, 32):
        with tempfile.TemporaryDirectory() as folder:
            dataset, tokens = saved_dataset(folder, size // mean_length, mean_length)
            results.append(compare(f"rows of {mean_length} tokens", dataset, tokens, repeats))
            if mean_length == 512:
                results.append(compare("the same, shuffled", dataset.shuffle(seed=0), tokens, repeats))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small dataset, on which start-up costs dominate")
    for result in measure(parser.parse_args().quick):
        rates = (
            f"{name} {result['tokens'] / result[f'{side}_seconds'] / 1e6:6.1f}M tokens/s "
            f"(spread {result[f'{side}_spread']:.0%})"
            for side, name in (("safeops", "scan"), ("peer", result["peer"]))
        )
        print(f"{result['case']:<20}", *rates, f"{result['speedup']:.0f}x", sep="   ")


if __name__ == "__main__":
    main()
