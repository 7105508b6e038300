"""The user's own tensors, from safetensors files."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.base.errors import InputError, SetupError, first_line
from bitparity.reports.model import foreign_files
from bitparity.reports.model.foreign_files import kind_of, without_litter

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_INDEX = "*.safetensors.index*.json"
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d{1,6})\b.*)")
# A name that ends so was meant as a file's, and is not asked of the hub.
_FILE_ENDINGS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".json", ".npy", ".npz", ".gguf")
_CONVERT = "save its tensors with safetensors.torch.save_file"
_REMEDIES = {
    foreign_files.CHECKPOINT: f"bitparity opens none, since that can run code, so {_CONVERT}",
    foreign_files.INDEX: "give the folder that holds it",
    foreign_files.JSON: "give a .safetensors file, or the model's folder",
    foreign_files.POINTER: "run `git lfs pull`",
    foreign_files.NUMPY: "save its arrays with safetensors.numpy.save_file",
    foreign_files.GGUF: "give the model from which it was made",
    foreign_files.ARCHIVE: "unpack it first",
    foreign_files.COMPRESSED: "unpack it first",
}
_LEAST_FROM_A_TENSOR = 1 << 13
_MOST_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@cache
def locate(source: str) -> Path:
    """A file or folder as it is; a hub name is downloaded, or found in the hub's cache."""
    # Unlike those of Path, these do not raise on an unknown user or an impossible name.
    if os.path.exists(local := os.path.expanduser(source)):
        return Path(local).absolute()
    wanted = "give a .safetensors file, a folder of them, or a Hugging Face model name"
    if not _HUB_NAME.fullmatch(source) or source.endswith(_FILE_ENDINGS):
        raise InputError(f"tensors is {source!r}, which does not exist; {wanted}.")
    try:
        import huggingface_hub
    except ImportError:
        raise SetupError(
            f"tensors is {source!r}, which is no local path; to fetch it as a model name, "
            "pip install huggingface_hub."
        ) from None
    try:
        return Path(
            huggingface_hub.snapshot_download(source, allow_patterns=["*.safetensors", _INDEX])
        )
    except Exception as error:
        raise InputError(
            f"tensors is {source!r}, which is no local path, and the hub did not give it "
            f"({first_line(error)}); {wanted}."
        ) from None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="pt") as opened:
            yield opened
    except (safetensors.SafetensorError, OSError) as error:
        damaged = (
            f"{path} is damaged or is no safetensors file ({error}); download or save it again"
        )
        raise InputError(f"tensors: {_what_else(path) or damaged}.") from None


def _what_else(path: Path) -> str:
    """What the file is, if that is known and is not safetensors, and what to do about it."""
    kind = kind_of(path)
    if kind in ("", foreign_files.SAFETENSORS):
        return ""
    return f"{path} is {kind}; {_REMEDIES.get(kind, 'give a .safetensors file')}"


def _files_in(folder: Path) -> list[Path]:
    """All of a model, by its index and by its shards' own names."""
    paths = without_litter(folder.rglob("*.safetensors"))
    indexes = without_litter(folder.rglob(_INDEX))
    expected = {shard for index in indexes for shard in _shards_in(index)}
    for path in paths:
        if found := _SHARD.fullmatch(path.name):
            start, number, end, count = found.groups()
            # A few models count their shards from 0.
            first = 0 if path.with_name(f"{start}{0:0{len(number)}}{end}").exists() else 1
            numbers = range(first, first + int(count))
            expected |= {path.with_name(f"{start}{n:0{len(number)}}{end}") for n in numbers}
    if missing := sorted(path for path in expected if not os.path.isfile(path)):
        raise InputError(
            f"tensors: the model lacks {len(missing)} of its {len(expected)} shards, first "
            f"{missing[0]}; download it again, or name a single file."
        )
    return paths


def _shards_in(index: Path) -> set[Path]:
    try:
        return {
            index.parent / name for name in json.loads(index.read_bytes())["weight_map"].values()
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"tensors: {index} is damaged or is no index of shards ({first_line(error)}); download "
            f"it again."
        ) from None


@cache
def stored_tensors(source: str) -> tuple[StoredTensor, ...]:
    """Every floating-point tensor that is not empty."""
    place = locate(source)
    found = []
    for path in _files_in(place) if place.is_dir() else [place]:
        with _opened(path) as opened:
            for name in sorted(opened.keys()):
                piece = opened.get_slice(name)
                if piece.get_dtype() in _FLOAT_TYPES and math.prod(piece.get_shape()):
                    found.append(StoredTensor(path, name, tuple(piece.get_shape())))
    if not found:
        others = [path for path in without_litter(place.glob("*")) if path.is_file()]
        largest = max(others, key=lambda path: path.stat().st_size, default=None)
        remedy = (largest and _what_else(largest)) or "save some with safetensors.torch.save_file"
        raise InputError(
            f"tensors is {source!r}, which holds no floating-point tensor in a .safetensors file: "
            f"{remedy}."
        )
    return tuple(found)


def pieces(source: str, most: int | None, seed: int) -> Iterator[tuple[str, Array]]:
    """Labelled float32 matrices of whole rows: all of them, or about `most` elements."""
    if most is not None:
        yield from _sample(source, most, seed)
        return
    for tensor in stored_tensors(source):
        step = _leading_count(tensor, _MOST_AT_ONCE)
        for start in range(0, (tensor.shape or (1,))[0], step):
            yield _read(tensor, start, step)


@lru_cache(maxsize=2)
def _sample(source: str, most: int, seed: int) -> list[tuple[str, Array]]:
    tensors = stored_tensors(source)
    generator = np.random.default_rng(seed)
    count = min(len(tensors), most // _LEAST_FROM_A_TENSOR)
    # Large tensors are likelier, but a few biases and norm weights get in too.
    weights = np.sqrt([tensor.size for tensor in tensors])
    sample = []
    for chosen in sorted(
        generator.choice(len(tensors), count, replace=False, p=weights / weights.sum())
    ):
        tensor = tensors[chosen]
        step = _leading_count(tensor, most // count)
        start = int(generator.integers(max((tensor.shape or (1,))[0] - step, 0) + 1))
        label, matrix = _read(tensor, start, step)
        # One slice of a stack of matrices can still be far too much.
        rows = max(1, most // count // matrix.shape[1])
        first = int(generator.integers(max(len(matrix) - rows, 0) + 1))
        sample.append((label, matrix[first : first + rows].copy()))
    return sample


def _leading_count(tensor: StoredTensor, elements: int) -> int:
    return max(1, elements // math.prod(tensor.shape[1:]))


def _read(tensor: StoredTensor, start: int, count: int) -> tuple[str, Array]:
    if not tensor.shape:
        with _opened(tensor.path) as opened:
            return tensor.name, opened.get_tensor(tensor.name).float().numpy().reshape(1, 1)
    stop = min(start + count, tensor.shape[0])
    with _opened(tensor.path) as opened:
        values = opened.get_slice(tensor.name)[start:stop].float().numpy()
    return f"{tensor.name}[{start}:{stop}]", values.reshape(-1, values.shape[-1])
