"""Streams the objects of a JSON Lines file or a JSON array, however it was encoded, compressed or indented."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from safeops.scanning.columns import role_of

_BLOCK = 1 << 20
_GAP = re.compile("[\\s\ufeff\x1a\x1e]*")  # Files that were joined leave byte order marks between their lines.
_DECODER = json.JSONDecoder(strict=False)
_COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}


def json_rows(stream: io.BufferedReader) -> Iterator[dict[str, Any]]:
    """Raises ValueError, with the line, for a row that is broken or lacks the token ids that the first row has."""
    needed: list[str] | None = None
    try:
        for line, row in _Reader(_as_text(stream)).values():
            if not isinstance(row, dict):
                raise ValueError(
                    f'line {line} holds a {type(row).__name__}, not an object such as {{"input_ids": [...]}}'
                )
            if needed is None:
                needed = [name for name in row if (role := role_of(name)) and role.part == "input_ids"]
            if not any(name in row for name in needed):
                has = ", ".join(map(repr, row)) or "none"
                missing = repr(needed[0]) if needed else "'input_ids'"
                if needed or "labels" not in row:
                    raise ValueError(f"line {line} has no {missing} column: its columns are {has}. Tokenize it first")
            for name in needed:
                if not _holds_ids(row.get(name)):
                    raise ValueError(f"line {line}: {name!r} is not a list of integer token ids")
            yield row
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"the compressed file is damaged or cut short: {error}") from error


def _holds_ids(cell: Any) -> bool:
    if not isinstance(cell, list):
        return cell is None or isinstance(cell, int)
    return set(map(type, cell)) <= {int} or all(map(_holds_ids, cell))


def _as_text(stream: Any) -> IO[str]:
    for magic, codec in _COMPRESSED.items():
        if stream.peek(8).startswith(magic):
            stream = codec.open(stream)
    # Only numbers and column names matter, so text in another encoding does no harm.
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="replace")


class _Reader:
    def __init__(self, text: IO[str]) -> None:
        self.text = text
        self.block = ""
        self.at = 0
        self.line = 1

    def values(self) -> Iterator[tuple[int, Any]]:
        if self._peek() != "[":
            while self._peek():
                yield self.line, self._value()
            return
        opened = self.line
        self._advance(self.at + 1)
        while self._peek() not in ("]", ""):
            yield self.line, self._value()
            if self._peek() == ",":
                self._advance(self.at + 1)
        if not self._peek():
            raise ValueError(f"the array that line {opened} opens is never closed: the file is cut short")
        self._advance(self.at + 1)
        if self._peek():
            raise ValueError(f"line {self.line} goes on after the end of the array")

    def _advance(self, to: int) -> None:
        self.line += self.block.count("\n", self.at, to)
        self.at = to

    def _more(self) -> bool:
        more = self.text.read(max(_BLOCK, len(self.block) - self.at))
        self.block, self.at = self.block[self.at :] + more, 0
        return bool(more)

    def _peek(self) -> str:
        """The next character that is not a gap; empty at the end."""
        while True:
            gap = _GAP.match(self.block, self.at)
            self._advance(gap.end() if gap else self.at)
            if self.at < len(self.block) or not self._more():
                return self.block[self.at : self.at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.block, self.at)
            except json.JSONDecodeError as error:
                # Only an error at the block's end can be cured by reading on.
                cut = error.pos > len(self.block) - 16 or error.msg.startswith("Unterminated")
                start = self.block[self.at : self.at + 40].partition("\n")[0]
                if not (cut and self._more()):
                    reason = error.msg.removesuffix(" at").removesuffix(" starting").lower()
                    raise ValueError(f"line {self.line} is not valid JSON ({reason}): {start}") from None
            except RecursionError:
                raise ValueError(f"line {self.line} is nested too deeply") from None
            else:
                self._advance(end)
                return value
