"""How every message counts things."""

from typing import SupportsInt


def counted(count: SupportsInt, one: str, several: str | None = None) -> str:
    """The count and its noun: "1 row", "1,024 rows".

    Give `several` where adding an s is not enough, as for "check was" and "checks were".
    """
    number = int(count)
    return f"{number:,} {one if number == 1 else several or f'{one}s'}"
