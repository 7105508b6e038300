"""A watcher that saves a model's tensors for `bitparity run --tensors`."""

import re
import zlib
from pathlib import Path

import safetensors.torch
import torch

from bitparity.reference.base.errors import whole_number
from bitparity.reports.views.writing import prepare_folder, write_files

_VERSION = "1"
_NAME_AT_MOST = 150


class TensorSaver:
    """Writes a safetensors file at once for each tensor, the first `most` times that it passes."""

    def __init__(self, folder: str | Path, most: int = 1) -> None:
        self.folder, self._most = Path(folder), whole_number("most", most, 1)
        self._times: dict[str, int] = {}
        prepare_folder(self.folder)

    @property
    def saved(self) -> int:
        return sum(self._times.values())

    def __call__(self, layer: str, tensor_name: str, matrix: torch.Tensor, iteration: int) -> None:
        name = f"{layer}.{tensor_name}"
        times = self._times.get(name, 0)
        if times == self._most:
            return
        self._times[name] = times + 1
        # The checksum keeps apart names that differ only in what a file name cannot hold.
        stem = re.sub(r"[^A-Za-z0-9_.]+", "-", name)[-_NAME_AT_MOST:].lstrip(".")
        contents = safetensors.torch.save(
            {f"{name}@{iteration}": matrix.cpu().contiguous()}, {"bitparity_version": _VERSION}
        )
        file = f"{stem}-{zlib.crc32(name.encode()):08x}-{times}.safetensors"
        write_files({self.folder / file: contents})
