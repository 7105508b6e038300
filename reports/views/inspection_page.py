"""An inspection as a page of the report, and as a few lines for the terminal."""

import filecmp
import math
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from bitparity.reference.base.counting import counted
from bitparity.reports.model.inspection import (
    Inspection,
    LayerSummary,
    Outcome,
    TensorSummary,
    worst_first,
)
from bitparity.reports.views import summary
from bitparity.reports.views.files import INSPECTION_PAGE, RECORD, read_record, write_views
from bitparity.reports.views.html import render_page
from bitparity.reports.views.writing import is_ours, write_files, writing

INSPECTION = "inspection.json"
LIVE_CHECK_FOLDER = "live-check"
# A histogram shows this many binades below amax, and piles the rest at its left edge.
BINADES = 48
_BAR_HEIGHT = 20
# Percentages flushed to zero from which a cell is marked, and marked as bad.
_REMARK, _BAD = 1, 10
_WORST_LISTED = 3


@dataclass(frozen=True)
class Histogram:
    """SVG paths, in binades from the left edge, of the values that a format keeps and loses."""

    kept: str
    lost: str


def histogram(seen: TensorSummary) -> Histogram:
    if not seen.exponents:
        return Histogram("", "")
    amax = seen.statistics["cur_amax"]
    top = math.log2(amax) if 0 < amax < math.inf else max(seen.exponents) + 1
    first = math.floor(top) - BINADES + 1
    counts: Counter[int] = Counter()
    for exponent, count in seen.exponents.items():
        counts[max(exponent, first)] += count
    edge, kept, lost = BINADES + seen.span.least, "", ""
    for exponent, count in sorted(counts.items()):
        # By the square root, so that the few outliers that set the scale still show.
        height = max(1, _BAR_HEIGHT * math.sqrt(count / max(counts.values())))
        # The top binade ends at amax, and is given a whole step so that it shows.
        left = min(BINADES + exponent - top, BINADES - 1)
        right = left + 1
        lost += _bar(left, min(right, edge), height)
        kept += _bar(max(left, edge), right, height)
    return Histogram(kept, lost)


def _bar(left: float, right: float, height: float) -> str:
    return f"M{left:.2f} 0v-{height:.1f}H{right:.2f}V0z" if right > left else ""


def number(value: float) -> str:
    text = f"{value:.3e}" if 0 < abs(value) < 0.01 else f"{value:#.4g}".rstrip(".")
    return (
        "0" if value == 0 else text.replace("e-0", "e-").replace("e+0", "e").replace("nan", "NaN")
    )


def percent(value: float) -> str:
    if not math.isfinite(value):
        return number(value)
    return "0" if value == 0 else "<0.01" if value < 0.01 else f"{value:.2f}"


def tone(outcome: Outcome) -> str:
    return "" if outcome.flushed < _REMARK else "remark" if outcome.flushed < _BAD else "fail"


def best(seen: TensorSummary) -> str:
    """The least error, as it is shown."""
    errors = [each.error for each in seen.outcomes if each and math.isfinite(each.error)]
    return percent(min(errors)) if errors else ""


def worst_layers(inspection: Inspection, most: int) -> dict[str, list[tuple[str, str]]]:
    """For each recipe: its worst layers, each with its worst tensor, and what that suffers."""

    def described(layer: LayerSummary, recipe: int) -> tuple[str, str]:
        seen = layer.worst(recipe)
        outcome = seen.outcomes[recipe]
        harm = "holds NaN or inf" if outcome else "refused"
        if outcome and math.isfinite(seen.severity(recipe)):
            harm = f"{percent(outcome.flushed)}% flushed to zero, {percent(outcome.error)}% error"
        return f"{layer.name}, {seen.tensor}", harm

    return {
        name: [described(layer, at) for layer in worst_first(inspection.layers, at)[:most]]
        for at, name in enumerate(inspection.recipes)
    }


def render_inspection_text(inspection: Inspection) -> str:
    lines, width = list(inspection.notes), max(map(len, inspection.losses))
    for recipe, worst in worst_layers(inspection, _WORST_LISTED).items():
        lines.append(f"Worst of {counted(len(inspection.layers), 'layer')} under {recipe}:")
        lines += (f"  {name}: {harm}" for name, harm in worst)
    lines.append("Loss on the first sequence:")
    lines += (f"  {name:<{width}}  {loss:#.5g}" for name, loss in inspection.losses.items())
    return "\n".join(lines)


def write_inspection(inspection: Inspection, folder: Path) -> None:
    """Adds the page to the report in `folder`. Without one, the page is the report."""
    has_record, index = (folder / RECORD).is_file(), folder / "index.html"
    is_alone = not has_record and (not os.path.lexists(index) or _is_the_index(folder))
    page = render_page(
        "inspection.html",
        "inspection.js",
        inspection=inspection,
        is_alone=is_alone,
        logged_names=list(dict.fromkeys(name for row in inspection.logged for name in row.values)),
        worst=worst_layers(inspection, _WORST_LISTED),
        live_folder=LIVE_CHECK_FOLDER,
        binades=BINADES,
        summary=summary,
        histogram=histogram,
        number=number,
        percent=percent,
        tone=tone,
        best=best,
    ).encode()
    files = {
        folder / INSPECTION: inspection.model_dump_json(by_alias=True).encode(),
        folder / INSPECTION_PAGE: page,
    }
    write_files(files | {index: page} if is_alone else files)
    if has_record:
        write_views(read_record(folder), folder)


def withdraw_inspection_page(folder: Path) -> None:
    """It repeats the verdict of a live check, which a new one puts in doubt."""
    with writing(folder):
        if _is_the_index(folder):
            (folder / "index.html").unlink()
        (folder / INSPECTION_PAGE).unlink(missing_ok=True)


def _is_the_index(folder: Path) -> bool:
    index, page = folder / "index.html", folder / INSPECTION_PAGE
    return is_ours(index) and page.is_file() and filecmp.cmp(index, page, shallow=False)
