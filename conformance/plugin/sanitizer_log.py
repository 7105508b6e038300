"""What a sanitiser has reported about a worker."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bitparity.conformance.calling.caller import Misbehaviour

ON_HOST = "BITPARITY_HOST_SANITIZER"

_HOST_FINDING = re.compile(r"^SUMMARY: AddressSanitizer: (.*)|^(.*: runtime error: .*)", re.M)
_FINDING = re.compile(
    r"========= (?:Error: |Warning: )?(Invalid|Uninitialized|Race|Barrier error|Potential).*"
)
_LINES_SHOWN = 4


@contextmanager
def keeping_host_findings(descriptor: int) -> Iterator[None]:
    """The host's sanitisers write to stderr and end the process, which loses pytest's capture."""
    if ON_HOST not in os.environ:
        yield
        return
    captured = os.dup(2)
    os.dup2(descriptor, 2)
    try:
        yield
    finally:
        os.dup2(captured, 2)
        os.close(captured)


def host_finding(last_words: str) -> str | None:
    found = _HOST_FINDING.search(last_words)
    # The folder of a source is the temporary one in which it was built.
    return re.sub(r"(?<!\S)/\S*/", "", found[1] or found[2]) if found else None


class SanitizerLog:
    """What compute-sanitizer has reported since the last look."""

    def __init__(self) -> None:
        name = os.environ.get("BITPARITY_SANITIZER_LOG")
        self.path, self.read = name and Path(name), 0

    def raise_for_news(self) -> None:
        if not self.path or not self.path.exists():
            return
        text = self.path.read_text(errors="replace")
        news, self.read = text[self.read :], len(text)
        if found := _FINDING.search(news):
            lines = news[found.start() :].replace("=========", "").splitlines()[:_LINES_SHOWN]
            raise Misbehaviour(
                "sanitizer", f"compute-sanitizer reports: {' '.join(' '.join(lines).split())}"
            )
