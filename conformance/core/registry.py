"""Which class serves which contracts."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from bitparity.conformance.core.contract import Contract

Kind = TypeVar("Kind", bound=type[Contract])


@dataclass(frozen=True)
class Operation:
    family: str
    subjects: Collection[str]
    kind: type[Contract]

    def create(self, name: str, given: Mapping[str, Any]) -> Contract:
        model: Any = self.kind.__dataclass_fields__["options"].type
        return self.kind.of(name, model.read(name, given))


OPERATIONS: list[Operation] = []


def operation(family: str, subjects: Collection[str]) -> Callable[[Kind], Kind]:
    """The class serves `family/subject` for each subject. A table of subjects may grow later."""

    def register(kind: Kind) -> Kind:
        OPERATIONS.append(Operation(family, subjects, kind))
        return kind

    return register
