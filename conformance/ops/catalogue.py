"""Contracts by name. A format, recipe or layout has its contracts as soon as it is in its table."""

import importlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from bitparity.conformance.core.contract import OPERATIONS, Contract
from bitparity.reference.base.errors import InputError, unknown_name
from bitparity.reference.formats.table import get_format

# To import a module registers its contracts, its suspects and whatever else it adds.
MODULES = (
    "cast.encode",
    "cast.decode",
    "quantize.suspects",
    "quantize.dequantize",
    "layout.packing",
    "layout.containers",
    "layout.gptq",
    "scale.delayed",
    "scale.tensor_scales",
    "scale.graphcore_casts",
    "fused.forward",
    "fused.of_codes",
    "fused.quantizing",
    "gemm.scaled",
    "gemm.weight_only",
    "gemm.block_scaled",
    "gemm.shapes",
    "gemm.suspects",
    "stats.contract",
    "cast.symptoms",
    "quantize.symptoms",
    "fused.symptoms",
    "gemm.symptoms",
)
for _module in MODULES:
    importlib.import_module(f"{__package__}.{_module}")

Create = Callable[[str, Mapping[str, Any]], Contract]
# Those from `register_contract`.
REGISTERED: dict[str, Create] = {}


def contract_names(family: str = "") -> list[str]:
    """All of them family by family, or those of one family, such as "cast"."""
    shipped = [name for operation in OPERATIONS for name in operation.names()]
    names = [*sorted(shipped, key=lambda name: name.partition("/")[0]), *REGISTERED]
    return [name for name in names if family in ("", name.partition("/")[0])]


def get_contract(name: str, options: Mapping[str, Any] | None = None) -> Contract:
    family, _, subject = str(name).partition("/")
    if family in ("cast", "decode"):
        with suppress(InputError):
            subject = get_format(subject).name
    plain = f"{family}/{subject}"
    if plain in REGISTERED:
        return REGISTERED[plain](plain, options or {})
    for operation in OPERATIONS:
        if plain in operation.names():
            return operation.create(plain, options or {})
    raise unknown_name("contract", name, contract_names())
