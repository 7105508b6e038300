"""The options of `bitparity inspect`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from bitparity.conformance.calling.watchdog import DEFAULT_TIMEOUT
from bitparity.conformance.cli.arguments import (
    REPORT,
    ContractName,
    Device,
    Keywords,
    Out,
    Timeout,
    with_fields_as_options,
)


@dataclass(frozen=True)
class Request:
    model: Annotated[str, typer.Argument(help="A Hugging Face text model: its name or folder.")]
    policy: Annotated[str | None, Option(help="A policy's YAML file.")] = None
    text: Annotated[str | None, Option(help="Your text, or a file of it.")] = None
    length: Annotated[int, Option(min=2, help="Tokens in each step.")] = 128
    steps: Annotated[
        int | None, Option(min=1, help="Passes to make: by default the text's, up to 4.")
    ] = None
    first_step: Annotated[int, Option(min=0, help="The policy's first iteration.")] = 0
    recipe: Annotated[
        str | None, Option(help="Quantise by this wherever the policy leaves FP8 on.")
    ] = None
    compare: Annotated[
        list[str] | None, Option(help="A recipe to set beside the others. The first ranks layers.")
    ] = None
    device: Device = None
    dtype: Annotated[str | None, Option(help="float32, float16 or bfloat16.")] = None
    save_tensors: Annotated[
        Path | None, Option(help="A folder for the first step's tensors, for `run --tensors`.")
    ] = None
    kernel: Annotated[
        list[str] | None, Option(help="Check this kernel, named as for `check`, on each tensor.")
    ] = None
    contract: ContractName = None
    keywords: Keywords = None
    timeout: Timeout = DEFAULT_TIMEOUT
    out: Out = REPORT


@with_fields_as_options
def inspect(request: Request) -> None:
    """Run a model forward and backward under a policy, and show where it loses precision."""
    from bitparity.conformance.cli.inspecting import inspect_model

    raise typer.Exit(inspect_model(request))
