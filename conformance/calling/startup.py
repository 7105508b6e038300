"""Making a process of our own start and run quickly."""

import ctypes
import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MOST_KEPT_BYTES = 1 << 30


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


def with_huge_pages(environment: Mapping[str, str]) -> dict[str, str]:
    """For a new process, whose heap glibc then asks to have in huge pages, unless told otherwise.

    In a virtual machine, page faults and misses of the TLB are dear.
    """
    settings = ("glibc.malloc.hugetlb=1", environment.get("GLIBC_TUNABLES"))
    return {**environment, "GLIBC_TUNABLES": ":".join(filter(None, settings))}


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks, in place of mapping each anew.

    Faulting in the pages of NumPy's and torch's temporaries takes a third of a quick check.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)


def release_freed_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
