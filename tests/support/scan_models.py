"""Tiny stock models, and the oracle for a scan: really running one on each row."""

from functools import cache

import torch
import transformers

import safeops

VOCABULARY = 40
POSITIONS = 12

_SHARED = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_IDS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_TWO_STACKS = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
_FAMILIES = {
    "bart": _TWO_STACKS | {"decoder_start_token_id": 2},
    "gptj": {"rotary_dim": 4},
    "llama": {"intermediate_size": 8},
    "m2m_100": _TWO_STACKS | {"decoder_start_token_id": 2},
    "marian": _TWO_STACKS | {"decoder_start_token_id": 1},
    "t5": {"d_kv": 4, "d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": 1},
}


def tiny_config(name, **changes):
    config_class = getattr(transformers, name).config_class
    fields = _SHARED | _IDS | {"max_position_embeddings": POSITIONS} | _FAMILIES.get(config_class.model_type, {})
    fields = {config_class.attribute_map.get(field, field): value for field, value in (fields | changes).items()}
    return config_class(**fields)


def tiny_model(name, **changes):
    torch.manual_seed(0)
    return getattr(transformers, name)(tiny_config(name, **changes)).eval()


shared_model = cache(tiny_model)  # For tests that leave the model as it is.


def rows_that_raise(model, rows):
    def raises(row):
        try:
            with torch.no_grad():
                model(**{name: torch.tensor([cell]) for name, cell in row.items()})
        except (IndexError, RuntimeError):
            return True
        return False

    return [number for number, row in enumerate(rows) if raises(row)]


def scanned_rows(dataset, model):
    return safeops.scan(dataset, model, progress=False).rows


def word_tokenizer():
    """One word for each row of the table."""
    from tokenizers import Tokenizer, models

    words = models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
