import json

import pytest

from support.crash_logs import (
    ASSERTED,
    CUBLAS,
    NO_CONFIGS,
    OUT_OF_RESOURCES,
    assertion,
    explained,
    prefixed,
    traceback,
)

ELASTIC = "E0101 api.py:869] failed (exitcode: 1) local_rank: 3 (pid: 88) of binary: python\n"
ROOT_CAUSE = "Failures:\n[1]:\n  rank : 9 (local_rank: 1)\nRoot Cause (first observed failure):\n[0]:\n  rank : 11 (l"
BYSTANDER = prefixed("[rank0]: ", traceback("dist.barrier()", "DistBackendError: NCCL error on rank 0\n"))


@pytest.mark.parametrize("newline", ["\n", " ", ""])
@pytest.mark.parametrize(
    ("rank", "log"),
    [
        (5, "[rank1]: loss 2.5\n" + assertion() + BYSTANDER + prefixed("[rank5]: ", traceback())),
        (5, assertion() + prefixed("[rank5]: ", traceback(error=CUBLAS))),
        (2, prefixed("[rank2]:", assertion())),
        (2, prefixed("[default2]:", assertion() + traceback())),
        (10, prefixed("[default2]:", assertion() + prefixed("[rank10]: ", traceback()))),
        (4, prefixed("(VllmWorker rank=4 pid=901) ", traceback())),
        (6, "[PG ID 0 PG GUID 0(default_pg) Rank 6] Process group watchdog thread terminated: " + ASSERTED),
        (3, assertion() + traceback() + ELASTIC),
        (11, assertion() + traceback() + ELASTIC + ROOT_CAUSE),
        (1, "-- Process 1 terminated with the following error:\n" + traceback()),
        (None, "[rank0]:  12%|#   | 3/25 [00:04<00:30]" + assertion() + traceback()),
        (None, prefixed("(Actor pid=3, ip=192.0.2.1) ", assertion() + traceback())),
        (None, "LoraConfig(rank=8)\n" + traceback()),
    ],
)
def test_the_rank_is_the_one_that_asserted(rank, log, newline):
    assert explained(log.replace("\n", newline)).rank == rank


@pytest.mark.parametrize(("label", "rank"), [(" 5: ", 5), ("12: ", 12), (" 1: [rank9]: ", 9), ("12:30:01 ", None)])
def test_sruns_label_is_the_rank_unless_the_process_names_its_own(label, rank):
    assert explained(" 0: step 3\n" + prefixed(label, assertion() + traceback())).rank == rank


def test_every_rank_that_asserted_is_listed():
    result = explained("".join(prefixed(f"[rank{rank}]: ", traceback()) for rank in (2, 0, 2)))
    assert (result.rank, result.details["ranks"]) == (2, [2, 0])


@pytest.mark.parametrize("newline", ["\n", " "])
def test_interleaved_ranks_keep_their_own_lines(newline):
    failed = prefixed("[rank5]: ", traceback()).splitlines()
    lines = [line for pair in zip(failed, BYSTANDER.splitlines() * 2, strict=False) for line in pair]
    result = explained(newline.join(lines))
    assert result.details["traceback"]["line"] == "/srv/jobs/layers.py:12 in forward:  scores = scores.softmax(-1)"


def test_a_prefix_of_any_form_stays_out_of_the_blamed_line():
    assert explained(prefixed("gpu-node-4: ", traceback())).details == explained(traceback()).details


def test_a_line_that_cannot_run_the_kernel_is_called_innocent():
    assert "probably innocent" in str(explained(assertion() + traceback()))


@pytest.mark.parametrize(
    "ending",
    [
        traceback("return torch.embedding(weight, input, padding_idx)"),
        traceback(error="RuntimeError: CUDA error: device-side assert triggered\nCompile with `TORCH_USE_CUDA_DSA`"),
    ],
)
def test_a_line_that_runs_the_op_or_was_blocking_is_not_called_innocent(ending):
    text = str(explained(assertion() + ending))
    assert "culprit" in text
    assert "innocent" not in text


def test_a_cublas_error_after_an_assertion_is_a_consequence():
    result = explained(assertion() + traceback(error=CUBLAS))
    assert result.kind == "device_assert"
    assert "CUBLAS_STATUS_EXECUTION_FAILED is a consequence" in str(result)


@pytest.mark.parametrize(("error", "kind"), [(ASSERTED, "device_assert"), (CUBLAS, "unknown"), ("", "unknown")])
def test_without_an_assertion_line_it_cannot_tell_and_says_how_to_find_out(error, kind):
    result = explained(traceback(error=error))
    assert (result.kind, result.ops) == (kind, [])
    assert "cannot tell" in result.summary
    assert "safeops run" in str(result)


def test_torchs_advice_about_assertions_under_another_error_is_no_assert():
    result = explained(ASSERTED.replace("device-side assert triggered", "an illegal memory access was encountered"))
    assert result.kind == "unknown"
    assert "compute-sanitizer" in str(result)


def test_an_empty_log_asks_for_stderr():
    assert "2>&1" in str(explained(""))


def test_flex_attention_gets_block_sizes_that_fit():
    result = explained(prefixed("[rank3]: ", traceback("out = flex_attention(q, k, v)", NO_CONFIGS)))
    assert (result.kind, result.rank) == ("triton_shared_memory", 3)
    assert result.details == {"required": 107008, "limit": 101376}
    assert all(words in str(result) for words in ("shared memory per block", '"BLOCK_N2": 32', "sdpa"))


def test_a_users_own_kernel_gets_no_flex_attention_advice():
    result = explained("baseline: flex_attention, 3 ms\n" + traceback("mine[grid](q)", OUT_OF_RESOURCES))
    assert result.kind == "triton_shared_memory"
    assert "flex_attention" not in json.dumps(result.to_dict())


def test_a_configuration_that_the_autotuner_dropped_does_not_hide_the_real_failure():
    dropped = NO_CONFIGS + "Ignoring this choice.\n"
    assert explained(dropped + assertion()).kind == "device_assert"
    assert explained(dropped + "torch.OutOfMemoryError: CUDA out of memory.").kind == "unknown"
    assert explained(dropped + traceback(error=OUT_OF_RESOURCES)).details["required"] == 147456


def test_text_from_the_log_cannot_act_on_the_terminal():
    assert all(line.isprintable() for line in str(explained(traceback("x = '\b\x9b\u202e'"))).split("\n"))
