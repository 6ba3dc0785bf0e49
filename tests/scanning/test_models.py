"""A scan names exactly the rows on which the stock model raises."""

import copy

import peft
import pytest
import torch
import transformers
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

import safeops
from support.scan_models import (
    POSITIONS,
    VOCABULARY,
    rows_that_raise,
    scanned_rows,
    shared_model,
    tiny_config,
    tiny_model,
)

LANGUAGE_MODELS = [
    "BartForCausalLM",
    "BertForMaskedLM",
    "BioGptForCausalLM",
    "BloomForCausalLM",
    "DebertaV2ForMaskedLM",
    "DistilBertForMaskedLM",
    "GPT2LMHeadModel",
    "GPTJForCausalLM",
    "LlamaForCausalLM",
    "OPTForCausalLM",
    "RobertaForMaskedLM",
    "XGLMForCausalLM",
]
SEQ2SEQ = [
    "BartForConditionalGeneration",
    "M2M100ForConditionalGeneration",
    "MarianMTModel",
    "T5ForConditionalGeneration",
]
EDGES = (-100, -1, VOCABULARY - 1, VOCABULARY)
LENGTHS = (*range(POSITIONS - 3, POSITIONS + 4), 3 * POSITIONS)


def varied(column, values, base=5, **others):
    """Rows of four tokens with each value in each place of one column."""
    cells = [[value if place == at else base for place in range(4)] for value in values for at in (0, 2, 3)]
    return [{"input_ids": [5] * 4, **others, column: cell} for cell in cells]


def assert_agrees(model, rows, *forms):
    expected = rows_that_raise(model, rows)
    assert 0 < len(expected) < len(rows)
    for form in (model, *forms):
        assert scanned_rows(rows, form) == expected


def config_naming(model):
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    return config


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_ids_lengths_and_labels_of_language_models(name):
    model = shared_model(name)
    rows = varied("input_ids", EDGES) + varied("labels", EDGES) + [{"input_ids": [5] * length} for length in LENGTHS]
    for real in (4, POSITIONS - 2, POSITIONS, POSITIONS + 1):
        rows.append({"input_ids": [1] * 9 + [5] * real, "attention_mask": [0] * 9 + [1] * real})
    assert_agrees(model, rows, config_naming(model))


@pytest.mark.parametrize(
    "name", ["BertForMaskedLM", "GPT2LMHeadModel", "LlamaForCausalLM", "T5ForConditionalGeneration"]
)
def test_config_without_architectures_stands_for_its_language_model(name):
    assert_agrees(shared_model(name), varied("labels", EDGES), tiny_config(name), tiny_config(name).to_dict())


@pytest.mark.parametrize("name", ["BertModel", "GPT2Model", "LlamaModel", "OPTModel", "RobertaModel"])
def test_given_position_ids_replace_the_length(name):
    rows = varied("position_ids", (-1, POSITIONS - 1, POSITIONS, POSITIONS + 2)) + varied("input_ids", EDGES)
    rows.append({"input_ids": [5] * 20, "position_ids": [*range(10)] * 2, "token_type_ids": [0] * 20})
    if name in ("LlamaModel", "OPTModel"):
        del rows[-1]["token_type_ids"]
    assert_agrees(shared_model(name), rows)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("BertModel", {}),
        ("RobertaModel", {"type_vocab_size": 1}),
        ("DebertaV2Model", {"type_vocab_size": 0, "position_biased_input": False}),
        ("GPT2Model", {}),
    ],
)
def test_token_types_are_checked_against_the_table_that_reads_them(name, changes):
    model = tiny_model(name, **changes)
    rows = varied("token_type_ids", (-1, 1, 2, VOCABULARY), base=0) + varied("input_ids", EDGES)
    assert_agrees(model, [*rows, {"input_ids": [5] * 30}], model.config)


@pytest.mark.parametrize("name", SEQ2SEQ)
def test_seq2seq_labels_are_also_decoder_inputs(name):
    model = shared_model(name)
    rows = varied("labels", EDGES) + varied("decoder_input_ids", EDGES, labels=[6] * 4)
    rows += [{"input_ids": [5] * 4, "labels": [6] * length} for length in LENGTHS]
    rows += [{"input_ids": [5] * length, "labels": [6] * 4} for length in LENGTHS]
    assert_agrees(model, rows, model.config)


