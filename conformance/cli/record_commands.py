"""The commands that work on files, with no kernel to call. Each imports what it needs."""

from pathlib import Path
from typing import Annotated

import typer

from bitparity.conformance.cli.arguments import (
    REPORT,
    Keywords,
    Known,
    Out,
    Profile,
    Seed,
    Skip,
    Tensors,
)

_RECORD_HELP = "A results.json, or its folder."


def report(
    records: Annotated[list[Path], typer.Argument(metavar="RECORD...", help=_RECORD_HELP)],
    out: Annotated[
        Path | None,
        typer.Option(help=f"The folder for the report: one record's own, or else {REPORT}."),
    ] = None,
    merge: Annotated[
        bool | None,
        typer.Option("--merge/--columns", help="By default, only parts of one run are merged."),
    ] = None,
    label: Annotated[list[str] | None, typer.Option(help="The name of each column.")] = None,
) -> None:
    """Render a record, merge shards, or show records side by side."""
    from bitparity.conformance.cli import reporting

    raise typer.Exit(reporting.report(records, out, merge, label or (), REPORT))


def diff(
    old: Annotated[Path, typer.Argument(help=_RECORD_HELP)],
    new: Annotated[Path, typer.Argument(help=_RECORD_HELP)],
    allow_untested: Annotated[
        bool, typer.Option("--allow-untested", help="Lost coverage is no regression.")
    ] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
) -> None:
    """List what changed between two records. Exits 1 on a regression."""
    from bitparity.reports import diff_records, read_record

    found = diff_records(read_record(old), read_record(new), allow_untested)
    typer.echo(found.markdown() if markdown else str(found))
    raise typer.Exit(int(found.regressed))


def schema() -> None:
    """Print the JSON Schema of results.json."""
    from bitparity.reports.model.schema import schema_text

    typer.echo(schema_text(), nl=False)


def export(
    contract: str,
    out: Annotated[Path, typer.Option(help="A new or empty folder.")] = Path("bitparity-cases"),
    keywords: Keywords = None,
    profile: Profile = "quick",
    seed: Seed = 0,
    tensors: Tensors = None,
    skip: Skip = None,
) -> None:
    """Write a contract's inputs and expected outputs, for a kernel outside Python."""
    from bitparity.conformance.cli.exchanging import export_cases

    export_cases(contract, keywords or (), profile, seed, tensors, skip or [], out)


def verify(
    cases: Annotated[Path, typer.Argument(help="The folder that `export` wrote.")],
    outputs: Annotated[
        Path | None, typer.Argument(help="The kernel's outputs, if not in CASES/outputs.")
    ] = None,
    name: Annotated[str, typer.Option(help="The kernel's name in the report.")] = "external",
    ran_on: Annotated[str, typer.Option(help="What it ran on, for the report.")] = "external",
    out: Out = REPORT,
    known_failures: Known = None,
) -> None:
    """Judge the outputs that a kernel gave for exported inputs."""
    from bitparity.reports.views.files import reporting_into

    with reporting_into(out):
        from bitparity.conformance.cli.exchanging import verify_outputs

        answers = outputs or cases / "outputs"
        raise typer.Exit(verify_outputs(cases, answers, name, ran_on, out, known_failures or ()))


COMMANDS = (report, diff, schema, export)
