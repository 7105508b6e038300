"""The `bitparity` command. Each subcommand imports what it needs, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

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

Profile = Annotated[str, typer.Option(help="quick, standard or exhaustive.")]
Pattern = Annotated[
    str | None, typer.Option("-k", help="A result's id, or a pytest -k expression.")
]
Tensors = Annotated[
    str | None, typer.Option(help="A safetensors file, a folder, or a Hugging Face model.")
]
Workers = Annotated[int | None, typer.Option("-n", min=1, max=256, help="Worker processes.")]
Out = Annotated[Path, typer.Option(help="The folder for the report.")]
Seed = Annotated[int, typer.Option(help="The seed of the random inputs.")]
Skip = Annotated[list[str] | None, typer.Option(help="A check to skip.")]
Known = Annotated[list[Path] | None, typer.Option(help="A TOML file of known failures.")]
Timeout = Annotated[float | None, typer.Option(help="Seconds that one call may take (120).")]
Sanitize = Annotated[
    str | None,
    typer.Option(
        help="Run under a compute-sanitizer tool: memcheck, racecheck, initcheck or synccheck."
    ),
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", help="An option or declaration, as KEY=VALUE.")
]
Device = Annotated[str | None, typer.Option(help="A torch device: cpu, cuda or cuda:N.")]
Spec = Annotated[str, typer.Argument(metavar="KERNEL", help="FILE.py:function or module:function.")]

_REPORT = Path("bitparity-report")


@app.command()
def run(
    target: Annotated[str, typer.Option(help="auto, cuda, cuda:N or host.")] = "auto",
    profile: Profile = "quick",
    pattern: Pattern = None,
    tensors: Tensors = None,
    library: Annotated[
        list[str] | None, typer.Option(help="Check this installed library instead.")
    ] = None,
    kernels: Annotated[
        str | None, typer.Option(help="A folder of .cu files in place of the shipped ones.")
    ] = None,
    workers: Workers = None,
    out: Out = _REPORT,
    seed: Seed = 0,
    skip: Skip = None,
    known_failures: Known = None,
    timeout: Timeout = None,
    sanitize: Sanitize = None,
) -> None:
    """Check the in-tree CUDA kernels, or an installed library."""
    from bitparity.conformance.cli.running import Job, run_suite
    from bitparity.conformance.selection import Selection

    selection = Selection(target=target, profile=profile, sources=kernels, libraries=library or ())
    job = Job(
        pattern, tensors, workers, out, seed, skip or (), known_failures or (), timeout, sanitize
    )
    raise typer.Exit(run_suite(selection, job))


@app.command()
def check(
    specs: Annotated[
        list[str],
        typer.Argument(
            metavar="KERNEL...", help="FILE.py[:function], module:function or FILE.cu[:kernel]."
        ),
    ],
    contract: Annotated[
        str | None, typer.Option(help="The contract, unless the kernel names its own.")
    ] = None,
    settings: Settings = None,
    device: Device = None,
    profile: Profile = "quick",
    pattern: Pattern = None,
    tensors: Tensors = None,
    workers: Workers = 1,
    out: Out = _REPORT,
    seed: Seed = 0,
    skip: Skip = None,
    known_failures: Known = None,
    timeout: Timeout = None,
    sanitize: Sanitize = None,
) -> None:
    """Check your own kernels."""
    from bitparity.conformance.cli.running import Job, run_suite
    from bitparity.conformance.selection import Selection

    selection = Selection(
        profile=profile, specs=specs, contract=contract, settings=settings or (), device=device
    )
    job = Job(
        pattern, tensors, workers, out, seed, skip or (), known_failures or (), timeout, sanitize
    )
    raise typer.Exit(run_suite(selection, job))


@app.command()
def new(
    contract: str,
    settings: Settings = None,
    cuda: Annotated[
        bool, typer.Option("--cuda", help="Print a .cu file instead of Python.")
    ] = False,
) -> None:
    """Print a stub of a kernel for a contract."""
    from bitparity.conformance.cli.stubs import stub

    typer.echo(stub(contract, settings or (), cuda), nl=False)


@app.command()
def identify(
    spec: Spec,
    operation: Annotated[str, typer.Argument(help="quantize, cast or pack.")] = "quantize",
    settings: Settings = None,
    device: Device = None,
) -> None:
    """Find which recipe and layout a kernel follows."""
    from bitparity.conformance import identification
    from bitparity.conformance.key_values import parse_settings
    from bitparity.conformance.loading import load_function

    found = identification.identify(
        load_function(spec), operation, **{"device": device} | parse_settings(settings or ())
    )
    typer.echo(str(found))
    raise typer.Exit(0 if found.matches else 1)


@app.command()
def replay(
    path: Annotated[Path, typer.Argument(help="A file from a report's failures folder.")],
    kernel: Annotated[
        str | None, typer.Option(help="The kernel, in place of the one that the file names.")
    ] = None,
    device: Device = None,
    timeout: Timeout = None,
) -> None:
    """Run a saved failure again."""
    from bitparity.conformance.cli.replaying import replay_in_a_process

    raise typer.Exit(replay_in_a_process(path, kernel, device, timeout))


@app.command("list")
def list_names(
    kind: Annotated[
        str, typer.Argument(help="contracts, formats, recipes, layouts, checks, libraries or all.")
    ] = "all",
) -> None:
    """List what can be checked."""
    from bitparity.conformance.cli.describing import listing

    typer.echo(listing(kind))


@app.command()
def explain(name: str, settings: Settings = None) -> None:
    """Print a contract's signature, arithmetic, edge rules, source and evidence."""
    from bitparity.conformance.cli.describing import explanation

    typer.echo(explanation(name, settings or ()))


def main() -> None:
    try:
        app()
    except Exception as error:
        from bitparity.reference.errors import BitparityError
        from bitparity.reports.text import printable

        if not isinstance(error, BitparityError):
            raise
        typer.echo(f"bitparity: {printable(str(error))}", err=True)
        sys.exit(2)
