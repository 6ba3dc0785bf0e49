"""Builds the CUDA sources with g++ against the emulator. Ninja keeps the results in build/emulator up to date.

As a script, it runs pytest through the emulator with the arguments that it is given.
"""

import fcntl
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CSRC = ROOT / "csrc"
RUNTIME = HERE / "runtime"
BUILD = ROOT / "build" / "emulator"

COMMON = ["-std=c++17", "-g1", "-fPIC", "-fvisibility=hidden", "-fcf-protection=none", "-fdata-sections"]
COMMON += ["-Wall", "-Wno-unknown-pragmas", "-DSAFEOPS_CUDA", f"-I{CSRC}", f"-I{RUNTIME}"]
# A fake stack for each of 1,024 fibers would take gigabytes.
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "--param=asan-use-after-return=0"]
KERNEL_FLAGS = [*COMMON, *SANITIZERS, "-O1"]
LINK_FLAGS = [*SANITIZERS, f"-Wl,-T,{RUNTIME / 'shared_memory.ld'}"]

_PRELOADS = ("libasan.so", "libstdc++.so")
# 251 is the emulator's poison. Python and torch keep memory until exit, and stack traces of their allocations are slow.
_PYTHON_ASAN_OPTIONS = (
    "malloc_fill_byte=251:max_malloc_fill_size=16777216:detect_leaks=0:malloc_context_size=0"
    ":allocator_may_return_null=1:alloc_dealloc_mismatch=0"
)

needs_emulator = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator switches stacks with x86-64 code"),
    pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++"),
    pytest.mark.xdist_group("emulator"),
]


def _shared_units() -> dict[Path, list[str]]:
    """The sources that both the cases and the Python module link, with the flags of each."""
    host = [*CSRC.glob("cpu/*.cpp"), *CSRC.glob("errors/*.cpp"), RUNTIME / "streams.cpp"]
    units = dict.fromkeys(sorted(CSRC.glob("cuda/*.cu")), KERNEL_FLAGS)
    units |= {source: [*COMMON, *SANITIZERS, "-Og"] for source in sorted(host)}
    return units | {RUNTIME / "fibers.cpp": [*COMMON, "-O2"]}


def _case_units() -> dict[Path, list[str]]:
    return _shared_units() | {source: [*COMMON, *SANITIZERS] for source in sorted(HERE.glob("cases/*.cpp"))}


def _module_units() -> dict[Path, list[str]]:
    flags = [*COMMON, *SANITIZERS, f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    flags += ['-DSAFEOPS_ARCHITECTURES="emulator"', "-DSAFEOPS_CUDA_VERSION=0"]
    # One unit, so that pybind11's headers are parsed once.
    sources = [RUNTIME / path.name if path.name == "placement.cpp" else path for path in CSRC.glob("bindings/*.cpp")]
    first, *others = sorted(sources)
    return _shared_units() | {first: [*flags, *(f"-include{source}" for source in others)]}


def _object(source: Path) -> Path:
    return BUILD / f"{source.parent.name}-{source.name}.o"


def _build(name: str, units: dict[Path, list[str]], link_flags: list[str]) -> Path:
    def path(where: Path) -> str:
        return str(where).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    lines = [
        "rule compile\n  command = g++ $flags -MD -MF $out.d -x c++ -c $in -o $out\n  depfile = $out.d",
        "rule link\n  command = g++ $in $flags -o $out",
    ]
    for source, flags in units.items():
        lines.append(f"build {_object(source).name}: compile {path(source)}\n  flags = {shlex.join(flags)}")
    objects = " ".join(_object(source).name for source in units)
    lines.append(f"build {name}: link {objects} | {path(RUNTIME / 'shared_memory.ld')}")
    lines.append(f"  flags = {shlex.join(link_flags)}\n")
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (BUILD / "build.ninja").write_text("\n".join(lines))
        _run(
            [
                shutil.which("ninja", path=ninja.BIN_DIR) or "ninja",
                "--quiet",
                "-C",
                BUILD,
                f"-j{len(os.sched_getaffinity(0))}",
            ]
        )
    return BUILD / name


def _run(command: list[str | Path]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        pytest.fail(f"the emulator's build failed:\n{done.stdout}{done.stderr}", pytrace=False)


def build_cases() -> Path:
    """The program that runs the cases in cases/*.cpp."""
    return _build("cases", _case_units(), LINK_FLAGS)


def build_module() -> Path:
    """A `safeops._native` whose launches go to the emulator."""
    return _build("_native.so", _module_units(), [*LINK_FLAGS, "-shared"])


def relink_cases(csrc: Path, source: str) -> Path:
    """The cases again, with one source taken from a changed copy of csrc. Call build_cases() first."""
    changed, program = csrc / "changed.o", csrc / "cases"
    _run(["g++", f"-I{csrc}", *KERNEL_FLAGS, "-O0", "-x", "c++", "-c", csrc / source, "-o", changed])
    # The changed object goes first, so that its version of an inline function is the one that the linker keeps.
    kept = [_object(unit) for unit in _case_units() if unit != CSRC / source]
    _run(["g++", changed, *kept, *LINK_FLAGS, "-o", program])
    return program


def run_case(program: Path, name: str) -> subprocess.CompletedProcess[str]:
    # The error buffer's slots are never freed, by design.
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    return subprocess.run([program, name], env=environment, capture_output=True, text=True, timeout=600, check=False)


def run_pytest(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Runs tests in a Python whose CPU tensors go to the emulator, and whose new memory is poisoned."""
    # ASan must load first, and can only intercept exceptions if libstdc++ is there by then.
    preloads = [subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in _PRELOADS]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | {
        "SAFEOPS_EMULATOR_MODULE": str(build_module()),
        "LD_PRELOAD": " ".join(preloads),
        "ASAN_OPTIONS": _PYTHON_ASAN_OPTIONS,
        "PYTHONPATH": str(HERE.parent),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    # A sanitizer ends the process at once, so its report must not wait in pytest's capture.
    options = ["-p", "emulator.plugin", "-p", "no:cacheprovider", "--capture=sys", "-v", "--tb=short"]
    command = [sys.executable, "-m", "pytest", *options, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)


if __name__ == "__main__":
    done = run_pytest(*sys.argv[1:])
    print(done.stdout, done.stderr)
    sys.exit(done.returncode)
