"""The flags that describe a workload, which `size` and `tune` share."""

import argparse
import re

from instinct_serve.cli.parser import positive_float, positive_int

_FACTORS = {"": 1, "k": 1000, "K": 1024}


def add_workload_arguments(parser: argparse.ArgumentParser, concurrency: int | None = None) -> None:
    """With no default `concurrency`, that flag is required. The latency target is `options.max_tpot_ms`, or None."""
    add = parser.add_argument_group("workload").add_argument
    at_once = "requests at once" + (f" (default: {concurrency})" if concurrency else "")
    add("--concurrency", type=_count, default=concurrency, required=not concurrency, metavar="N", help=at_once)
    add("--input-len", type=_count, default=1024, metavar="N", help="tokens in each prompt (default: 1024)")
    add("--output-len", type=_count, default=1024, metavar="N", help="tokens in each answer (default: 1024)")
    add("--max-tpot-ms", type=_ms, metavar="N", help="the most ms for each output token; 33 is 30 tokens a second")


def _count(text: str) -> int:
    """As for --max-model-len, 8k is 8,000 and 8K is 8,192."""
    found = re.fullmatch(r"([1-9][0-9]{0,8})([kK]?)", re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", text.strip()))
    return int(found[1]) * _FACTORS[found[2]] if found else positive_int(text)


def _ms(text: str) -> float:
    return positive_float(text.strip().removesuffix("ms").strip())
