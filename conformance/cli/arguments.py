"""The options that only the commands have, and how a record of options becomes typer's flags."""

import argparse
import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import Field, dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from bitparity.conformance.calling.watchdog import time_limit
from bitparity.conformance.core.settings import REPORT, RunOptions, flag_of, option

Command = Callable[..., None]


@dataclass(frozen=True)
class SuiteOptions(RunOptions):
    """Those of `run` and `check`."""

    pattern: str | None = option(None, "A result's id, or a pytest -k expression.", "-k")
    workers: int | None = option(None, "Worker processes.", "-n", min=1, max=256)
    sanitize: str | None = option(
        None,
        "Run under a compute-sanitizer tool (memcheck, racecheck, initcheck or synccheck), or on "
        "the host under g++'s address and undefined-behaviour sanitisers (address).",
    )
    gateways: Sequence[str] = option(
        (), "Workers by xdist's gateways, such as 4*ssh=HOST//python=PATH.", "--tx"
    )
    proxies: Sequence[str] = option((), "A proxy gateway of xdist's.", "--px")

    @property
    def expression(self) -> str:
        """For pytest's -k, which cannot hold the @ of a recipe's version. Ids spell it as _."""
        return (self.pattern or "").replace("@", "_")


@dataclass(frozen=True)
class InspectOptions(RunOptions):
    specs: Sequence[str] = option(
        (), "Check this kernel, named as for `check`, on each tensor.", "--kernel"
    )
    policy: str | None = option(None, "A policy's YAML file.")
    text: str | None = option(None, "Your text, or a file of it.")
    length: int = option(128, "Tokens in each step.", min=2)
    steps: int | None = option(None, "Passes to make: by default the text's, up to 4.", min=1)
    first_step: int = option(0, "The policy's first iteration.", min=0)
    recipe: str | None = option(None, "Quantise by this wherever the policy leaves FP8 on.")
    compare: Sequence[str] = option(
        (), "A recipe to set beside the others. The first ranks layers."
    )
    dtype: str | None = option(None, "float32, float16 or bfloat16.")
    save_tensors: Path | None = option(  # noqa: RUF009
        None, "A folder for the first step's tensors, for `run --tensors`."
    )


def with_options(*names: str) -> Callable[[Command], Command]:
    """Gives a command a flag for each of these fields of its last parameter, `options`.

    If that is a subclass of `RunOptions`, the fields that it adds are flags too. The command runs
    under the options' timeout.
    """

    def decorate(command: Command) -> Command:
        *own, last = inspect.signature(command).parameters.values()
        record, shared = last.annotation, fields(RunOptions)
        flags = [each for each in fields(record) if each.name in names or each not in shared]

        @functools.wraps(command)
        def call(**given: Any) -> None:
            options = record.from_flags({each.name: given.pop(each.name) for each in flags})
            with time_limit(options.timeout):
                command(**given, options=options)

        parameters = [*own, *map(_parameter, flags)]
        call.__dict__["__signature__"] = inspect.Signature(parameters)
        call.__annotations__ = {each.name: each.annotation for each in parameters}
        return call

    return decorate


def _parameter(flag: Field[Any]) -> inspect.Parameter:
    kind, default = (list[str] | None, None) if flag.default == () else (flag.type, flag.default)
    annotation = Annotated[kind, typer.Option(flag_of(flag), **flag.metadata["keywords"])]  # type: ignore[valid-type]
    return inspect.Parameter(
        flag.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


class ReportCommand(TyperCommand):
    """A command that writes a report into `--out`. However it fails, no earlier verdict stays."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, list(args))
        except typer.Exit:
            raise
        except Exception:
            from bitparity.reference.base.errors import BitparityError
            from bitparity.reports.views.files import withdraw_report

            lenient = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
            lenient.add_argument("--out", nargs="?", default=REPORT, const=REPORT, type=Path)
            with suppress(BitparityError):
                withdraw_report(lenient.parse_known_args(args)[0].out)
            raise

    def invoke(self, ctx: Any) -> Any:
        from bitparity.reports.views.files import reporting_into, withdraw_report

        # Before torch is imported, which takes seconds.
        out = Path(ctx.params["out"])
        if ctx.params.get("watch"):
            # Each of its checks holds the folder for itself.
            withdraw_report(out)
            return super().invoke(ctx)
        with reporting_into(out):
            return super().invoke(ctx)
