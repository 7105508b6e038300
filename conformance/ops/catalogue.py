"""Contracts by name. A format, recipe or layout has its contracts as soon as it is in its table."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.options import Options
from bitparity.conformance.ops.cast.decode import Decode
from bitparity.conformance.ops.cast.encode import Cast
from bitparity.conformance.ops.fused.table import OPERATIONS, fused_contract, fused_fields
from bitparity.conformance.ops.gemm.block_scaled import BlockScaledGemm
from bitparity.conformance.ops.gemm.contiguous import ContiguousGemm
from bitparity.conformance.ops.gemm.scaled import ScaledGemm
from bitparity.conformance.ops.gemm.weight_only import WeightOnlyGemm
from bitparity.conformance.ops.layout.containers import DequantizeBlocks, PackBlocks, UnpackBlocks
from bitparity.conformance.ops.layout.gptq import GptqCheckpoint
from bitparity.conformance.ops.layout.packing import Pack, Unpack
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.dequantize import Dequantize
from bitparity.conformance.ops.scale.table import SCALE_RULES, scale_contract, scale_fields
from bitparity.conformance.ops.stats.contract import Statistics
from bitparity.reference.base.errors import InputError, unknown_name
from bitparity.reference.formats.table import FORMATS, get_format
from bitparity.reference.layouts.containers import CONTAINERS
from bitparity.reference.layouts.table import LAYOUTS
from bitparity.reference.recipes.table import RECIPES


@dataclass(frozen=True)
class Family:
    """The contracts `<family>/<subject>`. `fields` turns options into arguments of `make`."""

    make: Callable[..., Contract]
    fields: Callable[[str, Options], dict[str, Any]]
    subjects: Callable[[], Iterable[str]]


def _cast_formats() -> list[str]:
    return [name for name in FORMATS if name != "fp32"]


def _with_containers(
    of_arrays: type[Pack | Unpack | Dequantize],
    subjects: Mapping[str, object],
    of_blocks: type[PackBlocks | UnpackBlocks | DequantizeBlocks],
    containers: list[str],
) -> Family:
    def fields(subject: str, options: Options) -> dict[str, Any]:
        return (of_blocks if subject in CONTAINERS else of_arrays).fields_from(subject, options)

    def make(**fields: Any) -> Contract:
        return of_blocks(**fields) if "container" in fields else of_arrays(**fields)

    return Family(make, fields, lambda: [*subjects, *containers])


_GEMMS: dict[str, type[ScaledGemm | WeightOnlyGemm | BlockScaledGemm]] = {
    "fp8": ScaledGemm,
    "int8": ScaledGemm,
    "weight_only": WeightOnlyGemm,
    "block_scaled": BlockScaledGemm,
}


def _gemm(name: str, **fields: Any) -> Contract:
    is_contiguous = fields["options"].get("experts") == "contiguous"
    return (ContiguousGemm if is_contiguous else _GEMMS[name.partition("/")[2]])(
        name=name, **fields
    )


FAMILIES = {
    "cast": Family(Cast, Cast.fields_from, _cast_formats),
    "decode": Family(Decode, Decode.fields_from, _cast_formats),
    "fused": Family(fused_contract, fused_fields, OPERATIONS.keys),
    "quantize": Family(Quantize, Quantize.fields_from, RECIPES.keys),
    "dequantize": _with_containers(Dequantize, RECIPES, DequantizeBlocks, list(CONTAINERS)),
    "scale": Family(scale_contract, scale_fields, SCALE_RULES.keys),
    "pack": _with_containers(
        Pack, LAYOUTS, PackBlocks, [n for n, c in CONTAINERS.items() if not c.decode_only]
    ),
    "unpack": _with_containers(Unpack, LAYOUTS, UnpackBlocks, list(CONTAINERS)),
    "gemm": Family(
        _gemm,
        lambda subject, options: _GEMMS[subject].fields_from(subject, options),
        _GEMMS.keys,
    ),
    "checkpoint": Family(GptqCheckpoint, GptqCheckpoint.fields_from, lambda: ["gptq"]),
    "stats": Family(Statistics, Statistics.fields_from, lambda: ["tensor"]),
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
