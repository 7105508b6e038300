"""The figures in a log of mutants, and its place among the stored records."""

import json
import lzma
import re
from collections import Counter
from typing import Any

import recording

from mutation.subjects.table import SUBJECTS

Row = dict[str, Any]

STORED_LOG = recording.FOLDER / "unseen-faults.jsonl.xz"
_README = recording.FOLDER.parents[1] / "README.md"
_HELD_OUT = {each.name for each in SUBJECTS if each.is_held_out}
ORIGINAL_FAILS = "the original fails this check too"
# The scores of the mutants that count, and their headings.
_COLUMNS = {
    "at the step": "Cause at the edited step",
    "among its rivals": "That step among its rivals",
    "described": "Only described",
    "unexplained": "Unexplained",
    "elsewhere": "At another step",
    "bitparity failed": "bitparity crashed or hung",
    "missed": "Missed",
}


def rows_in(log: str) -> list[Row]:
    return [json.loads(line) for line in log.splitlines()]


def table(rows: list[Row]) -> recording.Rows:
    counted = [r for r in rows if r["score"] in _COLUMNS and r.get("cause") != ORIGINAL_FAILS]
    families = Counter(row["family"] for row in counted)
    groups = {
        "A torch function" if family == "function" else f"`{family}/`": [
            row for row in counted if row["family"] == family
        ]
        for family in sorted(families, key=lambda family: (-families[family], family))
    }
    groups["All"] = counted
    groups["Of those, `.cu` kernels"] = [row for row in counted if row["subject"].endswith(".cu")]
    groups["Of those, held-out kernels"] = [row for row in counted if row["subject"] in _HELD_OUT]
    return {name: _cells(group) for name, group in groups.items()}


def _cells(rows: list[Row]) -> dict[str, int | str]:
    scores = Counter(row["score"] for row in rows)
    return {"Mutants": len(rows)} | {heading: scores[each] for each, heading in _COLUMNS.items()}


def left_out(rows: list[Row]) -> str:
    """A few sentences on the edits that are not in the table."""
    scores = Counter(row["score"] for row in rows)
    unsound = sum(row.get("cause") == ORIGINAL_FAILS for row in rows)
    slight = scores["slight, failed"] + scores["slight, passed"]
    return (
        f"The run tried {len(rows):,} edits in {sum(row['seconds'] for row in rows) / 60:.0f} CPU "
        f"minutes. Not in the table are {scores['no witness']:,} that changed no output, "
        f"{scores['kernel raised']:,} that made the kernel raise or return the wrong shape, "
        f"{scores['kernel crashed or hung']:,} that made it crash or hang, {unsound:,} that "
        f"first failed a check which the original fails too, and {slight:,} whose "
        f"difference may be an allowed rounding. Of those last, {scores['slight, failed']:,} "
        "failed a check."
    )


def text(rows: list[Row]) -> str:
    lines = [f"{'':24}{'mutants':>8}" + "".join(f"{each:>18}" for each in _COLUMNS)]
    for name, cells in table(rows).items():
        count, *scores = cells.values()
        lines.append(f"{name:24}{count:8}" + "".join(f"{each:18}" for each in scores))
    return "\n".join([*lines, left_out(rows)])


def store(log: str) -> None:
    rows = rows_in(log)
    seed, *others = {row["seed"] for row in rows}
    if others or seed == 0:
        raise SystemExit("Only the log of one seed other than 0 is a result.")
    STORED_LOG.write_bytes(lzma.compress(log.encode()))
    command = f"python benchmarks/unseen_faults.py LOG --seed {seed} --count {len(rows)}"
    recording.save("unseen-faults", table(rows), command=command, note=left_out(rows))
    _README.write_text(_with_headline(_README.read_text(), table(rows)))


def _with_headline(readme: str, groups: recording.Rows) -> str:
    """Only the figures of its sentence change."""
    cells: Any = groups["All"]
    caught = cells["Mutants"] - cells[_COLUMNS["missed"]] - cells[_COLUMNS["bitparity failed"]]
    located, held_out = (
        100 * int(each[_COLUMNS["at the step"]]) // int(each["Mutants"])
        for each in (cells, groups["Of those, held-out kernels"])
    )
    figures = rf"\g<1>{cells['Mutants']:,}\g<2>{caught:,}\g<3>{located}\g<4>{held_out}%"
    sentence = r"(Of\s)[\d,]+(\smechanical\D+)[\d,]+(\D+)\d+(%\D+)\d+%"
    return re.sub(sentence, figures, readme, count=1)
