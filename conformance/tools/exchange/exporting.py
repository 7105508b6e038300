"""Writing the cases that the checks would put to a kernel, with the reference's answers."""

import shutil
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np

from bitparity.conformance.calling.examination import Ended, Examination, Observation
from bitparity.conformance.calling.modes import PLAIN, CallMode
from bitparity.conformance.core.contract import VALUE_CHECKS
from bitparity.conformance.core.kernel import Claim
from bitparity.conformance.core.plan import Case
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.checks.table import PROCEDURES, checks_for
from bitparity.conformance.judging.judge import correct_outputs
from bitparity.conformance.tools.exchange.manifest import (
    MANIFEST,
    Call,
    Manifest,
    described,
    digest,
    dump_arrays,
)
from bitparity.reference.base.errors import InputError
from bitparity.reports.views.writing import prepare_folder, write_files, writing

# The others watch how a kernel behaves while it runs.
_EXPORTED = ("values", *VALUE_CHECKS, "shapes", "sizes", "tensors")
_FOLDERS = ("inputs", "expected", "outputs")


class _Dictation(Examination):
    """Hands each case to `take` where an examination would call the kernel."""

    def __init__(self, kernel: Claim, settings: Settings, take: Callable[[Case], None]) -> None:
        super().__init__(kernel, settings)
        self._take = take
        self._stood_in: set[object] = set()

    def run(self, case: Case, manner: CallMode = PLAIN, *, quietly: bool = False) -> Observation:
        note = "Inputs that the recipe refuses with an error were not tried."
        if not self.contract.refuses(case.inputs):
            self.cases += 1
            self._take(case)
            self._add_stand_in(case)
        elif note not in self.notes:
            self.notes.append(note)
        return Observation(case, manner, {}, [])

    def _add_stand_in(self, case: Case) -> None:
        """One for each shape, since it is not known yet which outputs will go unjudged."""
        place = self.contract.signature.shape_of(case.inputs), case.main.dtype
        if place not in self._stood_in and (stand_in := self.stand_in_for(case)):
            self._stood_in.add(place)
            self._take(stand_in)


def export(kernel: Claim, settings: Settings, folder: Path) -> Manifest:
    """The manifest is written last, so a folder that has one is whole."""
    prepare_folder(folder)
    if any(folder.iterdir()):
        raise InputError(f"out is {str(folder)!r}, which is not empty; choose another folder.")
    manifest = Manifest(
        contract=kernel.contract.name,
        options=kernel.contract.options.changed(),
        declarations=dict(kernel.declared),
        signature=kernel.expected_signature().splitlines(),
        profile=settings.profile.name,
        seed=settings.seed,
        bitparity=metadata.version("bitparity"),
        skipped={},
        cases=[],
    )
    # Of two exports that both found the folder empty, one fails here.
    with writing(folder):
        for name in _FOLDERS:
            (folder / name).mkdir()
    try:
        for check in checks_for(kernel.contract):
            if reason := _export_check(kernel, settings, check, manifest, folder):
                manifest.skipped[check] = reason
        if not manifest.cases:
            raise InputError("every check is skipped, so there is nothing to export.")
        write_files({folder / MANIFEST: manifest.model_dump_json(indent=1).encode()})
    except BaseException:
        for name in _FOLDERS:
            shutil.rmtree(folder / name, ignore_errors=True)
        raise
    return manifest


def _export_check(
    kernel: Claim, settings: Settings, check: str, manifest: Manifest, folder: Path
) -> str | None:
    """Returns the reason, if it is skipped."""
    if check not in _EXPORTED:
        return "it needs a kernel that bitparity can call"
    if check in (*settings.skip, *kernel.skip):
        return "skipped on request"
    dictation = _Dictation(kernel, settings, partial(_write, kernel, check, manifest, folder))
    try:
        PROCEDURES[check](dictation)
    except Ended as ended:
        return str(ended)
    if dictation.notes:
        manifest.notes[check] = dictation.notes
    return None if dictation.cases else " ".join(dictation.notes) or "there was nothing to compare"


def _write(kernel: Claim, check: str, manifest: Manifest, folder: Path, case: Case) -> None:
    contract, file = kernel.contract, f"{len(manifest.cases):04}.safetensors"
    arguments = contract.signature.by_name(contract.signature.arguments(case.inputs))
    inputs = {
        name: np.asarray(given, np.int64) if isinstance(given, tuple) else np.asarray(given)
        for name, given in arguments.items()
    }
    answer = correct_outputs(contract, case.inputs)
    outputs = {name: np.asarray(answer[name]) for name in kernel.output_names}
    stored = dump_arrays(inputs)
    write_files(
        {folder / "inputs" / file: stored, folder / "expected" / file: dump_arrays(outputs)}
    )
    manifest.cases.append(
        Call(
            file=file,
            check=check,
            label=case.label,
            is_ordinary=case.is_ordinary,
            inputs=described(inputs),
            outputs=described(outputs),
            shapes=[name for name, given in arguments.items() if isinstance(given, tuple)],
            sha256=digest(stored),
        )
    )
