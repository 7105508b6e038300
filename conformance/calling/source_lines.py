"""The line of a kernel's own source at which it raised, crashed or hung."""

import re
from collections.abc import Iterable
from pathlib import Path

# Here the kernel's frames end, and those of whatever called it begin.
_CALLER = "/conformance/calling/examination.py"
# A kernel's fault is not in Python, in an array library or in bitparity, even if it surfaces there.
_NOT_THE_KERNELS = re.compile(
    r"^<|/lib/python3[.\w]*/(?!\w+-packages/)|-packages/(torch|numpy|triton|jax|cupy|bitparity)/"
)
_OURS = tuple(f"{Path(__file__).parents[2] / name}/" for name in ("conformance", "device"))
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)


def source_line(frames: Iterable[tuple[str, object, str]]) -> str:
    """As "kernel.py:12 in quantize", from files, lines and functions, the innermost first.

    Empty if no frame is the kernel's own.
    """
    for file, line, function in frames:
        if _CALLER in file:
            break
        if not _NOT_THE_KERNELS.search(file) and not file.startswith(_OURS):
            return f"{Path(file).name}:{line} in {function}"
    return ""


def dumped_source_line(dump: str) -> str:
    """The same from what faulthandler wrote, which has a paragraph for each thread."""
    thread = next((each for each in dump.split("\n\n") if _CALLER in each), "")
    # faulthandler spells any character past ASCII as an escape.
    thread = re.sub(r"\\(x[\da-f]{2}|u[\da-f]{4})", lambda m: chr(int(m[1][1:], 16)), thread)
    return source_line(_DUMPED_FRAME.findall(thread))
