"""The CPU's floating-point modes, which a kernel may leave changed: flush-to-zero and rounding."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_PROCESS = ctypes.CDLL(None)
_TO_NEAREST = 0
# More than fenv_t takes on any platform.
_ENVIRONMENT_BYTES = 64
_SOFT_PAUSE = 1


def _saved() -> bytes:
    environment = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    _PROCESS.fegetenv(environment)
    return environment.raw


def _is_default() -> bool:
    return _PROCESS.fegetround() == _TO_NEAREST and sys.float_info.min / 2 > 0


@contextmanager
def _restoring() -> Iterator[None]:
    before = _saved()
    try:
        yield
    finally:
        _PROCESS.fesetenv(before)


@contextmanager
def default_float_mode() -> Iterator[None]:
    """For the reference, whatever the caller's own mode is. It also serves as a decorator."""
    with _restoring():
        torch.set_flush_denormal(False)
        _PROCESS.fesetround(_TO_NEAREST)
        yield


class FloatMode:
    """A kernel's own mode. It starts as the thread's, and keeps whatever the kernel sets."""

    def __init__(self) -> None:
        self._environment = _saved()

    @contextmanager
    def applied(self) -> Iterator[None]:
        with _restoring():
            _PROCESS.fesetenv(self._environment)
            try:
                yield
            finally:
                self._environment = _saved()
                # OpenMP's threads keep the mode in which they started, so let new ones start.
                if not _is_default() and hasattr(_PROCESS, "omp_pause_resource_all"):
                    _PROCESS.omp_pause_resource_all(_SOFT_PAUSE)
