"""`safeops scan`: find the rows of a dataset on disk that would fault in a model."""

import argparse
import json
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from safeops.diagnosis.text import printable

if TYPE_CHECKING:
    from safeops.scanning.limits import Limits
    from safeops.scanning.report import Report

_EPILOG = """\
The data must be tokenized. Only the model's config and tokenizer are fetched,
and no code that comes with them runs. Rows are numbered from 0.

exit status: 0 no row would fault, 1 some would, 2 the data or model cannot be read

examples:
  safeops scan train.jsonl --model gpt2
  safeops scan tokenized/ --model ./checkpoint-500 --split train --json
  safeops scan reviews.parquet --model roberta-base --num-labels 5"""


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{printable(text)}' is not a whole number above 0")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add = parser.add_argument
    add("data", metavar="DATA", help="a save_to_disk folder, or a Parquet, Arrow or JSON Lines file, folder or pattern")
    add("--model", required=True, metavar="NAME", help="a model's name on the Hub, its folder, or its config.json")
    add("--tokenizer", metavar="NAME", help="the tokenizer that made the data (default: the model's own, if any)")
    add("--split", metavar="NAME", help="scan only this split of a saved DatasetDict (default: all)")
    add("--num-labels", type=_count, metavar="N", help="the model will be loaded as a classifier with N labels")
    add("--json", action="store_true", help="print the report as one JSON object")


def main(options: argparse.Namespace) -> int:
    try:
        reports = _scan(options)
    except ImportError as error:
        print(f"safeops scan: {error}; pip install 'safeops[scan]' brings what it needs", file=sys.stderr)
        return 2
    except (OSError, TypeError, ValueError) as error:
        print(f"safeops scan: {printable(str(error))}", file=sys.stderr)
        return 2
    if options.json:
        splits = {split: report.to_dict() for split, report in reports.items()}
        print(json.dumps(splits.get(None) or {"splits": splits}))
    else:
        titles = {split: "" if split is None else f"[{printable(split)}] " for split in reports}
        print("\n\n".join(f"{titles[split]}{report}" for split, report in reports.items()))
    return int(any(report.rows for report in reports.values()))


def _scan(options: argparse.Namespace) -> "dict[str | None, Report]":
    from safeops.scanning.files import open_splits

    try:
        sources = open_splits(options.data)
    except (KeyError, OSError, ValueError) as error:
        raise ValueError(f"{options.data}: {error}") from error
    if options.split is not None:
        if options.split not in sources:
            has = "it has no splits" if None in sources else f"its splits are {', '.join(map(str, sources))}"
            raise ValueError(f"{options.data} has no split '{options.split}': {has}")
        sources = {None: sources[options.split]}

    from safeops.scanning.scanner import scan

    limits, tokenizer = _limits(options), _tokenizer(options)
    try:
        reports = {split: scan(source, limits, tokenizer=tokenizer) for split, source in sources.items()}
    except (OSError, ValueError) as error:
        raise ValueError(f"{options.data}: {error}") from error
    if not any(report.scanned for report in reports.values()):
        raise ValueError(f"{options.data}: it holds no rows")
    return reports


def _limits(options: argparse.Namespace) -> "Limits":
    from safeops.scanning.heads import classes_of
    from safeops.scanning.limits import Head
    from safeops.scanning.models import limits_of

    limits = limits_of(options.model)
    if options.num_labels is None:
        return limits
    limits.config.num_labels = options.num_labels
    return replace(limits, head=Head(classes=classes_of(limits.config)))


def _tokenizer(options: argparse.Namespace) -> Any:
    from transformers import AutoTokenizer

    from safeops.scanning.models import quiet_transformers

    try:
        with quiet_transformers():
            tokenizer = AutoTokenizer.from_pretrained(options.tokenizer or options.model, trust_remote_code=False)
        # Without tokenizer files, transformers makes up one that has little but its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise FileNotFoundError("there are no tokenizer files")
    except Exception as error:  # Each tokenizer library has errors of its own.
        if options.tokenizer:
            raise ValueError(f"cannot load the tokenizer '{options.tokenizer}': {error}") from error
        return None
    return tokenizer
