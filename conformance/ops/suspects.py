"""Suspects that several operations share."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.ops.wording import ROUNDING_WORDS
from bitparity.reference.base.arrays import Array
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.formats.table import DETERMINISTIC_ROUNDINGS, FORMATS, Format
from bitparity.reference.layouts.record import ROLES, Layout
from bitparity.reference.layouts.table import LAYOUTS
from bitparity.reference.recipes.arithmetic import flush


def convention(option: str, value: object, text: str, contract: Contract) -> Suspect:
    shown = str(value).lower().replace("+", "").replace(" ", "")
    return Suspect(f"{option}={shown}", option, text, contract, declare={option: value})


def other_option(contract: Contract, option: str, value: object, text: str) -> Suspect:
    return convention(option, value, text, contract.with_options(**{option: value}))


_ROUNDING_TEXTS = {
    "nearest_even": "ties round to even",
    "ties_away": "ties round away from zero",
    "ties_toward_zero": "ties round toward zero",
}


def rounding_suspects(current: str, changed: Callable[[str], Contract]) -> Iterator[Suspect]:
    for rounding in DETERMINISTIC_ROUNDINGS:
        if rounding != current and current != "stochastic":
            text = _ROUNDING_TEXTS.get(rounding, f"values round {ROUNDING_WORDS[rounding]}")
            yield convention("rounding", rounding, text, changed(rounding))


def overflow_suspects(
    format: Format, current: str, changed: Callable[[str], Contract]
) -> Iterator[Suspect]:
    if current == "nonfinite":
        yield convention("overflow", "saturate", "overflow saturates", changed("saturate"))
    elif format.nan_code is not None:
        result = "infinity" if format.specials == "ieee" else "NaN"
        text = f"overflow gives {result} instead of saturating"
        yield convention("overflow", "nonfinite", text, changed("nonfinite"))


def same_size(format: Format) -> Iterator[Format]:
    for other in FORMATS.values():
        if other != format and (other.bits, other.code_dtype) == (format.bits, format.code_dtype):
            yield other


def changing(name: str, change: Callable[[Array], Array]) -> Callable[[Inputs], Inputs]:
    def prepare(inputs: Inputs) -> Inputs:
        with np.errstate(all="ignore"):
            return inputs | {name: np.asarray(change(inputs[name]))}

    return prepare


def input_suspects(contract: Contract) -> Iterator[Suspect]:
    """What can happen to `x` before any arithmetic."""

    def through(format: str, rounding: str) -> Callable[[Inputs], Inputs]:
        return changing("x", lambda x: decode(encode(x, format, rounding=rounding), format))

    for format, dtype in (("fp32", "float32"), ("fp16", "float16"), ("bf16", "bfloat16")):
        for rounding, verb in (("nearest_even", "rounded"), ("toward_zero", "truncated")):
            text = f"it rounds twice: the input is first {verb} to {dtype}"
            yield Suspect(
                f"input-{verb}-to-{dtype}", "input", text, contract, through(format, rounding)
            )
    text = "subnormal float32 inputs are flushed to zero, as under fast math"
    flushed = changing("x", lambda x: flush(x.astype(np.result_type(x, np.float32))))
    yield Suspect("flushed-inputs", "input", text, contract, flushed)


def other_layouts(current: Layout, format: Format, option: str | None = None) -> Iterator[Layout]:
    """Those that could be meant instead: as a quantiser's `option`, or else in `current`'s role."""
    if option == "scale_layout":
        roles = {"scales"}
    elif option == "code_layout":
        roles = {"codes", "weights"} if format.kind == "integer" else {"codes"}
    else:
        roles = set(ROLES) if current.role == "any" else {current.role}
    for layout in LAYOUTS.values():
        is_relevant = layout.role in (*roles, "any") and layout.item in (None, format.name)
        # A layout's own contract says which codes and words it takes, so those must agree too.
        is_alike = option or (
            layout.word == current.word and layout.format.code_dtype == current.format.code_dtype
        )
        if layout != current and layout.holds(format) and is_relevant and is_alike:
            yield layout


def misread(
    name: str, storage: Callable[[Inputs], Storage], layout: Layout
) -> Callable[[Inputs], Inputs]:
    """An input as it looks to a kernel that takes its buffer for another layout."""

    def prepare(inputs: Inputs) -> Inputs:
        written = storage(inputs)
        buffer = written.write(inputs[name]).reshape(-1)
        return inputs | {name: replace(written, layout=layout).read(name, buffer)[0]}

    return prepare


def tensor_wide_suspects(contract: Contract, name: str) -> Iterator[Suspect]:
    changes: dict[str, tuple[str, Callable[[Array], Array]]] = {
        "tensor-scale-inverted": (f"it takes {name} for its reciprocal", lambda scale: 1 / scale),
        "tensor-scale-ignored": (f"it ignores {name}", np.ones_like),
    }
    if contract.signature.experts:
        changes["first-expert-scale"] = (
            f"it uses the first expert's {name} for every expert",
            lambda scale: np.broadcast_to(scale[:1], scale.shape),
        )
    for cause, (text, change) in changes.items():
        yield Suspect(cause, "tensor scale", text, contract, changing(name, change))


def other_contract(name: str, aspect: str, text: str, contract: Contract) -> Suspect:
    """The kernel follows the contract `name`, which differs in its format, layout or rule."""
    subject = name.partition("/")[2]
    return Suspect(f"{aspect}={subject}", aspect, text, contract, declare={"contract": name})
