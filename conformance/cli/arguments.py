"""The arguments that several commands take."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bitparity.conformance.calling.watchdog import DEFAULT_TIMEOUT

REPORT = Path("bitparity-report")

Target = Annotated[str, Option(help="auto, cuda, cuda:N or host.")]
Device = Annotated[str | None, Option(help="A torch device: cpu, cuda or cuda:N.")]
Profile = Annotated[str, Option(help="quick, standard or exhaustive.")]
Tensors = Annotated[
    str | None, Option(help="A safetensors file, a folder, or a Hugging Face model.")
]
Out = Annotated[Path, Option(help="The folder for the report.")]
Seed = Annotated[int, Option(help="The seed of the random inputs.")]
Skip = Annotated[list[str] | None, Option(help="A check to skip.")]
Known = Annotated[list[Path] | None, Option(help="A TOML file of known failures.")]
Timeout = Annotated[
    float, Option(help="Seconds that one call may take. An import has five times as long.")
]
Spec = Annotated[str, Argument(metavar="KERNEL", help="FILE.py:function or module:function.")]
ContractName = Annotated[str | None, Option(help="The contract, unless the kernel names its own.")]
ContractOptions = Annotated[
    list[str] | None, Option("--set", help="An option of the contract, as KEY=VALUE.")
]
Keywords = Annotated[
    list[str] | None, Option("--set", help="An option or declaration, as KEY=VALUE.")
]


@dataclass(frozen=True)
class RunOptions:
    """Those that `run` and `check` share."""

    pattern: Annotated[
        str | None, Option("-k", help="A result's id, or a pytest -k expression.")
    ] = None
    tensors: Tensors = None
    workers: Annotated[int | None, Option("-n", min=1, max=256, help="Worker processes.")] = None
    out: Out = REPORT
    seed: Seed = 0
    skip: Skip = None
    known_failures: Known = None
    timeout: Timeout = DEFAULT_TIMEOUT
    sanitize: Annotated[
        str | None,
        Option(
            help="Run under a compute-sanitizer tool (memcheck, racecheck, initcheck or "
            "synccheck), or on the host under g++'s address and undefined-behaviour sanitisers "
            "(address)."
        ),
    ] = None
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Run only part I of N; `report` merges them.")
    ] = None
    gateways: Annotated[
        list[str] | None,
        Option("--tx", help="Workers by xdist's gateways, such as 4*ssh=HOST//python=PATH."),
    ] = None
    proxies: Annotated[list[str] | None, Option("--px", help="A proxy gateway of xdist's.")] = None

    def __post_init__(self) -> None:
        # Ids spell the @ of a recipe's version as _, since pytest's -k cannot hold it.
        object.__setattr__(self, "pattern", self.pattern and self.pattern.replace("@", "_"))


def with_fields_as_options(command: Callable[..., None]) -> Callable[..., None]:
    """For typer, which knows only parameters: the fields of the command's dataclass become some."""
    *own, last = inspect.signature(command).parameters.values()
    group: Any = last.annotation
    assert is_dataclass(last.annotation), "the dataclass is the last parameter"

    @functools.wraps(command)
    def call(**given: Any) -> None:
        grouped = {each.name: given.pop(each.name) for each in fields(group)}
        command(**given, **{last.name: group(**grouped)})

    parameters = [*own, *inspect.signature(group).parameters.values()]
    call.__dict__["__signature__"] = inspect.Signature(parameters)
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    return call
