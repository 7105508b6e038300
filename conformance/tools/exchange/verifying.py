"""Judging the outputs that came back for an export, with the engine that judges any kernel."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np

from bitparity.conformance.adapters.importing import named
from bitparity.conformance.adapters.key_values import keywords_of
from bitparity.conformance.calling.examination import Ended, Examination, Observation
from bitparity.conformance.calling.modes import PLAIN
from bitparity.conformance.core.contract import EDGE_CHECKS
from bitparity.conformance.core.kernel import Claim
from bitparity.conformance.core.plan import Case
from bitparity.conformance.core.settings import RunOptions, Settings
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.engine.checks.table import checks_for
from bitparity.conformance.engine.commit import current_commit
from bitparity.conformance.engine.known import apply_known_failures, load_known_failures
from bitparity.conformance.engine.run import blank_result, run_check
from bitparity.conformance.tools.exchange.manifest import (
    Call,
    Manifest,
    absent_kernel,
    digest,
    load_arrays,
    read_manifest,
)
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reports.model.record import Environment, Record, Result, now
from bitparity.reports.views.text import first_few

_MOST_RELATED_ELEMENTS = 1 << 22


class _Unusable(Exception):
    """A case's outputs are missing, or cannot be read."""


def verify(cases: Path, outputs: Path, name: str, ran_on: str, options: RunOptions) -> Record:
    manifest = read_manifest(cases)
    given = manifest.options | manifest.declarations | keywords_of(options)
    against = named(options.contract, given)
    kernel = absent_kernel(against.contract or manifest.contract, name, against.keywords)
    if kernel.contract.name != manifest.contract:
        raise InputError(f"{cases} was exported for {manifest.contract}, not {options.contract}.")
    known = [entry for path in options.known_failures for entry in load_known_failures(path)]
    environment = Environment(
        started=now(),
        target=ran_on,
        profile=manifest.profile,
        seed=manifest.seed,
        versions={"bitparity": metadata.version("bitparity"), "exported by": manifest.bitparity},
        caveats=["The outputs came from files. bitparity did not see the kernel run."],
        commit=current_commit(),
    )
    results = list(_Verification(kernel, manifest, cases, outputs).results())
    for result in results:
        result.target = ran_on
        apply_known_failures(result, known, {"gpu": ran_on})
    return Record(environment=environment, results=results)


