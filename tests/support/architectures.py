"""Any transformers architecture, shrunk from its default config, with a padded batch that suits it."""

import inspect
import re

import torch
import transformers

VOCAB, WIDTH, IMAGE, BATCH, LENGTH = 128, 32, 32, 2, 12
FIRST_WORD = 32  # The ids below it go to special tokens.

# The first pattern that matches a whole-number field of the default config gives its new value.
_SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?|n_words": VOCAB,
    r"(qk_(rope|nope)_head|rotary)_dim": 8,
    r"mamba_d_ssm": 2 * WIDTH,
    r"(\w+_)?head_(dim|size)|d_kv|d_head|kv_channels|dim_head": 16,
    r"(\w+_)?hidden_(size|dim)(_per_layer_input)?|(\w+_)?embed(ding)?_(dim|size)|d_model|n_embd|dim|emb_dim": WIDTH,
    r"(\w+_)?(intermediate|ffn|mlp|ff|feed_forward)_(hidden_)?(size|dim)(_mlp)?|d_ff|dff|n_inner|d_inner": WIDTH,
    r"\w+_lora_rank|projection_dim|word_embed_proj_dim|\w+_state(_size)?|\w*chunk_size": 16,
    r"(\w+_)?(n|num|attention)_(\w+_)?heads?": 2,
    r"(num_hidden|num|n|(num_)?(en|de)coder)_layers?|depth": 2,
    r"num_experts_per_tok|(moe_)?top_?k(_experts)?|moe_k|num_selected_experts": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|first_k_dense_replace|n_shared_experts|mamba_n_groups": 1,
    r"max_position_embeddings|n_positions": 64,
    r"sliding_window": 8,
    r"image_size": IMAGE,
    r"patch_size": 16,
}
# Fields that a default config may leave for the checkpoint to give.
_UNSET = (
    r"head_dim|vocab_size|num_key_value_heads|num_experts(_per_tok)?|n_(routed|shared)_experts|moe_intermediate_size"
)
# Fields that a config works out again from the others.
_DERIVED = r"qk_head_dim|out_(features|indices)|stage_names|mamba_d_head|per_layer_config"


def _two_layers(config):
    """The first layer, and the first of another kind."""
    kinds = getattr(config, "layer_types", None) or ()
    return 0, next((layer for layer, kind in enumerate(kinds) if kind != kinds[0]), 1)


def _shrunk_value(config, name, value, special_ids):
    if re.fullmatch(r"\w+_token_(id|index)|pad_index", name):
        if isinstance(value, int) and value >= 3:
            return special_ids.setdefault(value, 3 + len(special_ids))
        return 0 if value is None and name == "pad_token_id" else 2 if isinstance(value, list) else value
    if (type(value) is int and value > 0) or (value is None and re.fullmatch(_UNSET, name)):
        return next((size for names, size in _SIZES.items() if re.fullmatch(names, name)), value)
    if isinstance(value, list | tuple) and 4 < len(value) == getattr(config, "num_hidden_layers", None):
        return [_shrunk_value(config, name, value[layer], special_ids) for layer in _two_layers(config)]
    return value


def _shrunk(config, special_ids, changes):
    fields = {"decoder_start_token_id": 0} if getattr(config, "is_encoder_decoder", False) else {}
    for name in getattr(config, "__dataclass_fields__", None) or inspect.signature(type(config)).parameters:
        value = vars(config).get(config.attribute_map.get(name, name), vars(config).get(name, ...))
        if isinstance(value, transformers.PretrainedConfig):
            fields[name] = _shrunk(value, special_ids, changes.get(name, {}))
        elif value is not ... and not re.fullmatch(_DERIVED, name):
            small = _shrunk_value(config, name, value, special_ids)
            fields[name] = fields.get(name) if small is None else small
    own = {name: value for name, value in changes.items() if not hasattr(fields.get(name), "model_type")}
    shrunk = type(config)(**fields | own)
    for name, value in fields.items():  # transformers 4 may take a part only as a dict.
        if isinstance(value, transformers.PretrainedConfig) and name not in vars(shrunk):
            setattr(shrunk, name, value)
    if hasattr(getattr(shrunk, "vision_config", None), "spatial_merge_size"):  # Positions have three axes.
        text = shrunk.get_text_config()
        rope = text.rope_scaling = getattr(text, "rope_scaling", None) or {"rope_type": "default"}
        pairs = int(16 * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs // 2, pairs // 4, pairs // 4]
    return shrunk


def tiny_config(model_class, **changes):
    return _shrunk(model_class.config_class(), {}, changes)


def built(model_class, config, device):
    torch.manual_seed(0)
    return model_class(config).to(device).eval()


def text_batch(model):
    """The second row is padded."""
    ids = torch.randint(FIRST_WORD, VOCAB, (BATCH, LENGTH), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[1, -3:] = 0
    batch = {"input_ids": ids, "attention_mask": mask}
    name = type(model).__name__
    if name.endswith("ForSequenceClassification"):
        if isinstance(eos := getattr(model.config, "eos_token_id", None), int):
            ids[:, -4] = eos
        return batch | {"labels": torch.tensor([1, 0])}
    if "ForQuestionAnswering" in name:
        return batch | {"start_positions": torch.tensor([1, 2]), "end_positions": torch.tensor([3, 99])}
    labels = ids % 2 if name.endswith("ForTokenClassification") else ids
    return batch | {"labels": labels.masked_fill(mask == 0, -100)}


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2))


