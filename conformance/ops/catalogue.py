"""Contracts by name. A format, recipe or layout has its contracts as soon as it is in its table."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.registry import OPERATIONS
from bitparity.reference.base.errors import InputError, unknown_name
from bitparity.reference.formats.table import get_format

# Each module in an operation's folder registers its contracts, suspects and symptoms.
_FOLDERS = "cast layout scale quantize fused stats gemm cache attention moe torch_lines"
for _folder in _FOLDERS.split():
    for _module in pkgutil.iter_modules([str(Path(__file__).with_name(_folder))]):
        importlib.import_module(f"{__package__}.{_folder}.{_module.name}")

Create = Callable[[str, Mapping[str, Any]], Contract]
# Those from `register_contract`.
REGISTERED: dict[str, Create] = {}


def contract_names(family: str = "") -> list[str]:
    """All of them family by family, or those of one family, such as "cast"."""
    in_order = sorted(OPERATIONS, key=lambda each: each.family)
    names = [*(f"{each.family}/{s}" for each in in_order for s in each.subjects), *REGISTERED]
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
        if family == operation.family and subject in operation.subjects:
            return operation.create(plain, options or {})
    raise unknown_name("contract", name, contract_names())
