"""Every command and its arguments. Each imports what it needs, so that `--help` is quick."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Exit, Option

from bitparity.conformance.calling.startup import lasting_objects
from bitparity.conformance.cli.arguments import (
    InspectOptions,
    ReportCommand,
    SuiteOptions,
    with_options,
)
from bitparity.conformance.core.settings import REPORT, RunOptions

_KERNEL = ("contract", "keywords", "device")
_INPUTS = ("profile", "seed", "tensors", "skip")
_SUITE = (*_INPUTS, "known_failures", "timeout", "shard", "out")
_RECORD = "A results.json, its folder, or a gzipped record."
_FUNCTION = "FILE.py:function or module:function."
_SPECS = "FILE.py[:function], module:function or FILE.cu[:kernel]."

ContractOptions = Annotated[
    list[str] | None, Option("--set", help="An option of the contract, as KEY=VALUE.")
]

app = typer.Typer(
    help=(
        "Check low-precision kernels bit for bit. Exit status: 0 conforms, 1 does not, 2 wrong "
        "call or set-up."
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command(cls=ReportCommand)
@with_options("target", "libraries", "sources", *_SUITE)
def run(options: SuiteOptions) -> None:
    """Check the in-tree CUDA kernels, or an installed library."""
    with lasting_objects():
        from bitparity.conformance.cli.running import run_suite

    raise Exit(run_suite(options))


@app.command(cls=ReportCommand)
@with_options(*_KERNEL, "example", *_SUITE)
def check(
    specs: Annotated[list[str], Argument(metavar="KERNEL...", help=_SPECS)],
    watch: Annotated[bool, Option("--watch", help="Check again on each save.")] = False,
    *,
    options: SuiteOptions,
) -> None:
    """Check your own kernels."""
    with lasting_objects():
        from bitparity.conformance.cli.running import run_suite

    options = replace(options, specs=specs)
    if watch:
        from bitparity.conformance.cli.watching import check_on_each_save

        check_on_each_save(options, run_command)
    raise Exit(run_suite(options))


@app.command(cls=ReportCommand)
@with_options("example", "keywords", "device", *_SUITE)
def compare(
    old: Annotated[str, Argument(help=_FUNCTION)],
    new: Annotated[str, Argument(help=_FUNCTION)],
    options: SuiteOptions,
) -> None:
    """Check that a new kernel gives the very bits of an old one."""
    with lasting_objects():
        from bitparity.conformance.adapters.importing import named
        from bitparity.conformance.cli.forking import start_server
        from bitparity.conformance.cli.running import run_suite

    start_server()
    against = named(old if ":" in old else f"{old}:", {"example": options.example}, word="like")
    raise Exit(run_suite(replace(options, specs=[new + against.clause], example=None)))


@app.command()
def new(
    contract: str,
    keywords: ContractOptions = None,
    cuda: Annotated[bool, Option("--cuda", help="Print a .cu file instead of Python.")] = False,
) -> None:
    """Print a stub of a kernel for a contract."""
    from bitparity.conformance.cli.describing import stub

    typer.echo(stub(contract, keywords or (), cuda), nl=False)


@app.command()
@with_options("keywords", "device", "timeout")
def identify(
    spec: Annotated[str, Argument(metavar="KERNEL", help=_FUNCTION)],
    operation: Annotated[
        str, Argument(help="quantize, cast, decode, pack, unpack or a GEMM contract.")
    ] = "quantize",
    *,
    options: RunOptions,
) -> None:
    """Find which recipe and layout, or which accumulation, a kernel follows."""
    from bitparity.conformance.adapters.importing import load_function
    from bitparity.conformance.adapters.key_values import parse_keywords
    from bitparity.conformance.tools.identification.identify import identify

    keywords = {"device": options.device} | parse_keywords(options.keywords)
    found = identify(load_function(spec), operation, **keywords)
    typer.echo(str(found))
    raise Exit(0 if found.matches else 1)


@app.command()
@with_options("device", "timeout")
def replay(
    path: Annotated[Path, Argument(help="A file from a report's failures folder.")],
    kernel: Annotated[
        str | None, Option(help="The kernel. Needed unless you have checked it from here.")
    ] = None,
    *,
    options: RunOptions,
) -> None:
    """Run a saved failure again."""
    with lasting_objects():
        from bitparity.conformance.cli import replaying

    raise Exit(replaying.replay(path, kernel, options.device))


@app.command()
@with_options("target", "contract", "example", "keywords", "timeout")
def bench(
    specs: Annotated[list[str] | None, Argument(metavar="[KERNEL...]", help=_SPECS)] = None,
    pattern: Annotated[
        str | None, Option("-k", help="Part of a job's name, or several joined by ' or '.")
    ] = None,
    size: Annotated[
        int | None, Option(help="Rows and columns of an input (16384 on a GPU).")
    ] = None,
    peers: Annotated[bool, Option(help="Time other libraries too.")] = True,
    against: Annotated[
        list[str] | None,
        Option(metavar="LIBRARY", help="Only the jobs with a twin in it, and only those peers."),
    ] = None,
    out: Annotated[Path | None, Option(help="A folder for the times and results.")] = None,
    *,
    options: RunOptions,
) -> None:
    """Check kernels, then time them beside a device copy and their peers."""
    from bitparity.conformance.cli.measuring import run_bench

    options = replace(options, specs=specs or ())
    raise Exit(run_bench(options, pattern, size, peers, out, against or ()))


@app.command()
def probe(
    target: Annotated[str, Option(help="cuda, cuda:N, or host for its twins.")] = "cuda",
    out: Annotated[Path, Option(help="The file for the vectors.")] = Path("probe.npz"),
    replay: Annotated[
        Path | None, Option(help="Read saved vectors instead, which needs no GPU.")
    ] = None,
) -> None:
    """Find what a GPU's tensor cores, conversions and approximations really do."""
    from bitparity.conformance.cli.measuring import run_probe

    raise Exit(run_probe(target, out, replay))


