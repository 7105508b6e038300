"""Every command writes through here: never over another's file, and never half of its own.

Its own files are told by how they begin. No list of them is kept, so that also holds for a copied
folder and for an earlier release's.
"""

import os
import re
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from bitparity.reference.base.errors import InputError, SetupError

LOCK = ".bitparity.lock"
# Time for a run that has just been killed to let go.
_WAIT_SECONDS = 3
_HEAD_BYTES = 1 << 14
_BEGINNINGS = {
    "record": rb'\{\s*"schema":\s*\d+,\s*"environment":\s*\{\s*"started":',
    "page": rb'<!doctype html>.{0,600}<link rel="icon" href="data:,">\s*<title>bitparity: ',
    "JUnit": (
        rb"<\?xml [^>]*>\s*<testsuites>\s*<testsuite [^>]*>\s*<properties>"
        rb'[^\0]*<property name="seed" [^\0]*<property name="started" '
    ),
    "summary": "## (✅|❌) bitparity( on |: )".encode(),
    "saved failure": rb'\{"version":\d+,"contract":"[^"]*","options":\{',
    "probe": rb'\{"version":\d+,"machine":\{.*"instructions":\[\{"name":',
    "benchmark": rb'\{\s*"version": \d+,\s*"machine": \{.*"copy_bytes_per_second":',
    "benchmark's results": rb'.{8}\{(\}\s*$|"gemm/[^"]*: [^"]*":\{"dtype":)',
    "inspection": rb'\{"schema":\d+,"model":".*","facts":\{"policy":',
    "statistics": rb"layer,tensor,statistic,step,value\r\n",
    "saved tensor": rb'.{8}\{"__metadata__":\{"bitparity_version":',
}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns what the system says against it into one message."""
    try:
        yield
    except OSError as error:
        raise SetupError(f"{path} cannot be written ({error.strerror}).") from None


def prepare_folder(folder: Path) -> None:
    """Fail now if nothing could be written there later."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"full disks take empty files")


@contextmanager
def holding(folder: Path, *names: str) -> Iterator[None]:
    """Keeps other processes out of `folder`, in which the files `names` are going to be written."""
    require_replaceable(folder / name for name in names)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder.resolve() / LOCK, is_singleton=True)
        try:
            held = lock.acquire(timeout=_WAIT_SECONDS)
        except filelock.Timeout:
            raise SetupError(
                f"another run is writing to {folder}; wait for it, or choose another folder."
            ) from None
    with held:
        yield


def write_files(files: Mapping[Path, bytes]) -> None:
    """If the disk takes them all, they replace the old files, in order. Otherwise none does."""
    partials = {path: path.with_name(f".{path.name}.{os.getpid()}.partial") for path in files}
    try:
        for path, partial in partials.items():
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with partial.open("wb") as file:
                    file.write(files[path])
                    file.flush()
                    os.fsync(file.fileno())
        require_replaceable(files)
        for path, partial in partials.items():
            with writing(path):
                partial.replace(path)
    finally:
        for partial in partials.values():
            with suppress(OSError):
                partial.unlink()


def head_of(path: Path) -> bytes:
    """The first bytes of a file, or of an archive's header."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head.startswith(b"PK\3\4"):
        return head
    with zipfile.ZipFile(path) as archive, archive.open("header.npy") as header:
        # A line about the array precedes its bytes.
        return header.read(_HEAD_BYTES)[10:].partition(b"\n")[2]


def is_ours(path: Path) -> bool:
    try:
        head = head_of(path) if path.is_file() and not path.is_symlink() else b""
    except Exception:
        # What cannot be read cannot be shown to be ours.
        return False
    return any(re.match(beginning, head, re.DOTALL) for beginning in _BEGINNINGS.values())


def require_replaceable(paths: Iterable[Path]) -> None:
    for path in paths:
        if os.path.lexists(path) and not is_ours(path):
            raise InputError(
                f"{path} is in the way, and bitparity did not write it; move it, or choose another "
                f"place for the output."
            )
