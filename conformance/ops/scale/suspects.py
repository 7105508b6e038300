"""What the scale rules' suspects share: another value of an option."""

from collections.abc import Iterator
from typing import Any

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.ops.suspects import other_option
from bitparity.reference.recipes.tensor_scale_rules import AMAX_CHOICES

_ALTERNATIVES: dict[str, tuple[Any, ...]] = {
    "amax_choice": AMAX_CHOICES,
    "margin": (0, 1, 2, 3, 4),
    "power_of_two": (False, True),
    "nan_on_overflow": (False, True),
}
_OTHER_FORMAT = {"e4m3fn": "e5m2", "e5m2": "e4m3fn", "e4m3fnuz": "e5m2fnuz", "e5m2fnuz": "e4m3fnuz"}


def other_options(contract: Contract) -> Iterator[Suspect]:
    own = contract.options.values()
    for option, values in (_ALTERNATIVES | {"format": (_OTHER_FORMAT[own["format"]],)}).items():
        for value in values:
            if own.get(option, value) != value:
                yield other_option(contract, option, value, f"its {option} is {value}")
