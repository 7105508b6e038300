"""Stopping on any signal as on Ctrl-C, so that reports are written and files removed."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(KeyboardInterrupt):
    """A signal came, as opposed to a kernel raising KeyboardInterrupt."""


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so. Only the main thread gets any."""
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {
        number: signal.signal(number, lambda number, frame: handler(number))
        for number in numbers
        if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield
    finally:
        for number, each in earlier.items():
            signal.signal(number, each)


@contextmanager
def interruptible() -> Iterator[None]:
    """The first signal raises `Interrupted`. Later ones would only break the clearing up."""
    seen: list[int] = []

    def interrupt(number: int) -> None:
        seen.append(number)
        if len(seen) == 1:
            raise Interrupted(signal.Signals(number).name)

    defaults = (signal.SIG_DFL, signal.default_int_handler)
    with handling([n for n in STOP_SIGNALS if signal.getsignal(n) in defaults], interrupt):
        yield
