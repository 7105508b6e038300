"""One part of a cause."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    id: str
    kind: Literal["convention", "fault"]
    text: str
    declare: Mapping[str, Any] = field(default_factory=dict)
