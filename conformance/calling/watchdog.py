"""A time limit on a user's code, and a word on what it is doing for whoever outlives it."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from bitparity.conformance.calling.interrupts import Interrupted

# An import may build an extension.
_TIMEOUTS_FOR_AN_IMPORT = 5


@dataclass(frozen=True)
class Activity:
    verb: Literal["importing", "calling"]
    subject: str
    seconds: float


@dataclass
class _Watchdog:
    timeout: float | None = None
    listener: Callable[[Activity | None], object] | None = None

    def tell(self, activity: Activity | None) -> None:
        if self.listener:
            self.listener(activity)


WATCHDOG = _Watchdog()


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Turns the watchdog on. That is only for a process of our own, since it ends the process."""
    earlier, WATCHDOG.timeout = WATCHDOG.timeout, seconds
    try:
        yield
    finally:
        WATCHDOG.timeout = earlier


@contextmanager
def watched(verb: Literal["importing", "calling"], subject: str) -> Iterator[None]:
    if WATCHDOG.timeout is None:
        yield
        return
    seconds = WATCHDOG.timeout * (_TIMEOUTS_FOR_AN_IMPORT if verb == "importing" else 1)
    WATCHDOG.tell(Activity(verb, subject, seconds))
    # With no handler, SIGALRM also ends C code that holds the GIL.
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except Interrupted:
        raise
    except KeyboardInterrupt as error:
        raise RuntimeError("it raised KeyboardInterrupt") from error
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        WATCHDOG.tell(None)
