"""`bitparity export` and `bitparity verify`."""

import shlex
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from bitparity.conformance.adapters.key_values import parse_keywords
from bitparity.conformance.core.checks import check_names
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.commit import current_commit
from bitparity.conformance.engine.known import apply_known_failures, load_known_failures
from bitparity.conformance.tools.exchange.exporting import export
from bitparity.conformance.tools.exchange.manifest import absent_kernel, read_manifest
from bitparity.conformance.tools.exchange.verifying import Verification
from bitparity.reports.model.record import Environment, Record, now
from bitparity.reports.views.files import write_report
from bitparity.reports.views.summary import render_terminal
from bitparity.reports.views.text import printable


def export_cases(
    contract: str,
    keywords: Sequence[str],
    profile: str,
    seed: int,
    tensors: str | None,
    skip: Sequence[str],
    out: Path,
) -> None:
    kernel = absent_kernel(contract, "external", parse_keywords(keywords))
    manifest = export(kernel, Settings.of(profile, seed, tensors, check_names("skip", skip)), out)
    lines = [
        *manifest.signature,
        f"Wrote {len(manifest.cases):,} cases to {out / 'inputs'}.",
        f"Put the outputs for each into {out / 'outputs'}, under the same name.",
        f"Then: bitparity verify {shlex.quote(str(out))}",
    ]
    print(printable("\n".join(lines)))


def verify_outputs(
    cases: Path, outputs: Path, name: str, ran_on: str, out: Path, known_failures: Sequence[Path]
) -> int:
    manifest = read_manifest(cases)
    kernel = absent_kernel(manifest.contract, name, manifest.options | manifest.declarations)
    known = [entry for path in known_failures for entry in load_known_failures(path)]
    environment = Environment(
        started=now(),
        target=ran_on,
        profile=manifest.profile,
        seed=manifest.seed,
        versions={"bitparity": metadata.version("bitparity"), "exported by": manifest.bitparity},
        caveats=["The outputs came from files. bitparity did not see the kernel run."],
        commit=current_commit(),
    )
    results = list(Verification(kernel, manifest, cases, outputs).results())
    for result in results:
        result.target = ran_on
        apply_known_failures(result, known, {"gpu": ran_on})
    record = Record(environment=environment, results=results)
    write_report(record, out)
    print(render_terminal(record, out))
    return 0 if record.passed else 1
