"""Triton's "out of resource" failure, which reads like GPU memory running out and is not."""

import re
from dataclasses import dataclass
from typing import Literal

# Triton names the resource after the colon; Inductor's launcher puts the kernel's name there.
_FAILURE = re.compile(
    r"out\s+of\s+resource(?::\s*(?P<subject>(?:shared|tensor)\s+memory|\w{1,300}))?"
    r".{0,200}?Required:\s*(?P<required>\d{1,12}).{0,200}?Hardware\s+limit:\s*(?P<limit>\d{1,12})",
    re.DOTALL,
)
_OTHER_RESOURCES = ("threads", "registers", "tensor memory")
_BLOCK_SIZES = ("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2")

# Whose kernel it is. A template is flex_attention or a matmul, and a matmul that does not fit is normally passed over.
Origin = Literal["flex_attention", "template", "inductor", "triton"]


@dataclass(frozen=True)
class Shortage:
    required: int
    limit: int
    origin: Origin

    @property
    def meaning(self) -> str:
        return (
            f"a Triton kernel needs {self.required} bytes of shared memory per block, and this card has {self.limit}. "
            "This is not GPU memory running out: a smaller batch will not help."
        )

    @property
    def fixes(self) -> list[str]:
        if self.origin == "triton":
            return [
                "lower the kernel's block sizes or its num_stages: shared memory grows with both",
                "if the kernel is autotuned or a library's, give it a smaller configuration for this card",
            ]
        if self.origin == "inductor":
            return [
                "compile without max-autotune, or keep the failing part eager with torch.compiler.disable",
                "if the compiled code calls a Triton kernel of its own, lower its block sizes or its num_stages",
            ]
        sizes = ", ".join(f'"{name}": 32' for name in _BLOCK_SIZES)
        lead = "" if self.origin == "flex_attention" else "the kernel is likely flex_attention's: "
        return [
            f"{lead}pass kernel_options={{{sizes}}} to flex_attention (16 if 32 is still too large)",
            'or use scaled_dot_product_attention; in transformers, attn_implementation="sdpa"',
        ]


def find_shortage(text: str) -> Shortage | None:
    """The last such failure in `text`, which may include the traceback."""
    for found in reversed(list(_FAILURE.finditer(text))):
        subject = " ".join((found["subject"] or "").split())
        if subject in _OTHER_RESOURCES:
            continue
        origin: Origin
        if subject.startswith(("triton_poi", "triton_red", "triton_per", "triton_mm", "triton_bmm", "triton_conv")):
            origin = "inductor"
        elif "_flex_" in subject or re.search(r"\bflex_attention\b", text):
            origin = "flex_attention"
        elif subject.startswith("triton_tem") or "No valid triton configs" in text:
            origin = "template"
        else:
            origin = "inductor" if re.search("torch._inductor|InductorError|backend='inductor'", text) else "triton"
        return Shortage(int(found["required"]), int(found["limit"]), origin)
    return None


def shared_memory_note(text: str) -> str | None:
    """The note for an exception with this text, or None if it is not Triton running out of shared memory."""
    shortage = find_shortage(text)
    if shortage is None:
        return None
    return "\n".join([f"safeops: {shortage.meaning}", *(f"  fix     {fix}" for fix in shortage.fixes)])
