"""Opens a dataset on disk: a `save_to_disk` folder, or Parquet, Arrow or JSON files, told apart by their bytes."""

import glob
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from safeops.scanning.chunks import Chunk, Wanted, chunks_of_rows
from safeops.scanning.json_rows import json_rows
from safeops.scanning.sources import Source, source_of

_DATA_FILE = re.compile(r"[^._].*\.(parquet|pq|arrow|feather|(jsonl|ndjson|json)(\.(gz|bz2|xz))?)", re.IGNORECASE)
_SIDE_FILE = re.compile(r"(dataset_infos?|state|metadata|.*config)\.json")


def open_splits(name: str) -> dict[str | None, Source]:
    """Each split of the data, or the one key None if it has no splits."""
    path = Path(name).expanduser()
    if (path / "dataset_dict.json").is_file():
        splits = json.loads((path / "dataset_dict.json").read_bytes())["splits"]
        return {split: _saved(path / split) for split in splits}
    if (path / "state.json").is_file():
        return {None: _saved(path)}
    if path.is_dir():
        found = [file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts)]
        files = [file for file in found if _is_data(file)]
        files = [file for file in files if ".json" not in file.name] or files
        if not files:
            raise ValueError("the folder holds no saved dataset and no Parquet, Arrow or JSON Lines file")
    else:
        files = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
        if not files:
            raise ValueError("no such file or folder")
    files.sort()
    note = f"rows are counted through {len(files)} files in the order of their names" if len(files) > 1 else ""
    return {None: Source(lambda wanted: _read(files, wanted), note=note)}


def _is_data(file: Path) -> bool:
    return bool(file.is_file() and _DATA_FILE.fullmatch(file.name) and not _SIDE_FILE.fullmatch(file.name))


def _saved(path: Path) -> Source:
    from datasets import load_from_disk

    try:
        return source_of(load_from_disk(str(path), keep_in_memory=False))
    except Exception as error:  # A damaged folder fails in many ways.
        raise ValueError(f"cannot load the saved dataset: {error}") from error


def _read(files: Sequence[Path], wanted: Wanted) -> Iterator[Chunk]:
    first = 0
    for file in files:
        rows = 0
        try:
            for chunk in _read_file(file, wanted):
                if first and not rows and not chunk.columns:
                    raise ValueError(f"it has no 'input_ids' column: its columns are {', '.join(chunk.names)}")
                rows += len(chunk.rows)
                yield replace(chunk, rows=chunk.rows + first)
        except (OSError, ValueError) as error:
            if len(files) == 1:
                raise
            raise ValueError(f"{file.name}: {error}") from error
        first += rows


def _read_file(file: Path, wanted: Wanted) -> Iterator[Chunk]:
    with file.open("rb") as stream:  # Opened once, since it may be a pipe.
        magic = stream.peek(6)[:6]
        if magic.startswith(b"PAR1"):
            yield from _parquet(file, wanted)
        elif magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            yield from _arrow(file, wanted, seekable=magic == b"ARROW1")
        elif file.suffix.lower() in (".parquet", ".arrow"):
            raise ValueError(f"it does not start as a {file.suffix} file does; is it a Git LFS pointer, or cut short?")
        else:
            yield from chunks_of_rows(enumerate(json_rows(stream)), wanted)


def _parquet(file: Path, wanted: Wanted) -> Iterator[Chunk]:
    from pyarrow import parquet

    from safeops.scanning.arrow import chunks_of_tables

    with parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as reader:
        names = tuple(reader.schema_arrow.names)
        batches = reader.iter_batches(1024, columns=[name for name in names if wanted(name)] or list(names[:1]))
        for chunk in chunks_of_tables(batches, wanted):
            yield replace(chunk, names=names)


def _arrow(file: Path, wanted: Wanted, seekable: bool) -> Iterator[Chunk]:
    import pyarrow as pa

    from safeops.scanning.arrow import chunks_of_tables

    with pa.memory_map(str(file)) as mapped:
        reader: Any = pa.ipc.open_file(mapped) if seekable else pa.ipc.open_stream(mapped)
        yield from chunks_of_tables(
            map(reader.get_batch, range(reader.num_record_batches)) if seekable else reader, wanted
        )
