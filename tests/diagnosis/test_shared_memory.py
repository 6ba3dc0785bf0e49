import pytest

from safeops.diagnosis.shared_memory import shared_memory_note
from support.crash_logs import NO_CONFIGS, OUT_OF_RESOURCES


def test_a_template_kernel_is_likely_flex_attention():
    note = shared_memory_note(NO_CONFIGS)
    assert all(words in note for words in ("107008", "101376", "likely flex_attention", "kernel_options", "sdpa"))


def test_a_kernel_named_after_flex_attention_is_no_guess():
    note = shared_memory_note(NO_CONFIGS.replace("fused_0 ", "fused_flex_attention_0\n"))
    assert "kernel_options" in note
    assert "likely" not in note


@pytest.mark.parametrize("text", [OUT_OF_RESOURCES, NO_CONFIGS.replace("triton_tem", "triton_red")])
def test_other_kernels_get_no_flex_attention_advice(text):
    note = shared_memory_note(text)
    assert "num_stages" in note
    assert "flex_attention" not in note


@pytest.mark.parametrize(
    "text",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "No valid triton configs. PTXASError: ptxas failed",
        OUT_OF_RESOURCES.replace("shared memory", "threads"),
        OUT_OF_RESOURCES.replace("shared memory", "tensor memory"),
    ],
)
def test_other_failures_get_no_note(text):
    assert shared_memory_note(text) is None
