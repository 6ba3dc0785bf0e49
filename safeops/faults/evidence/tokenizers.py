"""Finds the tokenizers in the process, and reads the text around a bad token with one."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from safeops.diagnosis.advice import quoted
from safeops.diagnosis.builders import tokenizer_facts
from safeops.diagnosis.facts import TokenizerFacts
from safeops.diagnosis.sighting import Number, Sighting
from safeops.diagnosis.text import printable
from safeops.faults.evidence.census import Census

_TOKENS_BEFORE, _TOKENS_AFTER = 12, 6
_CHARACTERS_BEFORE, _CHARACTERS_AFTER = 60, 30

_TOKENIZERS = Census()


def live_tokenizers() -> list[tuple[TokenizerFacts, Any]]:
    # There can be none before transformers has loaded their base class.
    module = sys.modules.get("transformers.tokenization_utils_base")
    base = vars(module).get("PreTrainedTokenizerBase") if module else None
    found: list[tuple[TokenizerFacts, Any]] = []
    for tokenizer in _TOKENIZERS.instances(base) if base else ():
        with suppress(Exception):  # It may be half built, or not a tokenizer of text.
            facts = tokenizer_facts(tokenizer)
            if all(facts != other for other, _ in found):
                found.append((facts, tokenizer))
    return found


def text_around(sighting: Sighting, tokenizer: Any, size: int) -> str | None:
    """Such as `'[PAD]' in "see you >>[PAD]<< [PAD]"`. `size` is one more than the tokenizer's highest id."""

    def decode(ids: Sequence[Number]) -> str:
        return str(tokenizer.decode([int(index) for index in ids if 0 <= index < size]))

    at, ids = sighting.around_at, sighting.around
    token = decode([sighting.value])
    before = decode(ids[max(0, at - _TOKENS_BEFORE) : at])
    after = decode(ids[at + 1 : at + 1 + _TOKENS_AFTER])
    if not (before or after):
        return quoted(token) if token else None
    if at > _TOKENS_BEFORE or len(before) > _CHARACTERS_BEFORE:
        before = "..." + before[-_CHARACTERS_BEFORE:]
    if len(ids) > at + 1 + _TOKENS_AFTER or len(after) > _CHARACTERS_AFTER:
        after = after[:_CHARACTERS_AFTER] + "..."
    marked = f">>{token[:_CHARACTERS_AFTER] or sighting.value}<<"
    text = " ".join(filter(None, (before.rstrip(" "), marked, after.lstrip(" "))))
    return printable(f'{quoted(token) if token else f"id {sighting.value}"} in "{text}"')
