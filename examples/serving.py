"""Threads serve batches from one model. One request is bad: it alone fails, and its batch is run again without it."""

from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import safeops

safeops.patch_transformers()
safeops.configure(timing="deferred")  # What a GPU gives by default.

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=100, pad_token_id=0, **sizes))
model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def serve(requests: dict[str, list[int]]) -> dict[str, str]:
    if not requests:
        return {}
    names, prompts = list(requests), torch.tensor(list(requests.values()), device=model.device)
    try:
        outputs = model.generate(prompts, max_new_tokens=4, num_beams=2)
    except safeops.SafeOpsError as error:
        bad = names if error.rows is None else [names[row] for row in error.rows]
        refused = dict.fromkeys(bad, f"400 {str(error).splitlines()[0]}")
        return refused | serve({name: ids for name, ids in requests.items() if name not in refused})
    return {name: f"200 {ids}" for name, ids in zip(names, outputs.tolist(), strict=True)}


batches = [
    {"a": [5, 6, 7], "b": [8, 9, 10]},
    {"c": [11, 12, 13], "d": [14, 4242, 16], "e": [17, 18, 19]},
    {"f": [20, 21, 22]},
]
with ThreadPoolExecutor(len(batches)) as pool:
    for replies in pool.map(serve, batches):
        for name, reply in sorted(replies.items()):
            print(name, reply)
