"""Where in an output the mismatches fall."""

import math
from collections.abc import Sequence

import numpy as np

from bitparity.conformance.calling.examination import Observation
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.suspect import OwnAxes, axes_of, blocks_of
from bitparity.conformance.judging.judge import Comparison
from bitparity.reference.base.arrays import Array, Shape, ceil_div, first_index
from bitparity.reports.model.figures import Edge, Grid, MapAxis, MismatchMap

_WHOLE, _CLOSE_UP = (32, 64), (16, 64)
# A smaller tile only says how codes share a word.
_LEAST_TILE = 16
_MOST_RUNS = 4


def mismatch_map(
    contract: Contract, observation: Observation, comparison: Comparison
) -> MismatchMap | None:
    """None for a single number."""
    if comparison.wrong.size < 2:
        return None
    if axes := axes_of(contract, comparison.output):
        return _on_axes(contract, axes, observation, comparison)
    name = comparison.output.removeprefix("padding of ")
    names = _axis_names(contract, name, comparison.wrong.ndim)
    wrong_by_name = {each.output: np.atleast_2d(each.wrong) for each in observation.comparisons}
    leading = first_index(wrong_by_name[comparison.output])[:-2]
    inside = wrong = wrong_by_name.get(name, wrong_by_name[comparison.output])[leading]
    storage = contract.signature.storage(observation.case.inputs).get(name)
    edges = []
    # An output that was compared only in part has its own rows and columns.
    if storage and storage.shape[-2:] == inside.shape:
        layout, blocks = storage.layout, blocks_of(contract, observation.case.main.shape)
        if blocks and blocks.shape == storage.shape:
            edges.append(Edge(kind="block", every=(blocks.cell[-2], blocks.cell[-1])))
        if layout and math.prod(layout.tile) >= _LEAST_TILE:
            edges.append(Edge(kind="tile", every=layout.tile))
        if layout and layout.padded(storage.shape) != inside.shape:
            wrong = np.zeros(layout.padded(storage.shape), bool)
            wrong[: inside.shape[0], : inside.shape[1]] = inside
            if (padding := wrong_by_name.get(f"padding of {name}")) is not None:
                wrong |= padding[leading]
    if not edges and wrong is inside:
        axes = OwnAxes(tuple(names[:-1]), (names[-1],))
        return _on_axes(contract, axes, observation, comparison)
    # Blocks, tiles and padding start afresh in each matrix, so only the first wrong one is drawn.
    down, across = _described(wrong, ["row", *names][-2:], inside.shape)
    whole = _overview(wrong)
    return MismatchMap(
        output=f"{name}{list(leading) or ''}",
        case=observation.case.label,
        sizes=_sizes(contract, observation),
        shape=inside.shape,
        padded=wrong.shape,
        mismatches=int(np.count_nonzero(wrong)),
        down=[down],
        across=[across],
        edges=edges,
        whole=whole,
        close_up=None if whole.cell == (1, 1) else _close_up(wrong),
    )


def _on_axes(
    contract: Contract, axes: OwnAxes, observation: Observation, comparison: Comparison
) -> MismatchMap:
    """Of the whole comparison, with a line wherever an outermost axis steps."""
    shape, split = comparison.wrong.shape, len(axes.down)
    described = _described(comparison.wrong, [*axes.down, *axes.across], shape)
    wrong = comparison.wrong.reshape(math.prod(shape[:split]), -1)
    height, width = math.prod(shape[1:split]), math.prod(shape[split + 1 :])
    whole = _overview(wrong)
    return MismatchMap(
        output=comparison.output,
        case=observation.case.label,
        sizes=_sizes(contract, observation),
        shape=wrong.shape,
        padded=wrong.shape,
        mismatches=comparison.mismatches,
        down=described[:split],
        across=described[split:],
        edges=[Edge(kind="tile", every=(height, width))] if height * width > 1 else [],
        whole=whole,
        close_up=None if whole.cell == (1, 1) else _close_up(wrong),
    )


def _axis_names(contract: Contract, output: str, rank: int) -> list[str]:
    """The signature's, where it has them. An axis of fixed length is named by its number."""
    signature = contract.signature
    names = signature.axis_names(output) if output in signature.output_names else []
    # Experts whose rows lie end to end are compared one by one.
    if signature.experts and len(names) == rank - 1:
        names = ["experts", *names]
    if len(names) != rank:
        return [*(f"axis {n}" for n in range(rank - 2)), "row", "column"][-rank:]
    return [f"axis {n}" if name.isdigit() else name for n, name in enumerate(names)]


def _sizes(contract: Contract, observation: Observation) -> dict[str, int]:
    signature = contract.signature
    if signature.any_rank:
        return {}
    return dict(zip(signature.dims, signature.shape_of(observation.case.inputs), strict=True))


def _described(wrong: Array, names: Sequence[str], shape: Shape) -> list[MapAxis]:
    axes = []
    for at, (name, size) in enumerate(zip(names, shape, strict=False)):
        hit = wrong.any(axis=tuple(n for n in range(wrong.ndim) if n != at))
        runs = np.flatnonzero(np.diff(hit, prepend=False, append=False)).reshape(-1, 2) - (0, 1)
        is_telling = len(runs) <= _MOST_RUNS and not hit.all()
        axes.append(MapAxis(name=name, size=size, wrong=runs.tolist() if is_telling else []))
    return axes


def _overview(wrong: Array) -> Grid:
    """Cells are powers of two, so that most blocks and tiles end where a cell does."""
    height, width = (
        1 << (ceil_div(size, most) - 1).bit_length()
        for size, most in zip(wrong.shape, _WHOLE, strict=True)
    )
    starts = np.arange(0, wrong.shape[1], width)
    widths = np.diff(starts, append=wrong.shape[1])
    rows = []
    for top in range(0, wrong.shape[0], height):
        band = wrong[top : top + height]
        counts = np.add.reduceat(band.sum(axis=0, dtype=np.uint32), starts, dtype=np.int64)
        share = counts / (len(band) * widths)
        rows.append(_digits((share > 0).astype(int) + (share >= 0.25) + (share == 1)))
    return Grid(origin=(0, 0), cell=(height, width), rows=rows)


def _close_up(wrong: Array) -> Grid:
    # Start up to half a window early, to show the edge at which the mismatches begin.
    top, left = (
        max(min((at - most // 4) // (most // 4) * (most // 4), size - most), 0)
        for at, size, most in zip(first_index(wrong), wrong.shape, _CLOSE_UP, strict=True)
    )
    window = wrong[top : top + _CLOSE_UP[0], left : left + _CLOSE_UP[1]]
    return Grid(origin=(top, left), cell=(1, 1), rows=[_digits(3 * row) for row in window])


def _digits(levels: Array) -> str:
    return "".join(map(str, levels.tolist()))
