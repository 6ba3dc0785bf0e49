"""A LoRA reward model meets a poisoned row under Trainer. safeops names the row, drops that step, and the run finishes.

Everything is tiny and random, so this runs offline in seconds:  python examples/reward_model.py
"""

import random
import tempfile
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForSequenceClassification,
    LlamaConfig,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    set_seed,
)

import safeops

safeops.patch_transformers()
safeops.configure(on_fault="skip", timing="deferred")  # On a GPU, deferred is the default.
set_seed(0)

words = ["[PAD]", "the", "a", "answer", "reply", "is", "was", "very", "quite", "helpful", "rude"]
backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}))
backend.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
config = LlamaConfig(vocab_size=len(tokenizer), pad_token_id=0, num_labels=1, **sizes)
model = get_peft_model(AutoModelForSequenceClassification.from_config(config), LoraConfig(task_type="SEQ_CLS"))

# The mistake: a token is added without resizing the table, and one row in the dataset uses it.
tokenizer.add_tokens(["<tool>"])
prompts = [" ".join(random.choices(words[1:9], k=5)) for _ in range(64)]
prompts[41] = "the answer is <tool> quite"
pairs = Dataset.from_list(
    [
        {
            "chosen_input_ids": tokenizer.encode(f"{text} helpful"),
            "rejected_input_ids": tokenizer.encode(f"{text} rude"),
        }
        for text in prompts
    ]
)
print("rows that would fault:", safeops.scan(pairs, model).rows)


def collate(rows: list[dict[str, list[int]]]) -> Any:
    ids = [row[side] for side in ("chosen_input_ids", "rejected_input_ids") for row in rows]
    return tokenizer.pad({"input_ids": ids}, return_tensors="pt")


class RewardTrainer(Trainer):  # type: ignore[misc]
    def compute_loss(self, model: Any, inputs: Any, **_: Any) -> torch.Tensor:
        chosen, rejected = model(**inputs).logits.chunk(2)
        return -torch.nn.functional.logsigmoid(chosen - rejected).mean()


with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        learning_rate=0.02,
        logging_steps=4,
        remove_unused_columns=False,
        report_to=[],
        disable_tqdm=True,
    )
    result = RewardTrainer(model, arguments, collate, pairs).train()
print(f"finished {result.global_step} steps, {result.metrics['train_dropped_steps']} dropped")
