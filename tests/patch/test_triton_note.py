import subprocess
import sys
import traceback
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed, ShortenTraceback
from torch._inductor.exc import InductorError
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import safeops
from safeops.patch import triton_note


@pytest.fixture
def installed():
    with safeops.patch_torch():
        yield
    torch._dynamo.reset()


def load_oversized_kernel(*_):
    """Inductor's own loading code, given a kernel that is refused as a card refuses it."""

    def refuse():
        raise torch.OutOfMemoryError("out of resource: triton_tem_fused_0 Required: 107008 Hardware limit:101376")

    tuner = CachingAutotuner.__new__(CachingAutotuner)
    tuner.compile_results = [SimpleNamespace(make_launcher=refuse, config=SimpleNamespace(num_stages=1, kwargs={}))]
    tuner.launchers, tuner.triton_meta, tuner.inductor_meta = [], {"device": None}, {}
    tuner.device_props = SimpleNamespace(index=None, type="cpu")
    tuner.get_device_interface = lambda: None
    tuner._make_launchers()


def shown(error):
    return "".join(traceback.format_exception_only(error))


def test_the_note_is_on_the_error_that_torch_compile_raises(installed):
    with (
        torch._inductor.config.patch(post_grad_custom_post_pass=load_oversized_kernel, force_disable_caches=True),
        pytest.raises(InductorError, match="No valid triton configs") as caught,
    ):
        torch.compile(lambda x: x + 1)(torch.ones(2))
    assert shown(caught.value).count("shared memory per block") == 1
    assert '"BLOCK_M": 32' in shown(caught.value)


def test_the_note_is_on_the_error_of_another_backend(installed):
    with pytest.raises(BackendCompilerFailed) as caught:
        torch.compile(lambda x: x + 1, backend=load_oversized_kernel)(torch.ones(2))
    assert shown(caught.value).count("kernel_options") == 1


def test_the_note_is_on_a_kernel_that_fails_to_load_outside_compilation(installed):
    with pytest.raises(RuntimeError) as caught:
        load_oversized_kernel()
    assert "sdpa" in shown(caught.value)


def test_a_kernel_launched_directly_gets_its_own_advice(installed):
    errors = pytest.importorskip("triton.runtime.errors")
    text = shown(errors.OutOfResources(131072, 101376, "shared memory"))
    assert ("shared memory per block" in text) == (sys.version_info >= (3, 11))
    assert "flex_attention" not in text


def test_without_notes_the_message_is_extended_once(installed, monkeypatch):
    monkeypatch.setattr(triton_note, "sys", SimpleNamespace(version_info=(3, 10)))
    with pytest.raises(RuntimeError) as caught:
        load_oversized_kernel()
    assert str(InductorError(caught.value, None)).count("kernel_options") == 1


def test_other_failures_are_left_alone(installed):
    assert "safeops" not in shown(InductorError(RuntimeError("CUDA out of memory"), None))


def test_undo_restores_stock():
    stock = ShortenTraceback.__init__, CachingAutotuner._make_launchers
    triton_note.install()()
    assert stock == (ShortenTraceback.__init__, CachingAutotuner._make_launchers)


def test_installing_imports_no_compiler():
    code = "import sys, safeops; safeops.patch_torch(); assert not {'torch._inductor', 'triton'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
