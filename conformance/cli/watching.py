"""`bitparity check --watch`: the same check again on each save, each time in a new fork.

This process imports torch, but runs none of a user's code and never starts CUDA. So a fork begins
with no module and no state of an earlier check, and may crash or hang.
"""

import glob
import importlib
import os
import signal
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Pipe
from typing import NoReturn

import psutil
import watchfiles

from bitparity.conformance.adapters.importing import split_spec
from bitparity.conformance.calling.startup import lasting_objects
from bitparity.conformance.calling.watchdog import Activity
from bitparity.conformance.cli import forking, supervisor
from bitparity.conformance.cli.arguments import SuiteOptions
from bitparity.conformance.cli.sources import SUFFIXES, Sources
from bitparity.reference.base.errors import InputError
from bitparity.reports.views.files import withdraw_report
from bitparity.reports.views.text import printable

_LOOK_EVERY_MILLISECONDS = 100
_NAMES_SHOWN = 4


def check_on_each_save(options: SuiteOptions, command: Callable[[], int]) -> NoReturn:
    """Until a signal comes. `command` runs the command line, and returns its exit status."""
    if options.gateways or options.proxies or options.sanitize:
        raise InputError(
            "--watch goes with neither --tx nor --sanitize, whose workers it cannot follow."
        )
    with lasting_objects():
        for name in forking.WORKER_MODULES:
            importlib.import_module(name)
    supervisor.adopt_orphans()
    places = [split_spec(spec)[0] for spec in options.specs]
    named = [*(p for p in places if p.endswith(SUFFIXES)), *options.known_failures]
    folders = {os.getcwd()}
    gone: list[str] = []
    while True:
        with closing(Sources([*named, *gone])) as sources:
            saved: list[str] = []
            try:
                with closing(_Check(command, sources)) as check:
                    saved = _wait_for_a_save(check, sources, folders)
            finally:
                if saved or sources.changed():
                    withdraw_report(options.out)
            # The next check will not open these, but they may come back, as with a branch.
            gone = [path for path in sources.paths() if not os.path.exists(path)]
        _say(f"\nChecking again, for {_names(saved)}.")


class _Check:
    """One run of the command, which is supervised as a command on its own is."""

    def __init__(self, command: Callable[[], int], sources: Sources) -> None:
        self._descendants = supervisor.Descendants()
        self._ours, theirs = Pipe()
        self._latest: Activity | int | None = None

        def run() -> None:
            self._ours.close()
            _fall_silent_on(signal.SIGUSR1)
            sources.record()
            arguments = (each for each in sys.argv[1:] if each != "--watch")
            sys.argv[1:] = str(os.dup(theirs.fileno())), *arguments
            supervisor.serve(command)

        with theirs:
            self._process = psutil.Process(forking.fork(run))

    @property
    def has_failed(self) -> bool:
        return self._ours.closed and self._latest != 0

    def has_just_ended(self) -> bool:
        if self._ours.closed:
            return False
        exit_status = None
        with suppress(psutil.TimeoutExpired):
            exit_status = self._process.wait(0)
        with suppress(EOFError):
            while self._ours.poll():
                self._latest = self._ours.recv()
        if not isinstance(self._latest, int):
            if exit_status is None:
                return False
            _say(f"bitparity: {supervisor.last_moments(exit_status, self._latest)}")
        self.close()
        return True

    def close(self) -> None:
        """With no word of its results so far, which may be of code that is gone."""
        with suppress(psutil.Error):
            self._process.send_signal(signal.SIGUSR1)
        self._descendants.stop()
        self._ours.close()


def _fall_silent_on(number: int) -> None:
    """Through copies of the descriptors, since pytest moves the first two about."""
    copies = [os.fdopen(os.dup(n), "w", buffering=1, errors="backslashreplace") for n in (1, 2)]
    sys.stdout, sys.stderr = copies

    def fall_silent(*_: object) -> None:
        for each in copies:
            os.dup2(os.open(os.devnull, os.O_WRONLY), each.fileno())

    signal.signal(number, fall_silent)


def _wait_for_a_save(check: _Check, sources: Sources, folders: set[str]) -> list[str]:
    """Folders are watched, and not files, since many editors save by renaming another file."""
    at_the_end: set[str] = set()
    while True:
        events = watchfiles.watch(
            *filter(os.path.isdir, folders),
            watch_filter=None,
            recursive=False,
            rust_timeout=_LOOK_EVERY_MILLISECONDS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        with closing(events):
            for _ in events:
                # Stamps also show a save that came before its folder was watched.
                if saved := sources.changed():
                    return saved
                # After a failure, a new file may be the module or the header that was missing.
                if check.has_failed and (new := _source_files(folders) - at_the_end):
                    return sorted(new)
                if check.has_just_ended():
                    folders |= set(map(os.path.dirname, sources.paths()))
                    at_the_end = _source_files(folders)
                    _say(f"Watching {_names(sources.paths())}. Ctrl-C stops.")
                    break
                if unwatched := set(map(os.path.dirname, sources.paths())) - folders:
                    folders |= unwatched
                    break


def _source_files(folders: set[str]) -> set[str]:
    """By listing, since an event is lost if it comes while the watch is being renewed."""
    paths = (path for folder in folders for path in glob.iglob(f"{glob.escape(folder)}/*"))
    return {path for path in paths if path.endswith(SUFFIXES)}


def _names(paths: list[str]) -> str:
    shown = ", ".join(map(os.path.relpath, paths[:_NAMES_SHOWN])) or "no file"
    return f"{shown} and {len(paths) - _NAMES_SHOWN} more" if paths[_NAMES_SHOWN:] else shown


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
