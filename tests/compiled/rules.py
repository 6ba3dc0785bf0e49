"""What compiled kernels must be like. Each rule says whether one kernel keeps it."""

import re
from collections.abc import Callable

from compiled.kernels import Kernel

# The variants that move rows 128 bits at a time: all but the fallbacks for odd widths and alignments.
_WIDE = re.compile(r"copy_rows_kernel<uint4>|(sum|combine)_\w+<\w+, [248]\b")


def is_wide(kernel: Kernel) -> bool:
    return bool(_WIDE.match(kernel.name))


def _has(kernel: Kernel, pattern: str) -> bool:
    return any(re.match(pattern, opcode) for opcode in set(kernel.opcodes))


def _outline(kernel: Kernel) -> str:
    """L and S for a 128-bit load and store, s for a narrower store, + for a floating-point sum."""
    marks = {r"LDG.*\.128": "L", r"STG.*\.128": "S", r"STG?\b": "s", r"[FD](ADD|FMA)": "+"}
    mark_of = {
        opcode: next((mark for pattern, mark in marks.items() if re.match(pattern, opcode)), "")
        for opcode in set(kernel.opcodes)
    }
    return "".join(map(mark_of.get, kernel.opcodes))


def loads_128_bits_four_at_a_time(kernel: Kernel) -> bool:
    return not is_wide(kernel) or "LLLL" in _outline(kernel)


def stores_128_bits_after_every_such_load(kernel: Kernel) -> bool:
    return not is_wide(kernel) or set(re.findall(r"L\+*([Ss])", _outline(kernel))) == {"S"}


def has_no_spill_or_local_memory(kernel: Kernel) -> bool:
    return kernel.local_bytes == 0 and not _has(kernel, r"(LDL|STL)\b")


def has_no_trap(kernel: Kernel) -> bool:
    return not _has(kernel, r"BPT\b")


def has_no_assert_or_other_outside_call(kernel: Kernel) -> bool:
    return not _has(kernel, r"CALL\.ABS")


def has_no_floating_point_atomic(kernel: Kernel) -> bool:
    """One that the hardware lacks is a loop around a CAS, so the claim's is the only CAS allowed."""
    swaps = sum(opcode.startswith("ATOM") and ".CAS" in opcode for opcode in kernel.opcodes)
    return not _has(kernel, r"(ATOM|RED)\S*\.B?F\d\d") and swaps <= _has(kernel, r"MEMBAR\S*\.SYS")


def fits_48_kb_of_shared_memory(kernel: Kernel) -> bool:
    return kernel.shared_bytes < 48 << 10


def leaves_registers_for_1024_threads(kernel: Kernel) -> bool:
    return kernel.resident_threads >= 1024


RULES: list[Callable[[Kernel], bool]] = [
    loads_128_bits_four_at_a_time,
    stores_128_bits_after_every_such_load,
    has_no_spill_or_local_memory,
    has_no_trap,
    has_no_assert_or_other_outside_call,
    has_no_floating_point_atomic,
    fits_48_kb_of_shared_memory,
    leaves_registers_for_1024_threads,
]
