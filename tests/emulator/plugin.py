"""A pytest plugin that loads the emulator's build as `safeops._native`. See run_pytest() in builds.py."""

import ctypes
import importlib.util
import os
import sys

import safeops

_PATH = os.environ["SAFEOPS_EMULATOR_MODULE"]
# Programs that a test starts use the ordinary build, and need no sanitizer.
del os.environ["LD_PRELOAD"]

assert "safeops._native" not in sys.modules
_spec = importlib.util.spec_from_file_location("safeops._native", _PATH)
sys.modules["safeops._native"] = safeops._native = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(safeops._native)


class _Counts(ctypes.Structure):
    """As emulator::Counts."""

    _fields_ = [(name, ctypes.c_int64) for name in ("launches", "memsets", "allocations", "atomics", "syncs")]


_address = ctypes.CDLL(_PATH).emulator_counts
_address.restype = ctypes.POINTER(_Counts)
counts = _address().contents
