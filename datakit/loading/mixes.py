"""Mixes of several outputs: how they are named, which outputs may be mixed, and their shares and sizes."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

from datakit.errors import DatakitError, UsageError
from datakit.shards.output import TokenOutput, widest_tokenizer

_LONGEST_PERIOD = 1 << 30  # The most that the shares add up to. It keeps the product of two within 64 bits.


def parse_mix(entries: Sequence[str]) -> dict[str, float]:
    """Folders and their weights, from entries of the form `DIR` or `DIR=WEIGHT`. The default weight is 1."""
    mix: dict[str, float] = {}
    for entry in entries:
        folder, weight = _folder_and_weight(entry)
        if folder in mix:
            raise UsageError(f"{folder} is named twice. Name it once, as DIR=WEIGHT.")
        mix[folder] = weight
    return mix


def _folder_and_weight(entry: str) -> tuple[str, float]:
    """A folder's own name may hold an equals sign, as in `year=2024`."""
    folder, _, weight = entry.rpartition("=")
    if not folder or os.path.exists(entry):
        return entry, 1.0
    try:
        return folder, float(weight)
    except ValueError:
        return entry, 1.0


def whole_shares(weights: Sequence[float]) -> list[int]:
    """The smallest whole numbers in the proportions of `weights`: 0.75 and 0.25 give 3 and 1."""
    ratios = [Fraction(weight / max(weights)).limit_denominator(_LONGEST_PERIOD) for weight in weights]
    exact_scale = Fraction(math.lcm(*(ratio.denominator for ratio in ratios)))
    largest_scale = _LONGEST_PERIOD / sum(ratios, Fraction())
    scale = min(exact_scale, largest_scale)
    return [max(1, round(ratio * scale)) for ratio in ratios]


def token_shares(outputs: Sequence[TokenOutput], split: str, weights: Sequence[float]) -> list[float]:
    """Each output's share of the tokens. Weights count rows, so an output whose rows are fuller gets more."""
    tokens = []
    for output, weight in zip(outputs, weights, strict=True):
        shards = output.shards(split)
        tokens.append(weight * sum(shard.tokens for shard in shards) / sum(shard.rows for shard in shards))
    return [each / (sum(tokens) or 1) for each in tokens]


def check_alike(outputs: Sequence[TokenOutput]) -> TokenOutput:
    """Refuse outputs whose rows cannot be in one batch. Returns the one whose tokenizer serves for all."""
    widest = widest_tokenizer(outputs)
    for other in outputs:
        if other.manifest.seq_len != widest.manifest.seq_len:
            raise DatakitError(
                f"{widest.folder} and {other.folder} have rows of {widest.manifest.seq_len} and "
                f"{other.manifest.seq_len} tokens. Pack them with one --seq-len."
            )
    return widest


def epoch_rows(output: TokenOutput, split: str) -> int:
    """The rows in one epoch. With --draws an epoch is one draw, and draws differ in size, so this is their mean."""
    sizes = draw_sizes(output, split)
    return round(sum(sizes) / len(sizes))


def draw_sizes(output: TokenOutput, split: str) -> list[int]:
    """The number of rows in each draw that has any."""
    sizes: Counter[int] = Counter()
    for shard in output.shards(split):
        sizes[shard.draw] += shard.rows
    if sizes.total() == 0:
        raise DatakitError(f'{output.folder}: the split "{split}" has no rows. Choose other data.')
    return [sizes[draw] for draw in sorted(sizes) if sizes[draw]]
