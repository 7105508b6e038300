"""The MX formats by their specification, under each power-of-two scale rule."""

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.arithmetic import POWER_OF_TWO_RULES
from bitparity.reference.recipes.record import Recipe

_ELEMENTS = {
    "mxfp8_e4m3": "e4m3fn",
    "mxfp8_e5m2": "e5m2",
    "mxfp6_e2m3": "e2m3",
    "mxfp6_e3m2": "e3m2",
    "mxfp4": "e2m1",
    "mxint8": "mxint8",
}
ENTRIES = [
    Recipe(
        name=f"{family}.{rule}",
        element=element,
        scale_format="e8m0",
        block=32,
        scale_rule=rule,
        exact=True,
        nonfinite="poison",
        open_cases=("zero_block", "nonfinite"),
        source="OCP Microscaling Formats 1.0"
        + (", section 6.3" if rule == "floor" else f", with torchao 0.18's {rule.upper()} rule"),
        # torchao has no MXINT8, and gfloat has only the floor rule.
        evidence=Evidence.SOURCE if family == "mxint8" and rule != "floor" else Evidence.REAL_CODE,
    )
    for family, element in _ELEMENTS.items()
    for rule in POWER_OF_TWO_RULES
]
