"""`bitparity probe`: record a chip or open a recording, and print what it shows."""

from pathlib import Path

from bitparity.conformance.tools.probe import recording
from bitparity.conformance.tools.probe.findings import findings_of
from bitparity.device.ops.single_instructions import instructions_of
from bitparity.device.runtime.gpu import architecture_of
from bitparity.device.runtime.targets import get_target
from bitparity.reference.base.errors import InputError, SetupError
from bitparity.reports.views.ownership import require_replaceable
from bitparity.reports.views.text import printable
from bitparity.reports.views.writing import prepare_folder, write_files

_OF_THE_HOST = "These are the host target's twins of mma.sync. They say nothing about a GPU."


def run_probe(target_name: str, out: Path, replay: Path | None) -> int:
    if replay is None:
        recorded = _record(target_name, out)
        findings = findings_of(recorded)
    else:
        with recording.opened(replay) as recorded:
            findings = findings_of(recorded)
    header = recorded.header
    lines = [*filter(None, [", ".join(header.machine.values()), header.caveat]), ""]
    width = max(len(finding.instruction) for finding in findings)
    for finding in findings:
        for number, line in enumerate(finding.lines):
            lines.append(f"{'' if number else finding.instruction:{width}}  {line}")
    unknown = [finding.instruction for finding in findings if not finding.is_known]
    lines += ["", f"Not as known: {', '.join(unknown)}." if unknown else "All is as known."]
    if replay is None:
        lines.append(f"The vectors are in {out}, which `bitparity probe --replay` reads.")
    print(printable("\n".join(lines)))
    return int(bool(unknown))


def _record(target_name: str, out: Path) -> recording.Recording:
    target = get_target(target_name)
    machine, architecture = target.describe(), architecture_of(target.device)
    if not (instructions := instructions_of(architecture)):
        raise SetupError(f"the GPU is {architecture}, and the probe's instructions need sm_80.")
    if out.is_dir():
        raise InputError(f"out is {str(out)!r}, which is a folder; name a file, such as probe.npz.")
    require_replaceable([out])
    prepare_folder(out.parent)
    caveat = _OF_THE_HOST if architecture == "host" else ""
    recorded = recording.record(recording.TargetChip(target), instructions, machine, caveat)
    write_files({out: recording.dump(recorded)})
    return recorded