@app.command("list")
def list_names(
    kind: Annotated[
        str,
        Argument(
            help="contracts, formats, recipes, layouts, accumulations, checks, libraries or all."
        ),
    ] = "all",
) -> None:
    """List what can be checked."""
    from bitparity.conformance.cli.describing import listing

    typer.echo(listing(kind))


@app.command()
@with_options("example", "keywords")
def explain(name: str, *, options: RunOptions) -> None:
    """Print a contract's signature, arithmetic, edge rules, source and evidence."""
    from bitparity.conformance.cli.describing import explanation

    typer.echo(explanation(name, options.keywords, options.example))


@app.command()
@with_options(*_KERNEL, "timeout", "out")
def inspect(
    model: Annotated[str, Argument(help="A Hugging Face text model: its name or folder.")],
    options: InspectOptions,
) -> None:
    """Run a model forward and backward under a policy, and show where it loses precision."""
    from bitparity.conformance.cli.inspecting import inspect_model

    raise Exit(inspect_model(model, options))


@app.command()
def report(
    records: Annotated[list[Path], Argument(metavar="RECORD...", help=_RECORD)],
    out: Annotated[
        Path | None, Option(help=f"The folder for the report: one record's own, or else {REPORT}.")
    ] = None,
    merge: Annotated[
        bool | None,
        Option("--merge/--columns", help="By default, only parts of one run are merged."),
    ] = None,
    label: Annotated[list[str] | None, Option(help="A column's name, if not its folder's.")] = None,
    update: Annotated[
        bool, Option("--update", help="Join runs of any commits; each check's latest result stays.")
    ] = False,
) -> None:
    """Render a record, merge shards, or show records side by side."""
    from bitparity.conformance.cli import reporting

    raise Exit(reporting.report(records, out, merge, label or (), update))


@app.command()
def diff(
    old: Annotated[Path, Argument(help=_RECORD)],
    new: Annotated[Path, Argument(help=_RECORD)],
    allow_untested: Annotated[
        bool, Option("--allow-untested", help="Lost coverage is no regression.")
    ] = False,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown.")] = False,
) -> None:
    """List what changed between two records. Exits 1 on a regression."""
    from bitparity.reports import diff_records, read_record

    found = diff_records(read_record(old), read_record(new), allow_untested)
    typer.echo(found.markdown() if markdown else str(found))
    raise Exit(int(found.regressed))


@app.command()
def matrix(
    records: Annotated[list[Path], Argument(metavar="RECORD...", help=_RECORD)],
    out: Annotated[Path, Option(help="The file for the page.")] = Path("libraries.html"),
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown instead.")] = False,
) -> None:
    """Write one page of libraries by contract, to publish."""
    from bitparity.conformance.cli.publishing import publish

    typer.echo(publish(records, None if markdown else out))


@app.command()
def schema() -> None:
    """Print the JSON Schema of results.json."""
    from bitparity.reports.model.record import schema_text

    typer.echo(schema_text(), nl=False)


@app.command()
@with_options("example", "keywords", *_INPUTS)
def export(
    contract: str,
    out: Annotated[Path, Option(help="A new or empty folder.")] = Path("bitparity-cases"),
    *,
    options: RunOptions,
) -> None:
    """Write a contract's inputs and expected outputs, for a kernel outside Python."""
    from bitparity.conformance.tools.exchange.exporting import export_cases

    typer.echo(export_cases(contract, options, out))


@app.command(cls=ReportCommand)
@with_options("contract", "example", "known_failures", "out")
def verify(
    cases: Annotated[Path, Argument(help="The folder that `export` wrote.")],
    outputs: Annotated[
        Path | None, Argument(help="The kernel's outputs, if not in CASES/outputs.")
    ] = None,
    name: Annotated[str, Option(help="The kernel's name in the report.")] = "external",
    ran_on: Annotated[str, Option(help="What it ran on, for the report.")] = "external",
    *,
    options: RunOptions,
) -> None:
    """Judge the outputs that a kernel gave for exported inputs."""
    from bitparity.conformance.tools.exchange import verifying
    from bitparity.reports.views.files import write_report
    from bitparity.reports.views.terminal import render_terminal

    answers = outputs or cases / "outputs"
    record = verifying.verify(cases, answers, name, ran_on, options)
    write_report(record, options.out)
    print(render_terminal(record, options.out))
    raise Exit(0 if record.passed else 1)


def run_command() -> int:
    """In this process."""
    try:
        app(prog_name="bitparity")
    except SystemExit as ended:
        is_typers = isinstance(ended.__context__, Exit)
        if isinstance(ended.code, int) and (ended.code or is_typers):
            return ended.code
        typer.echo(f"bitparity: a kernel's code called sys.exit({ended.code!r}).", err=True)
    except Exception as error:
        from bitparity.reference.base.errors import BitparityError
        from bitparity.reports.views.text import printable

        if not isinstance(error, BitparityError):
            raise
        typer.echo(f"bitparity: {printable(str(error))}", err=True)
    return 2
