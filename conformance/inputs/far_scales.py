"""Values far from one, as gradients are. Only their scales show a floor or a limit on a scale."""

from collections.abc import Iterator

import numpy as np

from bitparity.conformance.core.plan import Labelled, Plan, narrow, ordinary_values
from bitparity.reference.formats.table import Format, get_format

# 2**-40 is below 1e-12, the lowest floor in common use. Under a much higher floor all its codes
# are zero, which does not tell how high.
_POWERS = {"tiny": (-24, -40), "boundaries": (32,)}
# Ordinary values lie within so many binades below and above one.
_BELOW, _ABOVE = 4, 10
# An ordinary scale lies between this and its reciprocal.
LARGE_SCALE = 2.0**13


def far_powers(check: str, formats: list[Format]) -> Iterator[int]:
    """The powers of two by which a check moves ordinary values, within all of `formats`."""
    least = max((each.emin + _BELOW for each in formats), default=-np.inf)
    most = min((each.emax - _ABOVE for each in formats), default=np.inf)
    return iter(dict.fromkeys(int(np.clip(n, least, most)) for n in _POWERS.get(check, ())))


def far_values(check: str, plan: Plan, format: Format | None = None) -> Labelled:
    """They lie within `format`, or else within the plan's dtype."""
    for power in far_powers(check, [format or get_format(plan.dtype)]):
        x = np.ldexp(ordinary_values(plan.plain_shape(), plan.dtype).astype(np.float64), power)
        yield f"values of about 2**{power}, under their own scale", narrow(x, plan.dtype)
