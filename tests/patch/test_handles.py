import copy
import inspect
import pickle
import warnings

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from transformers import modeling_flash_attention_utils

import safeops
from safeops.patch import libraries
from support.models import llama, token_ids, with_entry
from support.processes import run_python
from support.tensors import caught

HOLDERS = [
    torch.Tensor,
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.amp.GradScaler,
    torch.serialization,
    transformers.PreTrainedModel,
    transformers.GenerationMixin,
    transformers.Trainer,
    modeling_flash_attention_utils,
]


def state():
    kernels = [torch._C._dispatch_dump(name) for name in ("aten::embedding", "aten::one_hot", "aten::index.Tensor")]
    return [{name: id(value) for name, value in vars(holder).items()} for holder in HOLDERS], kernels


def is_guarded():
    with pytest.raises(IndexError) as raised, torch.no_grad():
        F.embedding(torch.tensor([5]), torch.ones(2, 2))
    return isinstance(raised.value, safeops.SafeOpsError)


@pytest.mark.filterwarnings("error")
def test_undo_restores_stock_exactly_once_every_handle_is_undone():
    safeops.patch_transformers().undo()  # Whatever it imports.
    before = state()
    first, second = safeops.patch_transformers(), safeops.patch_transformers()
    patched = state()
    with safeops.patch_torch():
        assert state() == patched != before
    first.undo()
    first.undo()
    assert is_guarded()
    second.undo()
    assert not is_guarded()
    assert state() == before


def test_signatures_that_transformers_inspects_are_kept():
    model = llama("cpu")
    before = [inspect.signature(method) for method in (model.forward, model.generate, model.save_pretrained)]
    with safeops.patch_transformers():
        assert [
            inspect.signature(method) for method in (model.forward, model.generate, model.save_pretrained)
        ] == before


def test_a_patched_model_copies_and_pickles_without_a_trace_of_safeops(device, patched):
    model = llama(device)
    model(token_ids(device), labels=token_ids(device)).loss.backward()
    assert b"safeops" not in pickle.dumps(copy.deepcopy(model))


def test_a_checkpoint_loads_without_safeops_and_the_patch_needs_no_earlier_import(tmp_path):
    run_python(
        f"""
        import sys, safeops
        assert "torch" not in sys.modules
        safeops.patch_transformers()
        import torch
        assert not torch.cuda.is_initialized() and not {{"transformers", "torch._dynamo"}} & set(sys.modules)
        from support.models import llama, token_ids
        model = llama("cpu")
        torch.save(model(token_ids("cpu")).logits, {str(tmp_path / "logits.pt")!r})
        model.save_pretrained({str(tmp_path)!r})
        try:
            model.generate(token_ids("cpu") + 64, num_beams=2, max_new_tokens=1)
        except safeops.IndexOutOfRangeError as error:
            assert error.rows == [0, 1]
        else:
            sys.exit("no error")
        """
    )
    assert not any(b"safeops" in file.read_bytes() for file in tmp_path.iterdir())
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(model(token_ids("cpu")).logits, torch.load(tmp_path / "logits.pt"))


@pytest.mark.parametrize("save", ["save_pretrained", "torch", "safetensors", "imported before the patch"])
def test_saving_is_a_gate_and_leaves_the_old_file_whole(device, patched, deferred, tmp_path, save):
    model, file = llama(device), tmp_path / "model.safetensors"
    file.write_bytes(b"earlier")
    savers = {
        "save_pretrained": lambda: model.save_pretrained(tmp_path),
        "torch": lambda: torch.save(model.state_dict(), file),
        "safetensors": lambda: safetensors.torch.save_file(model.state_dict(), file),
        "imported before the patch": lambda: save_file(model.state_dict(), file),
    }
    model.model.embed_tokens(torch.tensor([99], device=device))
    with pytest.raises(safeops.IndexOutOfRangeError):
        savers[save]()
    assert file.read_bytes() == b"earlier"


def test_a_moved_patch_point_gets_one_warning_and_the_rest_works(monkeypatch):
    monkeypatch.delattr(modeling_flash_attention_utils, "_get_unpad_data")
    stock = modeling_flash_attention_utils._index_first_axis
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        safeops.patch_transformers().undo()
        with safeops.patch_transformers():
            assert modeling_flash_attention_utils._index_first_axis is stock
            assert caught(lambda: llama("cpu")(with_entry(token_ids("cpu"), (0, 0), 99))).value == 99
    (warning,) = warned
    assert "flash attention" in str(warning.message)
    assert "_get_unpad_data" in str(warning.message)


def test_a_module_that_is_gone_gets_a_warning_too(monkeypatch):
    gone = ("transformers.generation.elsewhere", "something that has moved", None)
    monkeypatch.setattr(libraries, "TRANSFORMERS", (*libraries.TRANSFORMERS, gone))
    with pytest.warns(RuntimeWarning, match="no longer covers something that has moved"), safeops.patch_transformers():
        assert is_guarded()


def test_tensor_subclasses_still_recognise_the_gated_methods(patched):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append({torch._C.TensorBase.to: "to", torch._C.TensorBase.item: "item"}.get(func))
            return super().__torch_function__(func, types, args, kwargs)

    watched = torch.ones(2, 1).as_subclass(Watched)
    assert type(watched[torch.tensor([1])]) is Watched
    assert watched.to(torch.float64)[0].item() == 1
    assert {"to", "item"} <= set(seen)
