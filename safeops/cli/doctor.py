"""`safeops doctor`: whether safeops works on this machine."""

import argparse
import importlib.metadata
import platform
from collections.abc import Iterator
from importlib import import_module
from typing import Any, Literal, NamedTuple

import safeops
from safeops.cli.run import hook_is_installed
from safeops.diagnosis.text import printable

_EPILOG = """\
Lists the versions, and the architectures that the kernels were built for against
the cards present. Then, on the CPU and on each card, it compares every op with
stock PyTorch, commits a fault, catches it and computes again.
CUDA_VISIBLE_DEVICES chooses the cards.

Exit status: 0, or 1 if a check failed."""

_REBUILD = "with nvcc on PATH, reinstall: pip install --force-reinstall --no-deps --no-cache-dir SOURCE"


class Finding(NamedTuple):
    state: Literal["ok", "note", "FAILED"]
    subject: str
    text: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG


def main(options: argparse.Namespace) -> int:
    failures = 0
    for finding in _examine():
        failures += finding.state == "FAILED"
        print(printable(f"{finding.state:<7}{finding.subject:<14}{finding.text}"), flush=True)
    print(f"{failures} of the checks failed." if failures else "All checks passed.")
    return int(failures > 0)


def card_support(built: str, major: int, minor: int) -> Finding:
    """`built` lists architectures, as in "75,80,90"; the last has PTX too."""
    numbers = [int(word.rstrip("af")) for word in built.split(",") if word]
    card = major * 10 + minor
    if not numbers:
        return Finding("FAILED", "", f"this build has no CUDA kernels: {_REBUILD}")
    # Machine code runs on later cards of its own generation; PTX on any later card.
    if fitting := [number for number in numbers if number // 10 == major and number <= card]:
        return Finding("ok", "", f"runs the sm_{max(fitting)} kernels")
    if numbers[-1] <= card:
        return Finding("note", "", f"runs the PTX for sm_{numbers[-1]}, which the driver compiles on first use")
    return Finding("FAILED", "", f"no kernel fits: set SAFEOPS_BUILD_ARCHITECTURES={card} and, {_REBUILD}")


def _examine() -> Iterator[Finding]:
    yield Finding("ok", "safeops", f"{safeops.__version__} on Python {platform.python_version()}")
    try:
        yield Finding("ok", "transformers", importlib.metadata.version("transformers"))
    except importlib.metadata.PackageNotFoundError:
        yield Finding("note", "transformers", "not installed; torch's ops are guarded without it")
    if hook_is_installed():
        yield Finding("ok", "start-up hook", "installed, so `safeops run` and SAFEOPS=1 work")
    else:
        yield Finding("FAILED", "start-up hook", "no safeops.pth, which `safeops run` needs: install safeops with pip")

    try:
        import torch
    except Exception as error:
        yield Finding("FAILED", "torch", f"cannot be imported: {error}")
        return
    yield Finding("ok", "torch", f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}")
    try:
        native = import_module("safeops._native")
    except Exception as error:
        yield Finding("FAILED", "backend", f"the native module does not load ({error}): {_REBUILD}")
        return
    yield Finding("ok", "backend", _backend(native))

    yield from _self_test("cpu")
    if not torch.cuda.is_available():
        reason = "torch sees no card" if torch.version.cuda else "this torch is built without CUDA"
        yield Finding("note", "cards", f"{reason}, so no CUDA kernel was tested")
        return
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        support = card_support(native.architectures if native.cuda_built else "", major, minor)
        card = f"{torch.cuda.get_device_name(index)}, sm_{major}{minor}"
        yield support._replace(subject=f"cuda:{index}", text=f"{card}: {support.text}")
        if support.state != "FAILED":
            yield from _self_test(f"cuda:{index}")


def _backend(native: Any) -> str:
    if not native.cuda_built:
        return "CPU only: built without nvcc"
    targets = [f"sm_{number}" for number in native.architectures.split(",")]
    toolkit = f"{native.cuda_version // 1000}.{native.cuda_version % 1000 // 10}"
    return f"CPU and CUDA {toolkit}, built for {', '.join(targets)}, and PTX for {targets[-1]}"


def _self_test(device: str) -> Iterator[Finding]:
    from safeops.cli.self_test import self_test

    outcomes = dict(self_test(device))
    if passed := [name for name, problem in outcomes.items() if problem is None]:
        yield Finding("ok", device, f"equal to stock, before and after catching a fault: {', '.join(passed)}")
    yield from (Finding("FAILED", device, f"{name}: {problem}") for name, problem in outcomes.items() if problem)
