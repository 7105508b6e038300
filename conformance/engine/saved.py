"""A failing input as a file: arrays and a JSON header in an `.npz`, with no pickles."""

import hashlib
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pydantic

from bitparity.conformance.core.kernel import Claim
from bitparity.conformance.core.plan import Case, Inputs
from bitparity.conformance.engine.archives import ArchiveKind, dump_archive
from bitparity.conformance.engine.origins import portable_origin
from bitparity.reports.model.record import Result, Text

VERSION = 1
MOST_BYTES = 1 << 30
_KIND = ArchiveKind("a saved failure", "a report's failures folder", VERSION, MOST_BYTES)


class Header(pydantic.BaseModel):
    version: int = VERSION
    contract: str
    options: dict[str, Any]
    kernel: Text
    origin: Text
    device: str
    declarations: dict[str, Any]
    check: str
    case: str
    manner: str
    dtypes: dict[str, str]


def file_name(result_id: str) -> str:
    """A safe path within a report. The digest keeps apart ids that differ only in punctuation."""
    readable = re.sub(r"[^A-Za-z0-9_.]+", "-", result_id)[:120]
    return f"failures/{readable}-{hashlib.sha256(result_id.encode()).hexdigest()[:6]}.npz"


def attach(outcomes: Iterable[tuple[Result, bytes | None]]) -> dict[str, bytes]:
    """Names each failure's saved input in its result, and returns those files by name."""
    files = {}
    for result, contents in outcomes:
        if contents and result.failure:
            result.failure.saved_as = file_name(result.id)
            files[result.failure.saved_as] = contents
    return files


def header_for(kernel: Claim, check: str, case: Case, manner: str) -> Header:
    return Header(
        contract=kernel.contract.name,
        options=kernel.contract.options.changed(),
        kernel=kernel.name,
        origin=portable_origin(kernel.origin),
        device=kernel.device,
        declarations=dict(kernel.declared),
        check=check,
        case=case.label,
        manner=manner,
        dtypes={name: name_of(array.dtype) for name, array in case.inputs.items()},
    )


def dump(header: Header, inputs: Inputs) -> bytes:
    return dump_archive(header, inputs)


@cache
def name_of(dtype: np.dtype[Any]) -> str:
    """NumPy works it out in Python each time."""
    return dtype.name


def dtype_named(name: str) -> np.dtype[Any]:
    is_narrow_float = name.startswith(("bfloat16", "float8_"))
    dtype = np.dtype(getattr(ml_dtypes, name) if is_narrow_float else name)
    if dtype.kind not in "biuf" and not is_narrow_float:
        raise ValueError(f"{name} is no numeric dtype")
    return dtype


def load(path: Path) -> tuple[Header, Inputs]:
    with _KIND.reading(path) as (text, stored):
        header = Header.model_validate_json(text)
        return header, {
            name: stored[name].view(dtype_named(dtype)) for name, dtype in header.dtypes.items()
        }