@dataclass(frozen=True)
class _Verification:
    kernel: Claim
    manifest: Manifest
    cases: Path
    outputs: Path

    def results(self) -> Iterator[Result]:
        manifest = self.manifest
        if self.outputs.resolve() == (self.cases / "expected").resolve():
            raise InputError(
                f"{self.outputs} holds the reference's own answers; name the folder that your "
                "kernel wrote."
            )
        answers = [self._answers(call) for call in manifest.cases]
        if twice := [" and ".join(each) for each in answers if len(each) > 1]:
            raise InputError(
                f"{self.outputs} holds two answers for {counted(len(twice), 'case')}: "
                f"{first_few(twice)}; remove those that the kernel's last run did not write."
            )
        if not any(answers):
            raise InputError(
                f"{self.outputs} holds no outputs; write a file there for each one in "
                f"{self.cases / 'inputs'}, under the same name."
            )
        settings = Settings.of(manifest.profile, manifest.seed)
        kernel = self._settled(Examination(self.kernel, settings))
        for check in checks_for(self.kernel.contract):
            if calls := [call for call in manifest.cases if call.check == check]:
                procedure = partial(self._judge, calls)
                outcome = run_check(kernel, check, settings, procedure=procedure)
                yield _naming_files(outcome.result)
            else:
                reason = manifest.skipped.get(check, "it was not exported")
                yield blank_result(self.kernel, check, "skip", reason)

    def _settled(self, examination: Examination) -> Claim:
        """Held to the way that its answers to the contract's probes show."""
        contract, answered = self.kernel.contract, []
        labels = {case.label for plan in examination.plans() for case in contract.probes(plan)}
        for call in self.manifest.cases:
            if call.label in labels:
                case = self._case(call)
                with suppress(ValueError, OSError):
                    answered.append((case, self._returned(call, case)))
        return replace(self.kernel, contract=contract.settled(answered))

    def _judge(self, calls: Sequence[Call], examination: Examination) -> None:
        examination.notes += self.manifest.notes.get(calls[0].check, [])
        problems, wrong = [], []
        for call in calls:
            try:
                observation = self._observe(examination, call)
            except _Unusable as problem:
                problems.append(str(problem))
                continue
            examination.count(observation)
            wrong += [call.file] if observation.mismatches else []
        if wrong:
            files = f"{len(wrong)} of {counted(len(calls), 'file')}"
            examination.notes.append(f"Wrong in {files}: {first_few(wrong)}.")
            examination.recorded = self._related_cases(examination, calls[0].check)
        if problems:
            some = f"{len(problems)} of {len(calls)} cases have no usable outputs"
            raise Ended("error", f"{some}: {first_few(problems)}.", cause="missing-outputs")

    def _related_cases(self, examination: Examination, check: str) -> list[Observation]:
        """Other checks' cases, in place of the calls that a diagnosis would make."""
        label = examination.failing[0].case.label
        dtype = next(_first_dtype(c) for c in self.manifest.cases if _label(c) == label)
        calls = [c for c in self.manifest.cases if c.check != check and _first_dtype(c) == dtype]
        calls = [c for c in calls if c.is_ordinary] + [c for c in calls if c.check in EDGE_CHECKS]
        observations: list[Observation] = []
        for call in calls:
            if sum(each.case.main.size for each in observations) < _MOST_RELATED_ELEMENTS:
                with suppress(_Unusable):
                    observations.append(self._observe(examination, call))
        return observations

    def _observe(self, examination: Examination, call: Call) -> Observation:
        case = self._case(call)
        try:
            return examination.judged(case, PLAIN, self._returned(call, case))
        except (ValueError, WrongSignature, OSError) as error:
            raise _Unusable(f"{call.file} ({error})") from None

    def _case(self, call: Call) -> Case:
        path, contract = self.cases / "inputs" / call.file, self.kernel.contract
        try:
            if digest(path.read_bytes()) != call.sha256:
                raise ValueError("it has changed since the export")
            arrays = load_arrays(path)
            arguments = [
                tuple(arrays[port.name].tolist()) if port.name in call.shapes else arrays[port.name]
                for port in contract.signature.inputs
            ]
            return Case(_label(call), contract.signature.inputs_from(arguments), call.is_ordinary)
        except (OSError, ValueError, KeyError, WrongSignature) as error:
            raise InputError(f"{path} cannot be used ({error}); export again.") from None

    def _raw_path(self, call: Call, output: str) -> Path:
        return self.outputs / f"{Path(call.file).stem}.{output}.bin"

    def _answers(self, call: Call) -> list[str]:
        """A file's name for each form in which the case is answered, even in part."""
        raw = [self._raw_path(call, name) for name in self.kernel.output_names]
        forms = ([self.outputs / call.file], raw)
        present = ([path.name for path in form if path.is_file()] for form in forms)
        return [names[0] for names in present if names]

    def _returned(self, call: Call, case: Case) -> dict[str, Array]:
        """From one safetensors file, or else from a file of raw bytes for each output."""
        names = self.kernel.output_names
        if not self._answers(call):
            raise ValueError("missing")
        if (self.outputs / call.file).is_file():
            arrays = load_arrays(self.outputs / call.file)
            if lacking := [name for name in names if name not in arrays]:
                raise ValueError(f"it has no tensor named {lacking[0]}")
            return {name: arrays[name] for name in names}
        storage, raw = self.kernel.contract.signature.storage(case.inputs), {}
        for name in names:
            path, stored = self._raw_path(call, name), storage[name]
            shape, dtype = stored.buffer_shape, stored.dtype
            if not path.is_file():
                raise ValueError(f"{path.name} is missing")
            size, wanted = path.stat().st_size, int(np.prod(shape)) * dtype.itemsize
            if size == 0 and 0 in stored.shape:
                # Earlier exports asked for no scales of an empty input.
                shape, wanted = (0,), 0
            if size != wanted:
                raise ValueError(f"{path.name} has {counted(size, 'byte')}, not {wanted:,}")
            raw[name] = np.frombuffer(path.read_bytes(), dtype).reshape(shape)
        return raw


def _first_dtype(call: Call) -> str:
    return next((tensor.dtype for tensor in call.inputs.values()), "")


def _label(call: Call) -> str:
    # The diagnosis takes labels that differ only in trailing numbers for one kind of input.
    return f"{call.label} [{Path(call.file).stem}]"


def _naming_files(result: Result) -> Result:
    def named(label: str) -> str:
        return re.sub(r" \[([0-9]+)\]$", r", in inputs/\1.safetensors", label)

    if failure := result.failure:
        failure.case = named(failure.case)
        if failure.figures.map:
            failure.figures.map.case = named(failure.figures.map.case)
    return result
