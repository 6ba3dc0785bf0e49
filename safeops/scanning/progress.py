"""Progress on stderr: tqdm's bar where it is installed, and a line every few seconds where it is not."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def progress_bar(total: int | None, shown: bool) -> Iterator[Callable[[int], object]]:
    """Yield a function that takes the number of rows just done."""
    if not shown or sys.stderr is None:
        yield lambda rows: None
        return
    try:
        from tqdm.auto import tqdm
    except ImportError:
        yield _plain(total)
        return
    interval = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES
    with tqdm(total=total, desc="safeops scan", unit=" rows", mininterval=interval) as bar:
        yield bar.update


def _plain(total: int | None) -> Callable[[int], None]:
    done, due = 0, 0.0

    def advance(rows: int) -> None:
        nonlocal done, due
        done += rows
        if time.monotonic() >= due or done == total:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            print(f"safeops scan: {done:,}{f' of {total:,}' if total else ''} rows", file=sys.stderr)

    return advance
