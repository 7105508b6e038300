"""Starting a process of our own quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Keeps the garbage collector off what is imported inside, now and for good.

    Walking torch's objects, again and again and once more at exit, takes a quarter of a short run.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
