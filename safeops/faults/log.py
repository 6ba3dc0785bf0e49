"""The fault log: JSON Lines, one line for each fault. Readers rely on VERSION: add fields, never change one."""

import fcntl
import json
import math
import os
import socket
import time
from contextlib import suppress
from datetime import datetime, timezone

from safeops.diagnosis.text import printable
from safeops.faults.fault import Fault
from safeops.faults.notices import tell
from safeops.faults.settings import settings

VERSION = 1

_complained_of: set[str] = set()


def log_fault(fault: Fault, action: str) -> None:
    path = settings.log
    if path is None:
        return
    entry = {
        "version": VERSION,
        "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "action": action,
        **fault.error().to_dict(),
        "message": fault.headline,
    }
    # JSON has no NaN or infinity.
    entry = {key: str(v) if isinstance(v, float) and not math.isfinite(v) else v for key, v in entry.items()}
    try:
        _append(path, json.dumps(entry).encode() + b"\n")
    except (OSError, ValueError) as error:
        if path not in _complained_of:
            _complained_of.add(path)
            tell(printable(f"cannot write the fault log {path}: {error}. The run goes on without it."))


def _append(path: str, line: bytes) -> None:
    with suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    # Not blocking, in case the path is a pipe that nobody reads.
    file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
    try:
        with suppress(OSError):  # Some file systems have no locks.
            _lock(file)
        # A writer that was killed, or a full disk, may have left half a line.
        size = os.fstat(file).st_size
        torn = size > 0 and os.pread(file, 1, size - 1) != b"\n"
        os.write(file, b"\n" + line if torn else line)
    finally:
        os.close(file)


def _lock(file: int) -> None:
    """An append is atomic on a local disk, but NFS needs the lock. A holder that is stuck must not hang the job."""
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.002)
