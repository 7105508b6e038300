"""Every command writes through here: never over another's file, and never half of its own."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from bitparity.reference.base.errors import SetupError
from bitparity.reports.views.ownership import require_replaceable

LOCK = ".bitparity.lock"
# Time for a run that has just been killed to let go.
_WAIT_SECONDS = 3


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
