"""Arrays and a versioned JSON header in an `.npz`, with no pickles."""

import io
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from bitparity.reference.base.arrays import Array, bits_of
from bitparity.reference.base.errors import InputError

_LARGE_BYTES = 1 << 24


def dump_archive(header: pydantic.BaseModel, arrays: Mapping[str, Array]) -> bytes:
    """Arrays are stored as their bits, since NumPy's own format does not know bfloat16."""
    stored = {"header": np.frombuffer(header.model_dump_json().encode(), np.uint8)}
    stored |= {name: bits_of(array) for name, array in arrays.items()}
    # As `np.savez_compressed`, which would take a minute over the operands of a large GEMM.
    level = 1 if sum(array.nbytes for array in stored.values()) > _LARGE_BYTES else None
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=level) as archive:
        for name, array in stored.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return file.getvalue()


@dataclass(frozen=True)
class ArchiveKind:
    """`name` and `origin` tell the user what was wanted, and where such files come from."""

    name: str
    origin: str
    version: int
    most_bytes: int

    @contextmanager
    def reading(self, path: Path) -> Iterator[tuple[bytes, dict[str, Array]]]:
        """The header's text and the arrays. An error in making sense of them blames the file."""
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > self.most_bytes:
                    raise InputError(
                        f"{path} unpacks to more than the limit of {self.most_bytes / 2**30:g} GiB."
                    )
            with np.load(path, allow_pickle=False) as stored:
                text = stored["header"].tobytes()
                version = pydantic.TypeAdapter(dict[str, Any]).validate_json(text).get("version")
                if version != self.version:
                    raise InputError(
                        f"{path} has version {version!r}, and this release reads {self.version}; "
                        f"upgrade bitparity."
                    )
                arrays = {name: stored[name] for name in stored if name != "header"}
            yield text, arrays
        except InputError:
            raise
        except Exception as error:
            why = str(error).partition("\n")[0]
            raise InputError(
                f"{path} cannot be read as {self.name} ({why}); give a file from {self.origin}."
            ) from None
