"""A failing input as a file: arrays and a JSON header in an `.npz`, with no pickles."""

import hashlib
import io
import re
import zipfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pydantic

from bitparity.conformance.inputs.plan import Case, Inputs
from bitparity.conformance.kernel import Kernel
from bitparity.reference.arrays import bits_of
from bitparity.reference.errors import InputError

VERSION = 1
MOST_BYTES = 1 << 30


class Header(pydantic.BaseModel):
    version: int = VERSION
    contract: str
    options: dict[str, Any]
    kernel: str
    origin: str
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


def header_for(kernel: Kernel, check: str, case: Case, manner: str) -> Header:
    return Header(
        contract=kernel.contract.name,
        options=dict(kernel.contract.options),
        kernel=kernel.name,
        origin=kernel.origin,
        device=kernel.device,
        declarations=dict(kernel.declared),
        check=check,
        case=case.label,
        manner=manner,
        dtypes={name: array.dtype.name for name, array in case.inputs.items()},
    )


def dump(header: Header, inputs: Inputs) -> bytes:
    """Arrays are stored as their bits, since NumPy's own format does not know bfloat16."""
    arrays: dict[str, Any] = {name: bits_of(array) for name, array in inputs.items()}
    file = io.BytesIO()
    np.savez_compressed(
        file, header=np.frombuffer(header.model_dump_json().encode(), np.uint8), **arrays
    )
    return file.getvalue()


def dtype_named(name: str) -> np.dtype[Any]:
    dtype = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    if dtype.kind not in "iuf" and name != "bfloat16":
        raise ValueError(f"{name} is no numeric dtype")
    return dtype


def load(path: Path) -> tuple[Header, Inputs]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
                raise InputError(f"{path} unpacks to more than the limit of 1 GiB.")
        with np.load(path, allow_pickle=False) as stored:
            text = stored["header"].tobytes()
            version = pydantic.TypeAdapter(dict[str, Any]).validate_json(text).get("version")
            if version != VERSION:
                raise InputError(
                    f"{path} has version {version!r}, and this release reads {VERSION}; "
                    f"upgrade bitparity."
                )
            header = Header.model_validate_json(text)
            return header, {
                name: stored[name].view(dtype_named(dtype)) for name, dtype in header.dtypes.items()
            }
    except InputError:
        raise
    except Exception as error:
        why = str(error).partition("\n")[0]
        raise InputError(
            f"{path} cannot be read as a saved failure ({why}); give a file from a report's "
            f"failures folder."
        ) from None
