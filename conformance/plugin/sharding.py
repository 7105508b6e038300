"""`--parity-shard I/N`: dealing the selected checks out, the same way on every machine."""

import re
from collections.abc import Sequence

from bitparity.reference.base.errors import InputError
from bitparity.reports.model.record import MOST_SHARDS


def parse_shard(text: str) -> tuple[int, int]:
    matched = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
    if not matched or not 1 <= int(matched[1]) <= int(matched[2]) <= MOST_SHARDS:
        raise InputError(
            f"shard is {text!r}; write I/N with I from 1 to N, such as 2/4, for up to "
            f"{MOST_SHARDS} shards."
        )
    return int(matched[1]), int(matched[2])


def share_of(ids: Sequence[str], number: int, count: int) -> set[str]:
    """A kernel's checks stay together, so that one shard compiles it, unless kernels are few."""
    by_kernel: dict[str, list[str]] = {}
    for id in ids:
        by_kernel.setdefault(id.rpartition(":")[0], []).append(id)
    hands = list(by_kernel.values()) if len(by_kernel) >= count else [[id] for id in ids]
    return {id for hand in hands[number - 1 :: count] for id in hand}
