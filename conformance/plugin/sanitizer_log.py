"""In a worker under compute-sanitizer: what the tool has reported since the last look."""

import os
import re
from pathlib import Path

from bitparity.conformance.calling.caller import Misbehaviour

_FINDING = re.compile(
    r"========= (?:Error: |Warning: )?(Invalid|Uninitialized|Race|Barrier error|Potential).*"
)
_LINES_SHOWN = 4


class SanitizerLog:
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
