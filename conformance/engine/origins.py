"""Which kernel a saved failure may have `replay` import.

Such a file can come from anybody, with code beside it, so its word is not taken. Instead each run
leaves a note in the user's cache for each kernel, under its own folder and that of its report.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bitparity.device.runtime.cache import cache_folder
from bitparity.reports.model.local_paths import portable

_ABSOLUTE = re.compile(
    r"(?:^|(?<=^in-tree:)|(?<= against )|(?<= like )|(?<= with ))(/.*?\.(py|cu)(?=:|$)|/.*)",
    re.DOTALL,
)


def portable_origin(origin: str) -> str:
    """As a saved failure holds it."""
    return _ABSOLUTE.sub(lambda found: portable(found[0]), origin)


def is_installed(origin: str) -> bool:
    return origin == "in-tree:" or origin.startswith("library:")


def remember(origins: Iterable[str], report: Path) -> None:
    here = Path.cwd()
    # Without its note, a failure still replays with --kernel.
    with suppress(OSError):
        for origin in {each for each in origins if each and not is_installed(each)}:
            for folder in (here, report.resolve()):
                note = _note(folder, portable_origin(origin))
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_bytes(os.fsencode(f"{here}\0{origin}"))


def recall(saved_origin: str, saved_at: Path) -> tuple[Path, str] | None:
    """The folder from which this user has checked that kernel, and how they named it there."""
    for folder in (*saved_at.resolve().parents, Path.cwd()):
        with suppress(OSError):
            stored = os.fsdecode(_note(folder, saved_origin).read_bytes())
            run_from, _, origin = stored.partition("\0")
            if origin and os.path.isdir(run_from):
                return Path(run_from), origin
    return None


def _note(folder: Path, saved_origin: str) -> Path:
    key = f"{folder}\0{saved_origin}".encode(errors="backslashreplace")
    return cache_folder() / "origins" / hashlib.sha256(key).hexdigest()