def _pictures(vision, accepted):
    if "image_grid_thw" in accepted:
        values = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        return {"pixel_values": _noise(BATCH * 8, values), "image_grid_thw": torch.tensor([[1, 2, 4]] * BATCH)}
    size = getattr(vision, "image_size", IMAGE)
    size = size if isinstance(size, list | tuple) else (size, size)
    return {"pixel_values": _noise(BATCH, getattr(vision, "num_channels", 3), *size)}


def _with_placeholders(model, batch, pictures):
    """As many image tokens as the vision tower gives features."""
    token = model.config.image_token_id
    with torch.no_grad():
        features = model.model.get_image_features(**{name: one.to(model.device) for name, one in pictures.items()})
    features = getattr(features, "pooler_output", features)
    features = features[0] if isinstance(features[0], tuple) else features  # Extra features may follow.
    count = sum(one.numel() for one in features) // (BATCH * model.get_input_embeddings().embedding_dim)
    fills = {"input_ids": token, "attention_mask": 1, "labels": -100}
    batch = {
        name: torch.cat([one[:, :1], one.new_full((BATCH, count), fills[name]), one[:, 1:]], 1)
        for name, one in batch.items()
    }
    for name in {"mm_token_type_ids", "token_type_ids"} & inspect.signature(model.forward).parameters.keys():
        batch[name] = (batch["input_ids"] == token).long()
    return batch | pictures


def batch_for(model):
    config, accepted = model.config, inspect.signature(model.forward).parameters
    main, text = model.main_input_name, text_batch(model)
    labels = text["labels"] if model.can_generate() else torch.tensor([1, 0])
    if "pixel_values" in accepted and hasattr(config, "image_token_id") and hasattr(config, "vision_config"):
        batch = _with_placeholders(model, text, _pictures(config.vision_config, accepted))
    elif main == "pixel_values" and not hasattr(config, "vision_config"):
        batch = _pictures(config, accepted) | {"labels": labels}
    elif main == "input_values":
        ctc = type(model).__name__.endswith("CTC")
        batch = {main: _noise(BATCH, 4000), "labels": text["labels"][:, -5:] if ctc else labels}
    elif main == "input_features":
        batch = {main: _noise(BATCH, config.num_mel_bins, 2 * config.max_source_positions), "labels": labels}
    else:
        batch = text
    return {name: one.to(model.device) for name, one in batch.items()}


def outcome(model, batch):
    """The loss, logits and gradients of one step, and what the model then generates."""
    torch.manual_seed(0)
    model.zero_grad()
    output = model(**{name: one.clone() for name, one in batch.items()})
    output.loss.sum().backward()
    results = {name: one for name, one in output.items() if isinstance(one, torch.Tensor)}
    results |= {name: one.grad.clone() for name, one in model.named_parameters() if one.grad is not None}
    return results


def generated(model, batch):
    torch.manual_seed(0)
    prompt = {name: one for name, one in batch.items() if name != "labels"}
    if "attention_mask" in prompt:  # Padded on the left.
        prompt["attention_mask"] = torch.ones_like(prompt["attention_mask"])
        prompt["attention_mask"][1, 0] = 0
    return model.generate(**prompt, max_new_tokens=3, do_sample=True, top_p=0.9, repetition_penalty=1.1)
