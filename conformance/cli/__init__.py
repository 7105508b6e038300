"""The `bitparity` command. Each subcommand imports what it needs, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from bitparity.conformance.calling.startup import lasting_objects
from bitparity.conformance.calling.watchdog import DEFAULT_TIMEOUT, time_limit
from bitparity.conformance.cli import inspect_command, record_commands, supervisor
from bitparity.conformance.cli.arguments import (
    ContractName,
    ContractOptions,
    Device,
    Keywords,
    Profile,
    RunOptions,
    Spec,
    Target,
    Timeout,
    with_fields_as_options,
)
from bitparity.conformance.cli.report_command import ReportCommand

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
@with_fields_as_options
def run(
    target: Target = "auto",
    profile: Profile = "quick",
    library: Annotated[
        list[str] | None, typer.Option(help="Check this installed library instead.")
    ] = None,
    kernels: Annotated[
        str | None, typer.Option(help="A folder of .cu files in place of the shipped ones.")
    ] = None,
    *,
    options: RunOptions,
) -> None:
    """Check the in-tree CUDA kernels, or an installed library."""
    _run(options, target=target, profile=profile, sources=kernels, libraries=library or ())


@app.command(cls=ReportCommand)
@with_fields_as_options
def check(
    specs: Annotated[
        list[str],
        typer.Argument(
            metavar="KERNEL...", help="FILE.py[:function], module:function or FILE.cu[:kernel]."
        ),
    ],
    contract: ContractName = None,
    keywords: Keywords = None,
    device: Device = None,
    profile: Profile = "quick",
    *,
    options: RunOptions,
) -> None:
    """Check your own kernels."""
    _run(
        options,
        profile=profile,
        specs=specs,
        contract=contract,
        keywords=keywords or (),
        device=device,
    )


def _run(options: RunOptions, **selected: Any) -> None:
    from bitparity.reports.views.files import reporting_into

    # Before torch is imported, which takes seconds.
    with reporting_into(options.out):
        with lasting_objects():
            from bitparity.conformance.adapters.selection import Selection
            from bitparity.conformance.cli.running import run_suite

        raise typer.Exit(run_suite(Selection(**selected), options))


@app.command()
def new(
    contract: str,
    keywords: ContractOptions = None,
    cuda: Annotated[
        bool, typer.Option("--cuda", help="Print a .cu file instead of Python.")
    ] = False,
) -> None:
    """Print a stub of a kernel for a contract."""
    from bitparity.conformance.cli.stubs import stub

    typer.echo(stub(contract, keywords or (), cuda), nl=False)


@app.command()
def identify(
    spec: Spec,
    operation: Annotated[
        str, typer.Argument(help="quantize, cast, decode, pack, unpack or a GEMM contract.")
    ] = "quantize",
    keywords: Keywords = None,
    device: Device = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Find which recipe and layout, or which accumulation, a kernel follows."""
    from bitparity import conformance
    from bitparity.conformance.adapters.key_values import parse_keywords
    from bitparity.conformance.adapters.loading import load_function

    with time_limit(timeout):
        found = conformance.identify(
            load_function(spec), operation, **{"device": device} | parse_keywords(keywords or ())
        )
    typer.echo(str(found))
    raise typer.Exit(0 if found.matches else 1)


@app.command()
def replay(
    path: Annotated[Path, typer.Argument(help="A file from a report's failures folder.")],
    kernel: Annotated[
        str | None, typer.Option(help="The kernel. Needed unless you have checked it from here.")
    ] = None,
    device: Device = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Run a saved failure again."""
    with lasting_objects():
        from bitparity.conformance.cli import replaying

    with time_limit(timeout):
        raise typer.Exit(replaying.replay(path, kernel, device))


@app.command()
def bench(
    specs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KERNEL...]", help="Your own kernels, as for `check`."),
    ] = None,
    target: Target = "auto",
    pattern: Annotated[str | None, typer.Option("-k", help="Part of a job's name.")] = None,
    size: Annotated[
        int | None, typer.Option(help="Rows and columns of an input (16384 on a GPU).")
    ] = None,
    peers: Annotated[bool, typer.Option(help="Time other libraries too.")] = True,
    contract: ContractName = None,
    keywords: Keywords = None,
    out: Annotated[Path | None, typer.Option(help="A folder for the times and results.")] = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Check kernels, then time them beside a device copy and their peers."""
    from bitparity.conformance.adapters.selection import Selection
    from bitparity.conformance.cli.benching import run_bench

    selection = Selection(target, specs=specs or (), contract=contract, keywords=keywords or ())
    with time_limit(timeout):
        raise typer.Exit(run_bench(selection, pattern, size, peers, out))


@app.command()
def probe(
    target: Annotated[str, typer.Option(help="cuda, cuda:N, or host for its twins.")] = "cuda",
    out: Annotated[Path, typer.Option(help="The file for the vectors.")] = Path("probe.npz"),
    replay: Annotated[
        Path | None, typer.Option(help="Read saved vectors instead, which needs no GPU.")
    ] = None,
) -> None:
    """Find what a GPU's tensor cores, conversions and approximations really do."""
    from bitparity.conformance.cli.probing import run_probe

    raise typer.Exit(run_probe(target, out, replay))


@app.command("list")
def list_names(
    kind: Annotated[
        str,
        typer.Argument(
            help="contracts, formats, recipes, layouts, accumulations, checks, libraries or all."
        ),
    ] = "all",
) -> None:
    """List what can be checked."""
    from bitparity.conformance.cli.describing import listing

    typer.echo(listing(kind))


@app.command()
def explain(name: str, keywords: ContractOptions = None) -> None:
    """Print a contract's signature, arithmetic, edge rules, source and evidence."""
    from bitparity.conformance.cli.describing import explanation

    typer.echo(explanation(name, keywords or ()))


for command in (inspect_command.inspect, *record_commands.COMMANDS):
    app.command()(command)
app.command(cls=ReportCommand)(record_commands.verify)


def run_command() -> int:
    """In this process."""
    try:
        app(prog_name="bitparity")
    except SystemExit as ended:
        is_typers = isinstance(ended.__context__, typer.Exit)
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


def main() -> None:
    sys.exit(supervisor.supervise(sys.argv[1:]))
