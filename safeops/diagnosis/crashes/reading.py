"""Turns a log of any size, compression and encoding into overlapping windows of plain text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

BLOCK = 1 << 19
MARGIN = 1 << 16  # Longer than a traceback's last frames, and than a record of the fault log.

_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_REFUSED = {
    b"PK\x03\x04": "a zip archive: unpack it, or pipe it in with `unzip -p`",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: pipe it in with `zstd -dc`",
    b"\x89PNG": "a picture: save the log as text",
    b"\xff\xd8\xff": "a picture: save the log as text",
}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]{0,32}[@-~]|\][^\a\x1b\n]{0,200}\a?|\(B|\\)?")
_LONGEST_CODE = 256
_REPLACEMENTS = (("\0", ""), ("\ufeff", ""), ("\xa0", " "), ("\r\n", "\n"), ("\r", "\n"))


class UnreadableLogError(ValueError):
    """The input is a kind of file that holds no text."""


@dataclass(frozen=True)
class Window:
    """`text[start:end]` is this window's own; the margins around it are there to be looked at."""

    text: str
    start: int
    end: int

    def find_all(self, word: str) -> Iterator[int]:
        text, stop = self.text, self.end + len(word) - 1
        at = text.find(word, self.start, stop)
        while at >= 0:
            yield at
            at = text.find(word, at + 1, stop)

    def before(self, at: int, size: int = MARGIN) -> str:
        return self.text[max(at - size, 0) : at]

    def line_before(self, at: int) -> str:
        return self.before(at, 600).rpartition("\n")[2]


class _Peeked(io.RawIOBase):
    """A stream whose first bytes can be seen and then read again, which a pipe does not offer."""

    def __init__(self, source: io.BufferedIOBase) -> None:
        self._source = source
        self.head = self._unread = source.read1(BLOCK)
        while len(self.head) < 8 and (more := source.read1(BLOCK)):
            self.head = self._unread = self.head + more

    def read(self, size: int = BLOCK) -> bytes:
        data, self._unread = self._unread[:size], self._unread[size:]
        return data or self._source.read1(size)


class LogReader:
    def __init__(self, source: io.BufferedIOBase) -> None:
        self._source = source
        self.damaged = False  # The compressed data broke off.

    def __iter__(self) -> Iterator[Window]:
        text, start = "", 0
        for piece in self._plain_text():
            text += piece
            if (end := len(text) - MARGIN) > start:
                yield Window(text, start, end)
                start = min(end, MARGIN)
                text = text[end - start :]
        yield Window(text, start, len(text))

    def _plain_text(self) -> Iterator[str]:
        decoder, held = None, ""
        for block in self._blocks():
            decoder = decoder or codecs.getincrementaldecoder(_encoding(block))(errors="ignore")
            text = held + decoder.decode(block)
            # A terminal code or a CRLF may straddle two blocks.
            cut = text.find("\x1b", max(len(text) - _LONGEST_CODE, 0))
            cut = cut if cut >= 0 else len(text) - text.endswith("\r")
            held = text[cut:]
            yield _plain(text[:cut])
        yield _plain(held)

    def _blocks(self) -> Iterator[bytes]:
        stream = _Peeked(self._source)
        for magic, what in _REFUSED.items():
            if stream.head.startswith(magic):
                raise UnreadableLogError(f"it is {what}")
        unpack = next((unpack for magic, unpack in _UNPACKERS.items() if stream.head.startswith(magic)), None)
        # Small reads, because a read that meets the broken end of compressed data loses all that it had.
        read = unpack(stream).read1 if unpack else stream.read
        block = bytearray()
        try:
            while data := read(BLOCK):
                block += data
                if len(block) >= BLOCK:
                    yield bytes(block)
                    block.clear()
        except (EOFError, OSError, zlib.error, lzma.LZMAError):
            if unpack is None:
                raise
            self.damaged = True
        yield bytes(block)


def _encoding(head: bytes) -> str:
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    even, odd = head[:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > max(len(head[:4096]) // 4, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"  # With its NULs dropped, wide text further on reads well enough too.


def _plain(text: str) -> str:
    for old, new in _REPLACEMENTS:
        if old[0] in text:
            text = text.replace(old, new)
    return _TERMINAL_CODE.sub("", text) if "\x1b" in text else text
