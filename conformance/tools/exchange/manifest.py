"""The files of an export: `manifest.json`, and a safetensors file for each side of each case."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import safetensors.torch
import torch

from bitparity.conformance.calling.frameworks import array_from, tensor_from
from bitparity.conformance.core.kernel import Claim
from bitparity.conformance.core.options import dtype_name
from bitparity.conformance.engine.declaring import Against, make_claim
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.errors import InputError

MANIFEST = "manifest.json"
MOST_BYTES = 1 << 33
_COMMON = (torch.float8_e4m3fn, torch.float8_e5m2)


class Tensor(pydantic.BaseModel):
    dtype: str
    shape: list[int]


class Call(pydantic.BaseModel):
    """One case. `file` is its name in `inputs/`, `expected/` and `outputs/`.

    `shapes` are the arguments that are a shape, stored as int64. `sha256` is of the inputs' file.
    """

    file: Annotated[str, pydantic.StringConstraints(pattern=r"^[0-9]{4,9}\.safetensors$")]
    check: str
    label: str
    is_ordinary: bool
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    shapes: list[str] = []
    sha256: str


class Manifest(pydantic.BaseModel):
    """`skipped` gives the reason for each check that has no case. `notes` are by check too."""

    version: Literal[1]
    contract: str
    options: dict[str, Any]
    declarations: dict[str, Any]
    signature: list[str]
    profile: str
    seed: int
    bitparity: str
    skipped: dict[str, str]
    notes: dict[str, list[str]] = {}
    cases: list[Call]


def absent_kernel(contract: Against, name: str, keywords: Mapping[str, Any]) -> Claim:
    if misplaced := {"name", "device", "origin"} & set(keywords):
        raise InputError(f"{misplaced.pop()} means nothing to an export; leave it out.")
    kernel = make_claim(contract, name, **keywords)
    # Judged as if on this CPU, a tensor core's sums would be held to IEEE float32.
    return replace(
        kernel, contract=kernel.contract.specialize("an unknown device", kernel.declared)
    )


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except OSError as error:
        why = error.strerror
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "literal_error":
            raise InputError(
                f"{path} has version {first['input']!r}, and this release reads 1; upgrade "
                "bitparity, or export again."
            ) from None
        why = f"{'.'.join(map(str, first['loc'])) or 'its top level'}: {first['msg']}"
    raise InputError(f"{path} cannot be read ({why}); give a folder that `bitparity export` wrote.")


def as_stored(array: Array) -> torch.Tensor:
    """Of the 8-bit floats, every safetensors reader knows two. The others go as their bytes."""
    tensor = tensor_from(array)
    is_rare = tensor.is_floating_point() and array.itemsize == 1 and tensor.dtype not in _COMMON
    return tensor.view(torch.uint8) if is_rare else tensor


def described(tensors: Mapping[str, torch.Tensor]) -> dict[str, Tensor]:
    return {n: Tensor(dtype=dtype_name(t.dtype), shape=list(t.shape)) for n, t in tensors.items()}


def load_arrays(path: Path) -> dict[str, Array]:
    """Raises ValueError, with a reason, for a file that cannot be used."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError("it is larger than the limit of 8 GiB")
        return {name: array_from(t) for name, t in safetensors.torch.load_file(path).items()}
    except (safetensors.SafetensorError, OSError, RuntimeError, TypeError, KeyError) as error:
        raise ValueError(str(error)) from None


def digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()
