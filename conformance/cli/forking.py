"""Starting xdist's local workers as forks of a process that has imported everything already.

The imports take longer than most checks. The fork server never runs a user's code or starts CUDA,
so each worker, and each that replaces a dead one, begins as clean as a new interpreter.
"""

import atexit
import importlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recvfds, sendfds
from typing import Any
from unittest.mock import patch

import psutil
import torch
from execnet import gateway_base, gateway_io

from bitparity.conformance.calling.interrupts import STOP_SIGNALS
from bitparity.conformance.calling.startup import keep_freed_memory, lasting_objects
from bitparity.conformance.calling.watchdog import WATCHDOG

WORKER_MODULES = ("bitparity.conformance.plugin.items", "bitparity.conformance.adapters.selection")
_NEW_SERVER = (
    f"import sys, {__name__} as forking\nforking.serve(forking.Connection(int(sys.argv.pop())))"
)
_STANDARD_STREAMS = 3


@cache
def start_server() -> Connection:
    """Call it before any of a user's code is imported. It serves all runs of this process."""
    ours, theirs = Pipe()

    def serve_in_a_fork() -> None:
        ours.close()
        serve(theirs)

    with theirs:
        # Only the command's own process has a supervisor.
        if WATCHDOG.listener:
            pid = fork(serve_in_a_fork)
        else:
            # Any other may have started CUDA or threads, which do not survive a fork.
            command = [sys.executable, "-P", "-c", _NEW_SERVER, str(theirs.fileno())]
            os.set_inheritable(theirs.fileno(), True)
            pid = os.posix_spawn(sys.executable, command, os.environ)
    atexit.register(_stop, psutil.Process(pid))
    return ours


def _stop(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        process.kill()
        process.wait()


@contextmanager
def forked_workers(threads: int | None) -> Iterator[None]:
    """Inside, each of xdist's `popen` workers is a fork, with at most so many threads."""
    with patch.object(gateway_io, "create_io", partial(_Worker, threads)):
        yield


class _Worker(gateway_base.Popen2IO):
    """In the controller: what execnet has in place of a `subprocess.Popen`."""

    def __init__(self, threads: int | None, spec: object, execmodel: Any) -> None:
        server = start_server()
        (its_input, to_worker), (from_worker, its_output) = os.pipe(), os.pipe()
        with _as_socket(server) as carrier:
            sendfds(carrier, [its_input, its_output, 2])
        os.close(its_input)
        os.close(its_output)
        server.send((dict(os.environ), os.getcwd(), threads))
        self.process = psutil.Process(server.recv())
        super().__init__(os.fdopen(to_worker, "wb"), os.fdopen(from_worker, "rb"), execmodel)

    def wait(self) -> None:
        self.process.wait()

    def kill(self) -> None:
        _stop(self.process)


def serve(controller: Connection) -> None:
    """Forks a worker for each request, until the controller hangs up."""
    with lasting_objects():
        for name in WORKER_MODULES:
            importlib.import_module(name)
    WATCHDOG.timeout, WATCHDOG.listener = None, None
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, _reap)
    with suppress(EOFError, ConnectionError):
        while True:
            with _as_socket(controller) as carrier:
                streams = recvfds(carrier, _STANDARD_STREAMS)
            controller.send(fork(partial(_work, controller, streams, *controller.recv())))
            for each in streams:
                os.close(each)


def _reap(*_: object) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _work(
    controller: Connection,
    streams: list[int],
    environment: dict[str, str],
    folder: str,
    threads: int | None,
) -> None:
    controller.close()
    for number, each in enumerate(streams):
        os.dup2(each, number)
        os.close(each)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    keep_freed_memory()
    if threads:
        _limit_threads(threads)
    # The inherited objects may hold what the controller had not yet read or written.
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    sys.argv[:] = ["-c"]
    try:
        exec(gateway_io.popen_bootstrapline, {})
    finally:
        # Libraries end their own processes, and remove their files, at exit.
        atexit._run_exitfuncs()


def _limit_threads(count: int) -> None:
    """OMP_NUM_THREADS comes too late for the libraries that are loaded."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(count)
    torch.set_num_threads(count)


def fork(run: Callable[[], None]) -> int:
    """The new process never returns into its parent's frames."""
    if pid := os.fork():
        return pid
    try:
        run()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _as_socket(connection: Connection) -> socket.socket:
    return socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
