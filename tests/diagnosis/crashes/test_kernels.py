# ruff: noqa: E501
import pytest

from support.crash_logs import assertion, explained, traceback

OUTSIDE = ' && "index out of bounds"'
ASSERTIONS = [
    ("embedding", "Indexing.cu:1553: indexSelectSmallIndex:", "srcIndex < srcSelectDimSize"),
    ("index_select", "Indexing.cu:1146:", "srcIndex < srcSelectDimSize"),
    ("gather", "IndexKernelUtils.cu:16: vectorized_gather_kernel:", "ind >=0 && ind < ind_dim_size"),
    ("embedding_bag", "EmbeddingBag.cu:57: EmbeddingBag_updateOutputKernel_sum_mean:", "end >= begin"),
    ("embedding_bag", "EmbeddingBag.cu:90: EmbeddingBag_updateOutputKernel_max:", "input[emb] < numRows"),
    ("nll_loss", "Loss.cu:245: nll_loss_forward_reduce_cuda_kernel_2d:", "t >= 0 && t < n_classes"),
    ("nll_loss", "Loss.cu:180:", "cur_target >= 0 && cur_target < n_classes"),
    ("cross_entropy", "NLLLoss2d.cu:103: nll_loss2d_forward_kernel:", "t >= 0 && t < n_classes"),
    ("multi_margin_loss", "MultiMarginLoss.cu:38: MultiMarginLoss_forward_kernel:", "target_k >= 0 && target_k < dim"),
    ("binary_cross_entropy", "Loss.cu:94: operator():", "input_val >= zero && input_val <= one"),
    ("binary_cross_entropy", "Loss.cu:95: operator():", "target_val >= zero && target_val <= one"),
    (
        "multinomial",
        "TensorCompare.cu:110: _assert_async_cuda_kernel:",
        "probability tensor contains either `inf`, `nan` or element < 0",
    ),
    ("multinomial", "TensorCompare.cu:110:", "input[0] != 0"),
    ("multinomial", "MultinomialKernel.cu:214: sampleMultinomialOnce:", "sum > accZero"),
    ("_assert_async", "TensorCompare.cu:109: _assert_async_cuda_kernel:", "the router gave NaN"),
    ("bernoulli", "DistributionTemplates.h:625: operator():", "0 <= p4 && p4 <= 1"),
    ("poisson", "Distributions.cu:45: operator():", "lambda >= 0"),
    ("masked_scatter", "IndexKernel.cu:400: masked_scatter_size_check:", "totalElements <= srcSize"),
    ("repeat_interleave", "Repeat.cu:30: compute_cuda_kernel:", "repeat >= 0"),
    ("repeat_interleave", "Repeat.cu:20: compute_cuda_kernel:", "result_size == cumsum_ptr[size - 1]"),
    ("grouped_mm", "GroupMMCommon.cuh:55: prepare_grouped_gemm_data:", "delta >=0"),
    ("max_unpool2d", "MaxUnpooling.cu:47: max_unpooling2d_forward_kernel:", "maxind >= 0 && maxind < outputImageSize"),
    ("index_copy", "IndexKernel.cu:175: operator():", 'idx >= 0 && idx < self_dim_size && "index_copy_(): index"'),
    ("index_fill", "IndexKernel.cu:140: operator():", "idx >= -self_dim_size && idx < self_dim_size" + OUTSIDE),
    ("index_add", "Indexing.cu:980: indexFuncLargeIndex:", "dstIndex < dstAddDimSize"),
    ("take", "IndexKernel.cu:330: operator():", 'idx < numel && idx >= -numel && "cuda_take_put_kernel() index"'),
    ("scatter_add", "ScatterGatherKernel.cu:163: operator():", "idx_dim >= 0 && idx_dim < index_size" + OUTSIDE),
    ("one_hot", "ScatterGatherKernel.cu:367: operator():", "idx_dim >= 0 && idx_dim < index_size" + OUTSIDE),
    ("index", "IndexKernel.cu:111: operator():", "-sizes[i] <= index && index < sizes[i]" + OUTSIDE),
    ("index_put", "IndexKernel.cu:92: operator():", "index >= -sizes[i] && index < sizes[i]" + OUTSIDE),
]


@pytest.mark.parametrize(("op", "place", "condition"), ASSERTIONS)
def test_each_assertion_names_its_op_and_likely_causes(op, place, condition):
    result = explained(assertion(place, condition) + traceback())
    assert result.kind == "device_assert"
    assert op in result.ops
    assert result.causes
    assert result.details["assertions"][0]["condition"] == condition


@pytest.mark.parametrize(
    ("op", "line"),
    [
        ("embedding", "hip/Indexing.hip:1292: indexSelectLargeIndex: Device-side assertion `srcIndex < srcSelectDimSize' failed."),
        ("embedding", r"C:\w\cuda\Indexing.cu:1146: block: [1,0,0], thread: [4,0,0] Assertion `srcIndex < srcSelectDimSize` failed."),
        ("embedding", "Assertion srcIndex &lt; srcSelectDimSize failed."),
        ("nll_loss", "Loss.cu:245: nll_loss_forward_reduce_cuda_kernel_2d: block: [0,0,0], thread: [0,0,0] Assertion `t >="),
        ("index", "/tmp/torchinductor_root/c4.py:30: unknown: block: [2,0,0], thread: [8,0,0] Assertion `index out of bounds: 0 <= tmp4 < 512` failed."),
        ("repeat_interleave", "[CUDA_KERNEL_ASSERT] /p/Repeat.cu:20: compute_cuda_kernel: block: [0,0,0], thread: [0,0,0]: Assertion failed: `result_size == cumsum_ptr[size - 1]`: Invalid input!"),
        ("gather", "THCTensorScatterGather.cu:97: void THCudaTensor_gatherKernel(TensorInfo<Real>, int) [with Real = float]: block: [4,0,0], thread: [0,0,0] Assertion `indexValue >= 0` failed."),
    ],
)  # fmt: skip
def test_other_platforms_versions_and_fragments_are_recognised(op, line):
    assert op in explained(line).ops


def test_an_unknown_kernel_is_named_and_no_op_is_guessed():
    result = explained(assertion("paged.cu:8: void attend<64>(int *):", 'page < pages && "index out of bounds"'))
    assert (result.kind, result.ops) == ("device_assert", [])
    assert "attend in paged.cu:8" in str(result)


def test_an_assertion_on_the_host_is_not_a_device_assert():
    assert explained("python: pool.cpp:31: void grow(): Assertion `size > 0' failed.\nAssertionError").kind == "unknown"


def test_the_first_kernel_to_assert_leads():
    result = explained(assertion(lines=900) + assertion("Loss.cu:245:", "t >= 0 && t < n_classes"))
    assert result.ops == ["embedding", "index_select", "nll_loss", "cross_entropy"]
    assert [each["lines"] for each in result.details["assertions"]] == [900, 3]
