"""Crash logs as torch and Triton write them, and records as safeops writes them."""

import io
import json

from safeops.diagnosis.crashes.explanation import explain

ASSERTED = (
    "torch.AcceleratorError: CUDA error: device-side assert triggered\n"
    "CUDA kernel errors might be asynchronously reported at some other API call, "
    "so the stacktrace below might be incorrect.\n"
    "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
    "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
)
CUBLAS = "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx(handle, opa, opb)`\n"
NO_CONFIGS = (
    "torch._inductor.exc.InductorError: RuntimeError: No valid triton configs. OutOfMemoryError: out of resource: "
    "triton_tem_fused_0 Required: 107008 Hardware limit:101376 Reducing block sizes or `num_stages` may help.\n"
)
OUT_OF_RESOURCES = (
    "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 147456, "
    "Hardware limit: 101376. Reducing block sizes or `num_stages` may help.\n"
)


def assertion(place="Indexing.cu:1422: indexSelectLargeIndex:", condition="srcIndex < srcSelectDimSize", lines=3):
    return "".join(
        f"/pytorch/aten/src/ATen/native/cuda/{place} block: [9,0,0], thread: [{thread},0,0] "
        f"Assertion `{condition}` failed.\n"
        for thread in range(lines)
    )


def traceback(source="scores = scores.softmax(-1)", error=ASSERTED):
    return (
        "Traceback (most recent call last):\n"
        '  File "/srv/jobs/fit.py", line 61, in <module>\n'
        "    loss = net(**batch).loss\n"
        '  File "/srv/jobs/layers.py", line 12, in forward\n'
        f"    {source}\n"
        f"    ^^^^^^^^\n{error}"
    )


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def record(**changes):
    fields = {
        "version": 1,
        "time": "2026-03-01T10:00:00Z",
        "action": "warned",
        "error": "IndexOutOfRangeError",
        "message": "token id 512 is outside the embedding table (valid: 0 to 511)",
        "op": "embedding",
        "value": 512,
        "module": "model.embed_tokens",
        "call_site": "fit.py:61 in main",
        "step": 40,
        "rank": 1,
        "cause": "'[PAD]' was added without a resize",
        "fix": "model.resize_token_embeddings(len(tokenizer))",
        "dataset_rows": [77],
        "context": None,
    }
    return json.dumps(fields | changes) + "\n"


def explained(log):
    return explain(io.BytesIO(log.encode() if isinstance(log, str) else log))
