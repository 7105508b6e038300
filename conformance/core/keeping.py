"""Keeping the inputs that one kernel after another asks for."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import wraps
from threading import Lock
from typing import ParamSpec, TypeVar, cast

from bitparity.reference.base.arrays import Array

Arguments = ParamSpec("Arguments")
Made = TypeVar("Made", Array, list[Array])

MOST_BYTES = 1 << 28

# By function and arguments, the least recently used first. Each comes with its size.
_KEPT: OrderedDict[Hashable, tuple[object, int]] = OrderedDict()
_IN_USE = Lock()


def kept(make: Callable[Arguments, Made]) -> Callable[Arguments, Made]:
    """As `lru_cache`, but all such functions share one limit, in bytes. Arrays become read-only."""

    @wraps(make)
    def recall(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Made:
        key = (make, arguments, *keywords.items())
        with _IN_USE:
            if key in _KEPT:
                _KEPT.move_to_end(key)
                return cast(Made, _KEPT[key][0])
        made = make(*arguments, **keywords)
        arrays = made if isinstance(made, list) else [made]
        for array in arrays:
            array.flags.writeable = False
        _keep(key, made, sum(array.nbytes for array in arrays))
        return made

    return recall


def _keep(key: Hashable, made: object, size: int) -> None:
    # One that large would push out too many others.
    if size > MOST_BYTES // 8:
        return
    with _IN_USE:
        _KEPT[key] = made, size
        total = sum(each for _, each in _KEPT.values())
        while total > MOST_BYTES:
            total -= _KEPT.popitem(last=False)[1][1]
