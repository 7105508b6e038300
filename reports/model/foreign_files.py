"""Telling what a file is that was given in place of another. Only its first bytes are read."""

import re
from collections.abc import Iterable
from pathlib import Path

CHECKPOINT, INDEX = "a PyTorch checkpoint or another pickle", "the index of a model's shards"
POINTER, SAFETENSORS = "a Git LFS pointer, not the file that it points to", "a safetensors file"
JSON, NUMPY, GGUF = "JSON", "a NumPy file", "a GGUF model"
ARCHIVE, COMPRESSED = "an archive", "a compressed file"

_HEAD_BYTES = 1 << 12
# The first that fits counts. A safetensors file begins with a length, which can look like anything.
_BEGINNINGS = {
    "empty": rb"\Z",
    SAFETENSORS: rb".{4}\0{4}\{",
    "macOS's metadata for another file": rb"\0\x05\x16\x07",
    CHECKPOINT: rb"PK\x03\x04.{26}[^\0]*data\.pkl|\x80[\x02-\x05]",
    NUMPY: rb"PK\x03\x04.{26}[^\0]*\.npy|\x93NUMPY",
    GGUF: rb"GGUF",
    "an HDF5 file": rb"\x89HDF",
    ARCHIVE: rb"PK\x03\x04|.{257}ustar",
    COMPRESSED: rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh",
    POINTER: rb"version https://git-lfs",
    "a web page": rb"(?i:\s*<(!doctype )?html)",
    "XML": rb"<\?xml",
    INDEX: rb'(\xef\xbb\xbf)?\s*\{.*"weight_map"',
    JSON: rb"(\xef\xbb\xbf)?\s*[\[{]",
}


def kind_of(path: Path) -> str:
    """Words that follow "it is", or nothing if the kind is not known."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return ""
    fitting = (kind for kind, start in _BEGINNINGS.items() if re.match(start, head, re.DOTALL))
    return next(fitting, "")


def without_litter(paths: Iterable[Path]) -> list[Path]:
    """Sorted, and without what macOS leaves in the folders that it copies or shows."""
    return sorted(p for p in paths if not (p.name.startswith("._") or p.name == ".DS_Store"))
