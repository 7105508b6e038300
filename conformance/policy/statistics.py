"""The statistics that a policy can name, measured where a tensor is, and kept until logged."""

import math
import re
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed
from torch.nn.functional import pad

from bitparity.conformance.calling.frameworks import array_from, array_view, as_integers
from bitparity.conformance.policy.document import Node, advice, quoted, spelt
from bitparity.conformance.policy.quantizing import TE_RECIPES, QuantizedTensor, as_matrix
from bitparity.device.ops.statistics import tensor_moments
from bitparity.device.runtime.gpu import is_nvidia
from bitparity.device.runtime.tensors import VALUE_TYPES
from bitparity.reference.base.arrays import bits_of, chunks
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.casts import decode
from bitparity.reference.recipes.statistics import (
    LOSS_STATISTICS,
    VALUE_STATISTICS,
    Moments,
    end_codes,
    overflow_margin,
    value_moments,
)
from bitparity.reference.recipes.table import RECIPES

SCALE_STATISTICS = {"scale_inv_min": "min", "scale_inv_max": "max"}
_BLOCKWISE = "max_blockwise_dynamic_range"
_OF_LOSSES = [*LOSS_STATISTICS, *SCALE_STATISTICS]
_LOSS_NAME = re.compile(rf"(?:(.+?)_)??({'|'.join(_OF_LOSSES)})(_columnwise)?")

_AT_ONCE = 1 << 20

# Layer, tensor, statistic and the last iteration that fed it.
Key = tuple[str, str, str, int]
Group = Any  # torch.distributed.ProcessGroup, which not every build of torch has


@dataclass(frozen=True)
class Statistic:
    """It is logged as `name`, and is the `reading` of some moments.

    Those are of the tensor, of its losses under `recipe`, or of the ranges of its `blocks`.
    """

    name: str
    reading: str
    recipe: str | None = None
    columnwise: bool = False
    blocks: tuple[tuple[int, int], ...] = ()

    def value(self, moments: Moments) -> float:
        if self.reading in LOSS_STATISTICS:
            return moments.of_losses()[self.reading]
        return moments.of_values()[SCALE_STATISTICS.get(self.reading, self.reading)]


def value_statistic(entry: Node, tensor_name: str) -> Statistic:
    if isinstance(entry.value, str) and spelt(entry.value, _OF_LOSSES):
        raise entry.error(f"{entry.value} belongs to LogFp8TensorStats; move it there.")
    options: dict[str, Node] = {}
    if isinstance(entry.value, dict):
        if given := entry.mapping([_BLOCKWISE]):
            options = given[_BLOCKWISE].mapping(("block_size", "dims"))
    elif (name := entry.choice([*VALUE_STATISTICS, _BLOCKWISE])) != _BLOCKWISE:
        return Statistic(name, name)
    size = options["block_size"].whole(1) if "block_size" in options else 32
    dims = options["dims"].choice(("1", "2")) if "dims" in options else "1"
    both_ways = tensor_name in ("activation", "weight")
    blocks = ((size, size),) if dims == "2" else ((1, size), (size, 1))[: 1 + both_ways]
    name = f"{_BLOCKWISE}_block_size_{size}_dims_{dims}{'_max_over_orientations' * both_ways}"
    return Statistic(name, "max", blocks=blocks)


def loss_statistic(entry: Node) -> Statistic:
    """`[RECIPE_]STATISTIC[_columnwise]`."""
    text = entry.text().strip().lower()
    if text in VALUE_STATISTICS:
        raise entry.error(f"{text} belongs to LogTensorStats; move it there.")
    found = _LOSS_NAME.fullmatch(text)
    if found is None:
        raise entry.error(f"stats cannot be {quoted(text)}. {advice(text, _OF_LOSSES)}")
    recipes = [*TE_RECIPES, *RECIPES]
    if found[1] and not spelt(found[1], recipes):
        raise entry.error(f"{quoted(found[1])} is no recipe. {advice(found[1], recipes)}")
    return Statistic(text, found[2], found[1] and spelt(found[1], recipes), bool(found[3]))


def moments_of(tensor: torch.Tensor) -> Moments:
    values = as_matrix(tensor)
    if values.element_size() == 1:
        values = values.float()
    if is_nvidia(values.device) and values.dtype in VALUE_TYPES:
        return Moments(**tensor_moments(values))
    return value_moments(array_view(values.cpu()))


def losses_of(q: QuantizedTensor) -> Moments:
    """The reference's `loss_moments`, where the tensor is. Its extremes are those of the scales."""
    recipe, sums = q.quantizer.recipe, torch.zeros(4, dtype=torch.float64, device=q.codes.device)
    low, high = (int(code) for code in bits_of(end_codes(q.format)))
    for rows in chunks(len(q.source), q.source.shape[1], _AT_ONCE):
        x, restored = q.source[rows].double(), q.restored[rows].double()
        codes, is_zero = as_integers(q.codes[rows]), restored == 0
        beyond = x.abs() > restored.abs() * overflow_margin(recipe)
        sums[0] += (codes == 0 if q.format.kind == "float" else is_zero).count_nonzero()
        sums[1] += (is_zero & (x != 0)).count_nonzero()
        sums[2] += (((codes == low) | (codes == high)) & beyond & ~is_zero).count_nonzero()
        sums[3] += (restored - x).square_().sum()
    stored = array_from(q.scales)
    scales = decode(stored, recipe.scale_format) if stored.itemsize == 1 else stored
    zero_codes, flushed, overflowed, squared_error = sums.tolist()
    return Moments(
        lowest=float(scales.astype(np.float64).min(initial=math.inf)),
        highest=float(scales.astype(np.float64).max(initial=-math.inf)),
        quantized=q.source.numel(),
        zero_codes=zero_codes,
        flushed=flushed,
        overflowed=overflowed,
        squared_error=squared_error,
    )


