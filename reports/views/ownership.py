"""Telling the files that bitparity wrote from anybody else's, by how they begin.

No list of files is kept, so this also holds for a copied folder and for an earlier release's.
"""

import os
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

from bitparity.reference.base.errors import InputError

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
