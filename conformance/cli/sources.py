"""Which of a user's source files a check has read, and whether any has changed since."""

import json
import os
import sys
import sysconfig
import tempfile
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from bitparity import conformance, device, reference, reports
from bitparity.device.runtime.program import Program
from bitparity.reference.base.errors import InputError

_COMPILED = (".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp", ".inl", ".inc")
SUFFIXES = (".py", *_COMPILED)
_OURS = (folder for each in (conformance, device, reference, reports) for folder in each.__path__)
_INSTALLED = (sysconfig.get_path("stdlib"), *_OURS)

Stamp = list[int] | None


def stamp_of(path: str) -> Stamp:
    """It differs after any save, even one that keeps the size and sets the time back."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def is_users(path: str) -> bool:
    in_a_package = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return not (in_a_package or any(map(Path(path).is_relative_to, _INSTALLED)))


class Sources:
    """The processes of one check append to a log, which the process that forked them reads."""

    def __init__(self, named: list[str]) -> None:
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._position = 0
        self._stamps = {path: stamp_of(path) for path in map(os.path.abspath, named)}
        # What a check writes itself is no save.
        self._generated: set[str] = set()
        self._noted: set[tuple[str, bool]] = set()

    def close(self) -> None:
        self._log.close()

    def record(self) -> None:
        """In the check's first process, for good, and so in its forks too."""
        sys.addaudithook(self._audit)
        from_cache = SourceFileLoader.get_code

        # Python's bytecode cache misses an edit that keeps the size within one second.
        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            if is_users(loader.path):
                return loader.source_to_code(loader.get_data(loader.path), loader.path)
            return from_cache(loader, name)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment]

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An event comes before its operation, so a stamp is never newer than what was read."""
        if event == "open":
            self._note(arguments[0], is_written=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
        elif event == "os.rename":
            self._note(arguments[1], is_written=True)
        elif event == "subprocess.Popen":
            for word in arguments[1]:
                self._note(word, is_written=False, folder=arguments[2])

    def _note(self, file: object, is_written: bool, folder: str | None = None) -> None:
        if not isinstance(file, str | os.PathLike) or not os.fsdecode(file).endswith(SUFFIXES):
            return
        path = os.path.abspath(os.path.join(os.fsdecode(folder or ""), os.fsdecode(file)))
        if (path, is_written) in self._noted or not is_users(path):
            return
        self._noted.add((path, is_written))
        self._log.write(json.dumps([path, is_written, stamp_of(path)]).encode() + b"\n")
        if path.endswith(_COMPILED) and not is_written:
            # This opens the headers, which else only a compiler might.
            with suppress(InputError):
                Program(Path(path), ()).fingerprint()

    def paths(self) -> list[str]:
        """Those known so far."""
        log = self._log.fileno()
        news = os.pread(log, os.fstat(log).st_size - self._position, self._position)
        whole_lines = news[: news.rfind(b"\n") + 1]
        self._position += len(whole_lines)
        for path, is_written, stamp in map(json.loads, whole_lines.splitlines()):
            if is_written:
                self._generated.add(path)
            self._stamps.setdefault(path, stamp)
        return [path for path in self._stamps if path not in self._generated]

    def changed(self) -> list[str]:
        differing = [path for path in self.paths() if stamp_of(path) != self._stamps[path]]
        # The check may have written one meanwhile.
        return [path for path in self.paths() if path in differing]
