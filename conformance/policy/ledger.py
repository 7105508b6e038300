"""The statistics that have been fed and not yet logged."""

import weakref
from dataclasses import dataclass, field, replace
from typing import Any

import torch.distributed

from bitparity.conformance.policy.statistics import Statistic
from bitparity.reference.base.errors import InputError
from bitparity.reference.recipes.statistics import Moments

# Layer, tensor, statistic and the last iteration that fed it.
Key = tuple[str, str, str, int]
Group = Any  # torch.distributed.ProcessGroup, which not every build of torch has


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


@dataclass(frozen=True)
class _Entry:
    moments: Moments
    iteration: int

    def __add__(self, other: "_Entry") -> "_Entry":
        return _Entry(self.moments + other.moments, max(self.iteration, other.iteration))


_Entries = dict[tuple[str, str, Statistic], _Entry]


@dataclass
class Ledger:
    _entries: _Entries = field(default_factory=dict)
    # The group over which each layer's weight is split.
    _sharded: dict[str, HeldGroup] = field(default_factory=dict)

    def wants(self, layer: str, tensor: str, statistic: Statistic, iteration: int) -> bool:
        """Every microbatch of a step has the same weight, which counts once."""
        entry = self._entries.get((layer, tensor, statistic))
        return tensor != "weight" or entry is None or entry.iteration != iteration

    def add(
        self,
        layer: str,
        tensor: str,
        statistic: Statistic,
        moments: Moments,
        iteration: int,
        tp_group: Group,
    ) -> None:
        if tensor == "weight" and tp_group is not None:
            self._sharded[layer] = HeldGroup("tp_group", tp_group)
        key, fed = (layer, tensor, statistic), _Entry(moments, iteration)
        self._entries[key] = (
            replace(self._entries[key] + fed, iteration=iteration) if key in self._entries else fed
        )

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
            if key not in merged:
                merged[key] = entry
            elif not (weights_are_copies and key[1] == "weight"):
                merged[key] += entry
    return merged
