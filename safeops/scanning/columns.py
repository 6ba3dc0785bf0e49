"""What a column is for, going by its name."""

import re
from dataclasses import dataclass
from functools import lru_cache

IGNORE_INDEX = -100

_PARTS = "input_ids|token_type_ids|position_ids|attention_mask|shift_labels|labels|label_ids|label"
_NAMED = re.compile(rf"(?:(.+?)_)??({_PARTS})(?:_(.+))?")
_SHORT = re.compile(r"(prompt|chosen|rejected|completion|response|token)_ids")
_PAIR_LABELS = ("next_sentence_label", "sentence_order_label")


@dataclass(frozen=True)
class Role:
    part: str  # The model's argument that the column becomes.
    group: str = ""  # Columns of one group go into the model together: "chosen", "decoder", or "" for the plain ones.


@lru_cache(maxsize=1024)
def role_of(name: str) -> Role | None:
    if name in _PAIR_LABELS:
        return Role("pair_label")
    if short := _SHORT.fullmatch(name):
        return Role("input_ids", short[1])
    if named := _NAMED.fullmatch(name):
        before, part, after = named.groups()
        return Role("labels" if part.startswith("label") else part, "_".join(filter(None, (before, after))))
    return None
