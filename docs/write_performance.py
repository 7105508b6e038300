"""python docs/write_performance.py > docs/performance.md

The prose is in benchmarks/performance.md.jinja, and the figures are in benchmarks/records/.
"""

import runpy
import textwrap
from pathlib import Path

import jinja2

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
RECORDS = runpy.run_path(str(BENCHMARKS / "recording.py"))["load"]()


def table(name: str, first_heading: str) -> str:
    """The record `name` and its source. `name-*` sets one record for each machine side by side."""
    family = name.removesuffix("*")
    chosen = {
        each.removeprefix(family).upper(): record
        for each, record in RECORDS.items()
        if (each.startswith(family) if name.endswith("*") else each == name)
    }
    if not chosen:
        raise LookupError(f"benchmarks/records/ has no {name}.json")
    rows: dict[str, dict[str, str]] = {}
    headings: dict[str, None] = {}
    for machine, record in chosen.items():
        for row, cells in record.rows.items():
            shown = rows.setdefault(row, {})
            for column, cell in cells.items():
                heading = f"{column}, {machine}" if len(chosen) > 1 else column
                headings[heading] = None
                shown[heading] = f"{cell:,}" if isinstance(cell, int) else cell
    lines = [[first_heading, *headings], ["---"] * (1 + len(headings))]
    lines += [[row, *(cells.get(each, "") for each in headings)] for row, cells in rows.items()]
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([text, *map(_source, chosen.values())])


def _source(record) -> str:
    copied = "copied from printed output" if record.copied else "stored by the run"
    text = (
        f"> `{record.command}` on {record.hardware} ({record.software}); {record.date}, {copied}."
    )
    return textwrap.fill(
        f"{text} {record.note}", 100, subsequent_indent="> ", break_on_hyphens=False
    )


def page() -> str:
    template = (BENCHMARKS / "performance.md.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    return environment.from_string(template).render(table=table)


if __name__ == "__main__":
    print(page(), end="")
