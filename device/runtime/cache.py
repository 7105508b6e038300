"""Compiled kernels on disk, shared by parallel workers."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs
from filelock import FileLock

# An entry ends with this tag and a digest of what precedes it. Loaders ignore trailing bytes,
# so a shared library can be opened where it lies.
_TAG = b"bitparity-cache-1"
_TRAILER_BYTES = len(_TAG) + hashlib.sha256().digest_size


def cached_build(key: Iterable[str], build: Callable[[], bytes]) -> tuple[Path, bytes]:
    """The entry's file and contents. One worker builds a missing or damaged entry; others wait."""
    name = hashlib.sha256(repr([_TAG, *key]).encode()).hexdigest()
    try:
        return _entry(cache_folder() / name, build)
    except OSError:
        # A read-only or full home folder costs speed, not the run.
        return _entry(_temporary_folder() / name, build)


def cache_folder() -> Path:
    chosen = os.environ.get("BITPARITY_CACHE_DIR")
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("bitparity")


def _entry(path: Path, build: Callable[[], bytes]) -> tuple[Path, bytes]:
    contents = _read_if_whole(path)
    if contents is not None:
        return path, contents
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        contents = _read_if_whole(path)
        if contents is None:
            contents = build()
            partial = path.with_suffix(".partial")
            partial.write_bytes(contents + _trailer(contents))
            partial.replace(path)
    return path, contents


def _trailer(contents: bytes) -> bytes:
    return _TAG + hashlib.sha256(contents).digest()


def _read_if_whole(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    contents = stored[:-_TRAILER_BYTES]
    return contents if stored[-_TRAILER_BYTES:] == _trailer(contents) else None


@cache
def _temporary_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="bitparity-cache-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def lock_path(name: str) -> Path:
    """A file on which the workers of a run can take turns."""
    folder = cache_folder()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return (folder if os.access(folder, os.W_OK) else _temporary_folder()) / f"{name}.lock"