def test_decoder_start_outside_the_table_fails_rows_that_need_it():
    model = tiny_model("BartForConditionalGeneration", decoder_start_token_id=100)
    row = {"input_ids": [5, 2], "labels": [6, 2]}
    assert_agrees(model, [row, row | {"decoder_input_ids": [2, 6]}])
    assert "decoder_start_token_id" in safeops.scan([row], model).findings[0].cause


def test_encoder_and_decoder_have_tables_of_their_own():
    halves = tiny_config("BertModel"), tiny_config("GPT2LMHeadModel", vocab_size=20, max_position_embeddings=6)
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*halves)
    config.decoder_start_token_id, config.pad_token_id = 0, 1
    rows = varied("input_ids", (30, 40), labels=[5] * 4) + varied("labels", (19, 20))
    rows += [{"input_ids": [5] * 8, "labels": [5] * length} for length in (6, 7)]
    assert_agrees(transformers.EncoderDecoderModel(config).eval(), rows, config)


def test_vision_tower_positions_do_not_limit_the_text():
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_config("LlamaModel"))
    rows = varied("input_ids", EDGES) + varied("labels", EDGES) + [{"input_ids": [5] * 30}]
    assert_agrees(transformers.LlavaForConditionalGeneration(config).eval(), rows, config)


@pytest.mark.parametrize("family", ["Bert", "DebertaV2", "Llama"])
def test_class_labels(family):
    model = tiny_model(f"{family}ForSequenceClassification", num_labels=3, pooler_hidden_size=16)
    rows = [{"input_ids": [5, 6], "labels": label} for label in (0, -100, -1, 2, 3, 39)]
    assert_agrees(model, rows, config_naming(model))


def test_token_classes_are_read_from_the_first_place():
    model = tiny_model("BertForTokenClassification", num_labels=7)
    assert_agrees(model, varied("labels", (-100, -1, 6, 7)), config_naming(model), model.config)


def test_shifted_labels_replace_the_labels():
    rows = varied("shift_labels", EDGES, labels=[VOCABULARY] * 4) + varied("labels", EDGES)
    assert_agrees(shared_model("LlamaForCausalLM"), rows)


def test_sentence_pair_labels_have_two_classes():
    assert_agrees(
        shared_model("BertForPreTraining"),
        [{"input_ids": [5], "labels": [5], "next_sentence_label": label} for label in (0, 1, 2)],
    )


def test_one_float_does_not_hide_bad_token_labels():
    rows = [{"input_ids": [5, 5], "labels": [5, label]} for label in (float("nan"), VOCABULARY)]
    report = safeops.scan(rows, shared_model("LlamaForCausalLM"))
    assert report.rows == [1]
    assert "floats (as in row 0)" in report.notes[0]


def test_two_tower_config_gives_its_text_tables():
    rows = [{"input_ids": ids} for ids in ([5] * 77, [5] * 78, [49407], [49408])]
    assert scanned_rows(rows, transformers.CLIPConfig()) == [1, 3]


def test_label_of_a_multiple_choice_row_picks_one_of_its_sequences():
    model = shared_model("BertForMultipleChoice")
    rows = [{"input_ids": [[5, 6]] * choices, "labels": label} for choices in (2, 4) for label in (1, 3, 4)]
    rows.append({"input_ids": [[5, 6], [5, VOCABULARY]], "labels": 0})
    assert_agrees(model, rows, model.config)
    assert scanned_rows(Dataset.from_list(rows), model) == rows_that_raise(model, rows)


@pytest.mark.parametrize(
    ("changes", "labels"),
    [
        ({"num_labels": 1}, [7, -3]),
        ({"num_labels": 1}, [0.5, 9.0]),
        ({"num_labels": 2}, [[0.0, 5.0], [1.0, 1.0]]),
        ({"num_labels": 2, "problem_type": "regression"}, [[3, 5], [-1, 1]]),
        ({"num_labels": 2}, [7, 0.5]),
    ],
)
def test_regression_and_multi_label_targets_never_fault(changes, labels):
    rows = [{"input_ids": [5], "labels": label} for label in labels]
    model = tiny_model("BertForSequenceClassification", **changes)
    assert scanned_rows(rows, model) == scanned_rows(Dataset.from_list(rows), model.config) == []


