"""Writing the cases that the checks would put to a kernel, with the reference's answers."""

import shlex
import shutil
from importlib import metadata
from pathlib import Path

import numpy as np
from safetensors.torch import save

from bitparity.conformance.adapters.importing import named
from bitparity.conformance.adapters.key_values import keywords_of
from bitparity.conformance.calling.examination import Ended, Examination, Observation
from bitparity.conformance.calling.modes import PLAIN, CallMode
from bitparity.conformance.core.contract import VALUE_CHECKS
from bitparity.conformance.core.kernel import Claim
from bitparity.conformance.core.plan import Case
from bitparity.conformance.core.settings import RunOptions, Settings
from bitparity.conformance.engine.checks.table import PROCEDURES, checks_for
from bitparity.conformance.judging.judge import correct_outputs
from bitparity.conformance.tools.exchange.manifest import (
    MANIFEST,
    Call,
    Manifest,
    absent_kernel,
    as_stored,
    described,
    digest,
)
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reports.model.foreign_files import without_litter
from bitparity.reports.views.text import printable
from bitparity.reports.views.writing import prepare_folder, write_files, writing

# The others watch how a kernel behaves while it runs.
_EXPORTED = ("values", *VALUE_CHECKS, "shapes", "sizes", "tensors")
_FOLDERS = ("inputs", "expected", "outputs")


class _Exporter(Examination):
    """Writes each case of one check to files, where an examination would call the kernel."""

    def __init__(
        self, kernel: Claim, settings: Settings, check: str, manifest: Manifest, folder: Path
    ) -> None:
        super().__init__(kernel, settings)
        self._check, self._manifest, self._folder = check, manifest, folder
        self._stood_in: set[object] = set()

    def export(self) -> str | None:
        """Returns the reason, if the check is skipped."""
        if self._check not in _EXPORTED:
            return "it needs a kernel that bitparity can call"
        if self.skips(self._check):
            return "skipped on request"
        try:
            PROCEDURES[self._check](self)
        except Ended as ended:
            return str(ended)
        if self.notes:
            self._manifest.notes[self._check] = self.notes
        return None if self.cases else " ".join(self.notes) or "there was nothing to compare"

    def run(self, case: Case, mode: CallMode = PLAIN, *, quietly: bool = False) -> Observation:
        note = "Inputs that the recipe refuses with an error were not tried."
        if not self.contract.refuses(case.inputs):
            self.cases += 1
            self._write(case)
            self._add_stand_in(case)
        elif note not in self.notes:
            self.notes.append(note)
        return Observation(case, mode, {}, [])

    def _add_stand_in(self, case: Case) -> None:
        """One for each shape, since it is not known yet which outputs will go unjudged."""
        place = self.contract.signature.shape_of(case.inputs), case.main.dtype
        if place not in self._stood_in and (stand_in := self.stand_in_for(case)):
            self._stood_in.add(place)
            if any(x.tobytes() != case.inputs[n].tobytes() for n, x in stand_in.inputs.items()):
                self._write(stand_in)

    def _write(self, case: Case) -> None:
        signature, file = self.contract.signature, f"{len(self._manifest.cases):04}.safetensors"
        arguments = signature.by_name(signature.arguments(case.inputs))
        shapes = [name for name, given in arguments.items() if isinstance(given, tuple)]
        inputs = {
            name: as_stored(np.asarray(given, np.int64 if name in shapes else None))
            for name, given in arguments.items()
        }
        answer = correct_outputs(self.contract, case.inputs)
        outputs = {name: as_stored(np.asarray(answer[name])) for name in self.kernel.output_names}
        stored, folder = save(inputs), self._folder
        write_files({folder / "inputs" / file: stored, folder / "expected" / file: save(outputs)})
        call = Call(
            file=file,
            check=self._check,
            label=case.label,
            is_ordinary=case.is_ordinary,
            inputs=described(inputs),
            outputs=described(outputs),
            shapes=shapes,
            sha256=digest(stored),
        )
        self._manifest.cases.append(call)


def export_cases(contract: str, options: RunOptions, folder: Path) -> str:
    """Returns the signature, and what to do next."""
    against = named(contract, keywords_of(options))
    kernel = absent_kernel(against.contract or contract, "external", against.keywords)
    again = ["--contract", contract, "--example", str(options.example)] if against.clause else []
    manifest = export(kernel, options.settings(), folder)
    lines = [
        *manifest.signature,
        f"Wrote {counted(len(manifest.cases), 'case')} to {folder / 'inputs'}.",
        f"Put the outputs for each into {folder / 'outputs'}, under the same name.",
        f"Then: bitparity verify {shlex.join([str(folder), *again])}",
    ]
    return printable("\n".join(lines))


def export(kernel: Claim, settings: Settings, folder: Path) -> Manifest:
    """The manifest is written last, so a folder that has one is whole."""
    prepare_folder(folder)
    if without_litter(folder.iterdir()):
        raise InputError(f"out is {str(folder)!r}, which is not empty; choose another folder.")
    manifest = Manifest(
        version=1,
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
            if reason := _Exporter(kernel, settings, check, manifest, folder).export():
                manifest.skipped[check] = reason
        if not manifest.cases:
            raise InputError("every check is skipped, so there is nothing to export.")
        write_files({folder / MANIFEST: manifest.model_dump_json(indent=1).encode()})
    except BaseException:
        for name in _FOLDERS:
            shutil.rmtree(folder / name, ignore_errors=True)
        raise
    return manifest
