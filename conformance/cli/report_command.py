"""A command that writes a report into `--out`."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from bitparity.conformance.cli.arguments import REPORT


class ReportCommand(TyperCommand):
    """A command line that cannot be parsed is a failed run too, and leaves no earlier verdict."""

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
