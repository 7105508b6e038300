"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

REPORT = Path("bitparity-report")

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
        help="Run under a compute-sanitizer tool (memcheck, racecheck, initcheck or synccheck), "
        "or on the host under g++'s address and undefined-behaviour sanitisers (address)."
    ),
]
Keywords = Annotated[
    list[str] | None, typer.Option("--set", help="An option or declaration, as KEY=VALUE.")
]
Device = Annotated[str | None, typer.Option(help="A torch device: cpu, cuda or cuda:N.")]
Spec = Annotated[str, typer.Argument(metavar="KERNEL", help="FILE.py:function or module:function.")]
Shard = Annotated[
    str | None, typer.Option(metavar="I/N", help="Run only part I of N; `report` merges them.")
]
Gateways = Annotated[
    list[str] | None,
    typer.Option("--tx", help="Workers by xdist's gateways, such as 4*ssh=HOST//python=PATH."),
]
Proxies = Annotated[list[str] | None, typer.Option("--px", help="A proxy gateway of xdist's.")]