def zeros_of(codes: torch.Tensor, original: torch.Tensor | None) -> Moments:
    """All that bare FP8 codes tell, beside the values that they were made from."""
    if original is not None and original.numel() != codes.numel():
        raise InputError(
            f"tensor has {counted(original.numel(), 'element')}, but "
            f"{counted(codes.numel(), 'code')}."
        )
    bits = as_integers(codes).flatten()
    flushed = 0 if original is None else int(((bits & 0x7F == 0) & (original.flatten() != 0)).sum())
    return Moments(quantized=len(bits), zero_codes=int((bits == 0).sum()), flushed=flushed)


def widest_block(tensor: torch.Tensor, blocks: tuple[tuple[int, int], ...]) -> Moments:
    """Its `highest` is the largest dynamic range within a block of any of these shapes."""
    magnitudes, widest = as_matrix(tensor).abs().float(), []
    for block in blocks:
        rows, columns = map(min, block, magnitudes.shape)
        padded = pad(magnitudes, (0, -magnitudes.shape[1] % columns, 0, -len(magnitudes) % rows))
        tiles = padded.reshape(len(padded) // rows, rows, -1, columns)
        amax = tiles.amax((1, 3)).double()
        least = tiles.masked_fill(tiles == 0, math.inf).amin((1, 3))
        widest.append((amax / least).log2().masked_fill(amax == 0, 0).max())
    return Moments(highest=float(torch.stack(widest).max()))


class HeldGroup:
    """Weakly: kept past its destruction, a group's threads can abort Python as it exits."""

    def __init__(self, argument: str, group: Group) -> None:
        if not isinstance(group, torch.distributed.ProcessGroup):
            raise InputError(
                f"{argument} is {group!r}; give a torch.distributed group that this rank is in."
            )
        self._argument, self._reference = argument, weakref.ref(group)

    def get(self) -> Group:
        if (group := self._reference()) is None:
            raise InputError(
                f"{self._argument} has been destroyed; call log_stats before destroy_process_group."
            )
        return group


class _Entry(NamedTuple):
    moments: Moments
    iteration: int


_Entries = dict[tuple[str, str, Statistic], _Entry]


class Ledger:
    """What has been fed and not yet logged."""

    def __init__(self) -> None:
        self._entries: _Entries = {}
        # The group over which each layer's weight is split.
        self._sharded: dict[str, HeldGroup] = {}

    def feed(
        self,
        layer: str,
        tensor: str,
        statistics: Iterable[Statistic],
        measure: Callable[[Statistic], Moments],
        iteration: int,
        tp_group: Group,
    ) -> None:
        for statistic in statistics:
            earlier = self._entries.get((layer, tensor, statistic))
            # Every microbatch of a step has the same weight, which counts once.
            if tensor == "weight" and earlier and earlier.iteration == iteration:
                continue
            moments = earlier.moments + measure(statistic) if earlier else measure(statistic)
            if tensor == "weight" and tp_group is not None:
                self._sharded[layer] = HeldGroup("tp_group", tp_group)
            self._entries[layer, tensor, statistic] = _Entry(moments, iteration)

    def take(self, group: Group) -> dict[Key, float]:
        """Clears it. Ranks of `group` hold copies of one weight, and those of a tp_group parts."""
        entries = dict(self._entries)
        sharded = {layer: held.get() for layer, held in self._sharded.items()}
        for tp_group in dict.fromkeys(sharded.values()):
            parts = {
                key: entry
                for key, entry in entries.items()
                if key[1] == "weight" and sharded.get(key[0]) is tp_group
            }
            entries |= _merged(parts, tp_group, weights_are_copies=False)
        if group is not None:
            entries = _merged(entries, group, weights_are_copies=True)
        self._entries, self._sharded = {}, {}
        return {
            (layer, tensor, statistic.name, entry.iteration): statistic.value(entry.moments)
            for (layer, tensor, statistic), entry in entries.items()
        }


def _merged(own: _Entries, group: Group, weights_are_copies: bool) -> _Entries:
    ranks: list[_Entries] = [{}] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(ranks, own, group)
    merged: _Entries = {}
    for entries in ranks:
        for key, entry in entries.items():
            earlier = merged.setdefault(key, entry)
            if earlier is not entry and not (weights_are_copies and key[1] == "weight"):
                latest = max(earlier.iteration, entry.iteration)
                merged[key] = _Entry(earlier.moments + entry.moments, latest)
    return merged