def test_resized_table_counts_rather_than_a_stale_config():
    model = tiny_model("GPT2LMHeadModel")
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    model.transformer.wpe = torch.nn.Embedding(POSITIONS + 1, 16)
    rows = varied("input_ids", (VOCABULARY + 1, VOCABULARY + 2)) + [{"input_ids": [5] * n} for n in LENGTHS]
    assert scanned_rows(rows, model) == [3, 4, 5, 11, 12, 13]


@pytest.mark.parametrize(
    "settings",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "embed_tokens", "lm_head"]),
        peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["embed_tokens", "embed_positions"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters(settings):
    model = peft.get_peft_model(tiny_model("OPTForCausalLM"), settings).eval()
    rows = varied("input_ids", EDGES) + varied("labels", EDGES) + [{"input_ids": [5] * n} for n in LENGTHS]
    assert_agrees(model, [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows])


def test_wrappers_and_value_heads_are_seen_through():
    model = shared_model("GPT2LMHeadModel")
    valued = torch.nn.ModuleDict({"v_head": torch.nn.Linear(16, 1), "pretrained_model": model})
    rows = varied("labels", EDGES) + [{"input_ids": [5] * n} for n in LENGTHS]
    assert_agrees(model, rows, valued, torch.nn.DataParallel(valued), torch.compile(model, backend="eager"))


def test_plain_torch_model_gives_its_tables():
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pos_emb = torch.nn.Embedding(POSITIONS, 4)
            self.embed = torch.nn.Embedding(VOCABULARY, 4)

        def forward(self, input_ids):
            return self.embed(input_ids) + self.pos_emb(torch.arange(input_ids.shape[1]))

    assert_agrees(Plain(), varied("input_ids", EDGES) + [{"input_ids": [5] * n} for n in LENGTHS])


def test_full_size_config_needs_no_weights_and_is_left_unchanged():
    config = transformers.LlamaConfig(hidden_size=16384, intermediate_size=53248, num_hidden_layers=4)
    before = config.to_dict()
    assert scanned_rows([{"input_ids": [31999]}, {"input_ids": [32000]}], config) == [1]
    assert config.to_dict() == before


def test_config_of_unknown_code_is_read_by_its_numbers_and_says_so():
    report = safeops.scan([{"input_ids": [9]}, {"input_ids": [10]}], {"model_type": "homemade", "vocab_size": 10})
    assert report.rows == [1]
    assert "lengths were not checked" in report.notes[0]


@pytest.mark.parametrize("model", [None, 3, torch.nn.Linear(2, 2)])
def test_what_is_no_model_is_refused(model):
    with pytest.raises(TypeError, match=type(model).__name__):
        safeops.scan([{"input_ids": [1]}], model)


@st.composite
def random_row(draw):
    length = draw(st.integers(2, POSITIONS + 3))
    common = st.sampled_from([1, 1, 5, 6, VOCABULARY - 1])
    row = {name: draw(st.lists(common, min_size=length, max_size=length)) for name in ("input_ids", "labels")}
    row["attention_mask"] = [int(token != 1) for token in row["input_ids"]]
    if name := draw(st.sampled_from([None, "input_ids", "labels"])):
        row[name][draw(st.integers(0, length - 1))] = draw(st.sampled_from([*EDGES, 2**40]))
    return row


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "OPTForCausalLM", "RobertaForMaskedLM", SEQ2SEQ[0]])
@settings(max_examples=25, derandomize=True, deadline=None)
@given(rows=st.lists(random_row(), min_size=1, max_size=6))
def test_random_rows(name, rows):
    model = shared_model(name)
    assert scanned_rows(rows, model) == scanned_rows(Dataset.from_list(rows), model) == rows_that_raise(model, rows)
