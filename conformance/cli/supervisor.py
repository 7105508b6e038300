"""Running a command in a child process, since a user's code can end or hang the one that it is in.

The child sends its exit status over a connection. If none comes, it did not finish, whatever the
system says that it exited with.
"""

import ctypes
import math
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

import psutil

from bitparity.conformance.calling.interrupts import (
    STOP_SIGNALS,
    Interrupted,
    handling,
    interruptible,
)
from bitparity.conformance.calling.startup import with_huge_pages
from bitparity.conformance.calling.watchdog import WATCHDOG, Activity

_SECONDS_TO_CLEAR_UP = 1

INTERRUPTED = 128 + signal.SIGINT

_CHILD = (
    "from bitparity.conformance.cli import commands, supervisor\n"
    "supervisor.serve(commands.run_command)"
)
# To write the report after a signal, or to exit after the command.
_GRACE_SECONDS = 10
_PR_SET_CHILD_SUBREAPER = 36


class Descendants:
    """The processes that this one starts from now on, and those that they start."""

    def __init__(self) -> None:
        self._earlier = set(psutil.Process().children(recursive=True))

    def stop(self) -> None:
        for end in (psutil.Process.terminate, psutil.Process.kill):
            processes = set(psutil.Process().children(recursive=True)) - self._earlier
            for process in processes:
                with suppress(psutil.Error):
                    end(process)
            psutil.wait_procs(processes, timeout=_SECONDS_TO_CLEAR_UP)


def supervise(arguments: Sequence[str]) -> int:
    adopt_orphans()
    descendants = Descendants()
    ours, theirs = Pipe()
    os.set_inheritable(theirs.fileno(), True)
    # -P keeps the current folder from standing in for any library.
    command = [sys.executable, "-P", "-c", _CHILD, str(theirs.fileno()), *arguments]
    child = subprocess.Popen(command, close_fds=False, env=with_huge_pages(os.environ))
    signals: list[int] = []

    def forward(number: int) -> None:
        signals.append(number)
        child.send_signal(number)

    with ours, theirs, handling(STOP_SIGNALS, forward):
        latest: Activity | int | None = None
        deadline = math.inf
        while (child.poll() is None and time.monotonic() < deadline) or ours.poll():
            if ours.poll(0.02):
                latest = ours.recv()
            if signals or isinstance(latest, int):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if signals or child.returncode != latest:
            descendants.stop()
    if signals:
        return 128 + signals[0]
    if isinstance(latest, int):
        return latest
    print(f"bitparity: {last_moments(child.returncode, latest)}", file=sys.stderr)
    return 1 if latest and latest.verb == "calling" else 2


def adopt_orphans() -> None:
    """What a dead process had started then stays among our descendants."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def last_moments(status: int, activity: Activity | None) -> str:
    from bitparity.reports.views.text import printable

    during = printable(f" while {activity.verb} {activity.subject}") if activity else ""
    if activity and status == -signal.SIGALRM:
        return f"the process ran past {activity.seconds:g} s{during}; if need be, raise --timeout."
    if status < 0:
        return f"the process died{during}: {signal.strsignal(-status)}."
    return f"the process exited with status {status}{during}, before the command's end."


def serve(command: Callable[[], int]) -> None:
    """In the child."""
    connection = Connection(int(sys.argv.pop(1)))
    os.set_inheritable(connection.fileno(), False)

    def tell(news: Activity | int | None) -> None:
        with suppress(OSError):
            connection.send(news)

    def stop_without_the_supervisor() -> None:
        connection.poll(None)
        os.kill(os.getpid(), signal.SIGTERM)

    WATCHDOG.listener = tell
    threading.Thread(target=stop_without_the_supervisor, daemon=True).start()
    with interruptible():
        try:
            status = command()
        except Interrupted:
            status = INTERRUPTED
        except Exception:
            traceback.print_exc()
            status = 1
    with suppress(OSError):
        sys.stdout.flush()
    tell(status)
    sys.exit(status)
