"""Tiny real transformers models."""

import pytest
import torch
import transformers

VOCAB = 64
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}

needs_transformers_5 = pytest.mark.skipif(transformers.__version__ < "5", reason="needs transformers 5")


def llama(device, **changes):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | changes)).to(device).eval()


def token_ids(device, batch=2, length=6, seed=0):
    return torch.randint(3, VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed)).to(device)


def with_entry(tensor, position, value):
    changed = tensor.clone()
    changed[position] = value
    return changed
