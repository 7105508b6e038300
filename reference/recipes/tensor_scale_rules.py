"""The records and options of the rules that choose one scale for a tensor. No arithmetic."""

from dataclasses import dataclass

from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.table import Format, get_format

AMAX_CHOICES = ("max", "most_recent")
MOST_MARGIN = 64
LOG2_SCALES = (-32, 31)

_TE = "NVIDIA/TransformerEngine transformer_engine/"
_GRAPHCORE_NAMES = {"float8_143": "e4m3fnuz", "float8_152": "e5m2fnuz"}


@dataclass(frozen=True, kw_only=True)
class DelayedRule:
    """One update of delayed scaling. An amax that is 0, NaN or inf keeps the old scale."""

    name: str
    formula: str = "quotient"
    skips_nan: bool = True
    rests_when_idle: bool = False
    inf_inverts: bool = False
    amax_choice: str = "max"
    summary: str
    notes: tuple[str, ...] = ()
    source: str
    evidence: Evidence = Evidence.HARDWARE


DELAYED_RULES = {
    rule.name: rule
    for rule in (
        DelayedRule(
            name="delayed.te",
            summary="delayed scaling, as the CUDA kernel for one history does it",
            source=f"{_TE}common/recipe/delayed_scaling.cu @d0067d0",
        ),
        DelayedRule(
            name="delayed.te_bulk",
            rests_when_idle=True,
            summary="delayed scaling, as the bulk kernel does it: PyTorch's default",
            source=f"{_TE}common/recipe/delayed_scaling.cu @d0067d0",
        ),
        DelayedRule(
            name="delayed.te_python",
            formula="reciprocal",
            skips_nan=False,
            summary="delayed scaling, as the Python fallback does it in eager mode",
            source=f"{_TE}pytorch/quantization.py @d0067d0",
        ),
        DelayedRule(
            name="delayed.te_2022",
            formula="power_of_two",
            skips_nan=False,
            inf_inverts=True,
            amax_choice="most_recent",
            summary="delayed scaling with powers of two, as until September 2023",
            notes=(
                "A quotient that overflows gives a scale of inf.",
                "The library takes a float32 log2, which can round up just below a power "
                "of two and double the scale. This rule reads the exponent.",
            ),
            source=f"{_TE}pytorch/fp8.py @996ea16",
            evidence=Evidence.REAL_CODE,
        ),
    )
}


def fp8_format(format: object) -> Format:
    return get_format(one_of("format", get_format(format).name, ("e4m3fn", "e5m2")))


def as_epsilon(value: object, argument: str = "epsilon") -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2.0**127:
        raise InputError(
            f"{argument} is {value!r}; give a finite number of 0 or more, such as 1e-6."
        )
    return float(value)


def float8(format: object) -> Format:
    """Graphcore's names are accepted, beside those of the formats with the same codes."""
    name = _GRAPHCORE_NAMES.get(str(format)) or get_format(format).name
    return get_format(one_of("format", name, [*_GRAPHCORE_NAMES.values(), *_GRAPHCORE_NAMES]))
