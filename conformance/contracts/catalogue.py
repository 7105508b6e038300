"""Contracts by name. A format, recipe or layout has its contracts as soon as it is in its table."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from bitparity.conformance.contracts.base import Contract
from bitparity.conformance.contracts.cast import Cast
from bitparity.conformance.contracts.decode import Decode
from bitparity.conformance.contracts.dequantize import Dequantize
from bitparity.conformance.contracts.fused_cast import FusedCast
from bitparity.conformance.contracts.options import Options
from bitparity.conformance.contracts.packing import Pack, Unpack
from bitparity.conformance.contracts.quantize import Quantize
from bitparity.conformance.contracts.scale_rules import SCALE_RULES, scale_contract, scale_fields
from bitparity.reference.errors import InputError, unknown_name
from bitparity.reference.formats import FORMATS, get_format
from bitparity.reference.layouts import LAYOUTS
from bitparity.reference.recipes import RECIPES


@dataclass(frozen=True)
class Family:
    """The contracts `<family>/<subject>`. `fields` turns options into arguments of `make`."""

    make: Callable[..., Contract]
    fields: Callable[[str, Options], dict[str, Any]]
    subjects: Callable[[], Iterable[str]]


def _cast_formats() -> list[str]:
    return [name for name in FORMATS if name != "fp32"]


FAMILIES = {
    "cast": Family(Cast, Cast.fields_from, _cast_formats),
    "decode": Family(Decode, Decode.fields_from, _cast_formats),
    "fused": Family(FusedCast, FusedCast.fields_from, lambda: ["cast"]),
    "quantize": Family(Quantize, Quantize.fields_from, RECIPES.keys),
    "dequantize": Family(Dequantize, Dequantize.fields_from, RECIPES.keys),
    "scale": Family(scale_contract, scale_fields, SCALE_RULES.keys),
    "pack": Family(Pack, Pack.fields_from, LAYOUTS.keys),
    "unpack": Family(Unpack, Unpack.fields_from, LAYOUTS.keys),
}
# Users' own contracts, by their full names.
REGISTERED: dict[str, Family] = {}


def contract_names() -> list[str]:
    shipped = [
        f"{name}/{subject}" for name, family in FAMILIES.items() for subject in family.subjects()
    ]
    return [*shipped, *REGISTERED]


def get_contract(
    name: str, options: Mapping[str, Any] | None = None, also_known: Collection[str] = ()
) -> Contract:
    """`also_known` lists the caller's other keywords, to suggest for a misspelt option."""
    prefix, _, subject = str(name).partition("/")
    if prefix in ("cast", "decode"):
        try:
            subject = get_format(subject).name
        except InputError:
            raise unknown_name("contract", name, contract_names()) from None
    family = FAMILIES.get(prefix) or REGISTERED.get(str(name))
    if family is None or subject not in family.subjects():
        raise unknown_name("contract", name, contract_names())
    name = f"{prefix}/{subject}"
    reader = Options(options or {})
    fields = family.fields(subject, reader)
    reader.refuse_the_rest(name, also_known)
    return family.make(name=name, options=reader.changed, defaults=reader.defaults, **fields)
