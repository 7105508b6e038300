"""A chip's answers to the probe's vectors, and their file: an `.npz` with a JSON header."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import pydantic

from bitparity.conformance.calling.frameworks import array_from, tensor_from
from bitparity.conformance.engine.archives import ArchiveKind, dump_archive
from bitparity.conformance.tools.probe.experiments import (
    Experiments,
    approximation_inputs,
    conversion_inputs,
)
from bitparity.device.ops import single_instructions
from bitparity.device.ops.single_instructions import ROW_BYTES, Instruction
from bitparity.device.runtime.targets import Target
from bitparity.reference.base.arrays import Array, bits_of
from bitparity.reference.formats.table import get_format

VERSION = 1
_KIND = ArchiveKind("a probe's vectors", "`bitparity probe`", VERSION, most_bytes=1 << 28)


class Chip(Protocol):
    def matrix(self, instruction: Instruction, a: Array, b: Array, c: Array) -> Array: ...

    def scalar(self, instruction: Instruction, x: Array) -> Array: ...


@dataclass(frozen=True)
class TargetChip:
    target: Target

    def matrix(self, instruction: Instruction, a: Array, b: Array, c: Array) -> Array:
        operands = (tensor_from(each).to(self.target.device) for each in (a, b, c))
        return array_from(single_instructions.run_matrix(instruction, *operands))

    def scalar(self, instruction: Instruction, x: Array) -> Array:
        on_target = tensor_from(x).to(self.target.device)
        return array_from(single_instructions.run_scalar(instruction, on_target))


class Probed(pydantic.BaseModel):
    name: str
    kind: Literal["matrix", "conversion", "approximation"]
    subject: str


class Header(pydantic.BaseModel):
    version: int = VERSION
    machine: dict[str, str]
    caveat: str = ""
    instructions: list[Probed] = pydantic.Field(min_length=1, max_length=100)


@dataclass(frozen=True)
class Recording:
    """`vectors` has each instruction's bits: "EXPERIMENT.a" to ".d", or "x" and "y"."""

    header: Header
    vectors: dict[str, dict[str, Array]]


def record(
    chip: Chip, instructions: Iterable[Instruction], machine: dict[str, str], caveat: str = ""
) -> Recording:
    chosen = list(instructions)
    probed = [Probed.model_validate(vars(each)) for each in chosen]
    return Recording(
        Header(machine=machine, caveat=caveat, instructions=probed),
        {each.name: _vectors(chip, each) for each in chosen},
    )


def _vectors(chip: Chip, instruction: Instruction) -> dict[str, Array]:
    if instruction.kind != "matrix":
        inputs = conversion_inputs if instruction.kind == "conversion" else approximation_inputs
        x = inputs(instruction.subject)
        return {"x": bits_of(x), "y": bits_of(chip.scalar(instruction, x))}
    format = get_format(instruction.subject)
    vectors: dict[str, Array] = {}
    for name, operands in Experiments(format, 8 * ROW_BYTES // format.bits).all().items():
        arrays = *operands, chip.matrix(instruction, *operands)
        vectors |= {f"{name}.{x}": bits_of(each) for x, each in zip("abcd", arrays, strict=True)}
    return vectors


def dump(recording: Recording) -> bytes:
    arrays = {
        f"{instruction}:{name}": array
        for instruction, own in recording.vectors.items()
        for name, array in own.items()
    }
    return dump_archive(recording.header, arrays)


@contextmanager
def opened(path: Path) -> Iterator[Recording]:
    """An error in making sense of the recording blames the file."""
    with _KIND.reading(path) as (text, stored):
        header = Header.model_validate_json(text)
        vectors: dict[str, dict[str, Array]] = {each.name: {} for each in header.instructions}
        for key, array in stored.items():
            instruction, _, name = key.rpartition(":")
            vectors[instruction][name] = array
        yield Recording(header, vectors)
