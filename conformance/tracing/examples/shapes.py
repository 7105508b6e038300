"""The shapes in which a function is tried, whatever its example's sizes mean.

One dimension counts as the rows, and one may count as the width. Those two get the shapes of a
matrix. The others, such as heads or a page size, stay near their usual values.
"""

import math
import re
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import cycle

from bitparity.conformance.core.allowed import Observed
from bitparity.conformance.core.plan import Case, Inputs
from bitparity.conformance.inputs.shapes import RandomExample, Shapes, shapes_for
from bitparity.conformance.judging.judge import expected_codes
from bitparity.conformance.tracing.examples.contract import ByExample
from bitparity.conformance.tracing.examples.survey import Survey, with_size
from bitparity.reference.base.arrays import Array, Shape, ceil_div, round_up

_ROWS = (1, 2, 3, 7, 33, 127, 129, 257)
_MORE_ROWS = (31, 64, 65, 128, 255, 385, 1025)
# In units of its multiple, if that is a block.
_WIDTHS = (3, 1, 2, 5, 4, 3, 8, 9)
_WIDE = ((2, 1025), (3, 8193))
_LEAST_WIDTH = 512
# No model has thousands of these.
_FEW = re.compile("(heads?|experts?|top_?k|(head|page|block|group)_(size|dim))$", re.IGNORECASE)
# The elements that a function may make in one call that is judged, in all its steps.
_MOST_WORK = {"quick": 1 << 27, "standard": 1 << 28, "exhaustive": 1 << 30}
# Awkward shapes, batches and a second call in one shape each get this share of that.
_SMALL_SHARE = 16
_MOST_ELEMENTS = 1 << 26


class ExampleShapes(Shapes):
    contract: ByExample
    stand_ins = "ordinary or sparse values"

    @property
    def survey(self) -> Survey:
        return self.contract.signature.survey

    @cached_property
    def _width(self) -> int | None:
        usual = self.survey.usual
        others = [dim for dim in range(len(usual)) if dim != self.survey.batch]
        wide = [dim for dim in others if not _FEW.search(self.survey.names[dim])]
        widest = max(reversed(wide), key=usual.__getitem__, default=None)
        return (
            widest if widest is None or len(others) == 1 or usual[widest] >= _LEAST_WIDTH else None
        )

    def _shape(self, rows: int, width: int) -> Shape:
        shape = with_size(self.survey.plain, self.survey.batch, rows)
        shape = shape if self._width is None else with_size(shape, self._width, width)
        return tuple(map(round_up, shape, self.plan.units))

    def _work(self, shape: Shape) -> float:
        return self.survey.work(self.contract.maker.pool_shape(shape))

    def _is_cheap(self, shape: Shape) -> bool:
        return self._work(shape) <= _MOST_WORK[self.plan.profile.name] // _SMALL_SHARE

    def _usable(self, shapes: Iterable[Shape]) -> list[Shape]:
        fitted = dict.fromkeys(self.survey.fitted(shape, self.plan.units) for shape in shapes)
        return [shape for shape in fitted if self._is_cheap(shape) and not self.why_not(shape)]

    def why_not(self, shape: Shape) -> str | None:
        if self.survey.elements(shape) > _MOST_ELEMENTS:
            return "is too large"
        if self._work(shape) > _MOST_WORK[self.plan.profile.name] and shape != self.survey.plain:
            return "the function is too slow to judge"
        if not self.survey.sketch(shape, self.plan.dtype.name):
            return "the example or the function refuses"
        return None

    def plain(self, elements: int = 1) -> Shape:
        times = ceil_div(elements, max(self.survey.elements(self.survey.plain), 1))
        return self.taller(times) if times > 1 else self.survey.plain

    def taller(self, times: int) -> Shape:
        plain = self.survey.plain
        taller = (
            [with_size(plain, self.survey.batch, times * plain[self.survey.batch])] if plain else []
        )
        return next(iter(self._usable(taller)), plain)

    def repeatable(self) -> Shape:
        return self.taller(3)

    def _each_other_size(self, factors: Iterable[float]) -> Iterator[Shape]:
        """Few rows, and one further dimension at a time at these multiples of its usual size."""
        few = with_size(self.survey.plain, self.survey.batch, 5)
        for dim, usual in enumerate(self.survey.usual):
            if dim not in (self.survey.batch, self._width):
                yield from (with_size(few, dim, math.ceil(usual * each)) for each in factors)

    def awkward(self) -> list[Shape]:
        if not self.survey.names:
            return []
        unit = 1 if self._width is None else self.plan.units[self._width]
        # Without a block, a width is just past a warp, a vector or a tile.
        widths = cycle(
            [n * unit for n in _WIDTHS] if unit > 1 else (3, 8, 33, 100, 24, 65, 130, 17)
        )
        rows = _ROWS if self.is_quick else _ROWS + _MORE_ROWS
        sizes = [*zip(rows, widths, strict=False), *_WIDE, (0, 32)]
        others = self._each_other_size((1e-9, 0.5, 0.75, 1.01))
        return self._usable([*(self._shape(*each) for each in sizes), *others])

    def _as_matrices(self, sizes: Iterable[Shape]) -> Iterator[Shape]:
        """Without a width, the rows make up the number of elements."""
        row = max(
            self.survey.elements(self._shape(2, 1)) - self.survey.elements(self._shape(1, 1)), 1
        )
        for rows, width in sizes:
            keeps_rows = self._width is not None or width < _LEAST_WIDTH or rows < 1024
            yield self._shape(rows if keeps_rows else ceil_div(rows * width, row), width)

    def production(self) -> list[Shape]:
        if not self.survey.names:
            return []
        shapes = [self.survey.usual, *self._as_matrices(super().production())]
        tall = max(shapes, key=lambda shape: shape[self.survey.batch])
        thinned = shapes[shapes.index(tall)] = self._thinned(tall)
        shapes.append(self._shortened(thinned))
        return list(dict.fromkeys([*shapes, *self._usable(self._each_other_size((2, 4)))]))

    def _thinned(self, shape: Shape) -> Shape:
        """Very many rows need the other sizes small."""
        for dim in (dim for dim in range(len(shape)) if dim != self.survey.batch):
            while self.survey.elements(shape) > 1 << 22 and shape[dim] >= 2 * self.plan.units[dim]:
                smaller = with_size(shape, dim, round_up(shape[dim] // 2, self.plan.units[dim]))
                if not self.survey.sketch(
                    with_size(smaller, self.survey.batch, self.plain()[self.survey.batch])
                ):
                    break
                shape = smaller
        return shape

    def _shortened(self, shape: Shape) -> Shape:
        """With as many rows as can be judged, where the work grows faster than they do."""
        dim, most = self.survey.batch, _MOST_WORK[self.plan.profile.name]
        while self._work(shape) > most and shape[dim] > 2 * self.survey.plain[dim]:
            shape = with_size(shape, dim, round_up(shape[dim] // 2 + 1, self.plan.units[dim]))
        return shape

    def batches(self) -> list[Shape]:
        """Where rows cannot be pooled, a batch is as wide as is cheap to judge."""
        shapes = []
        for rows, width in super().batches():
            narrower = (self._shape(rows, width >> halvings) for halvings in range(6))
            shapes += [shape for shape in narrower if self._is_cheap(shape)][:1]
        return self._usable(shapes)

    def large_cases(self, shape: Shape) -> Iterator[Case]:
        maker, dtype = self.contract.maker, self.plan.dtype
        ordinary = maker.ordinary(shape, dtype, peaks=True)
        yield Case(f"ordinary values of shape {list(shape)}", ordinary, is_ordinary=True)
        if (not self.is_quick or self._is_cheap(shape)) and (hard := maker.mixed(shape, dtype)):
            yield Case(f"hard values, in {shape}", hard)

    def random_inputs(self, seed: int) -> Iterator[RandomExample]:
        plain, awkward = self.plain(), [shape for shape in self.awkward() if all(shape)]
        for number in range(self.plan.profile.examples):
            own_seed = seed * 1000 + number + 1
            make = partial(self.contract.maker.random, dtype=self.plan.dtype, seed=own_seed)
            shape = awkward[own_seed % len(awkward)] if number % 2 and awkward else plain
            yield RandomExample(make(shape), partial(make, plain))

    def _with_width(self, width: int) -> Shape:
        return self._shape(self.plain()[self.survey.batch], width) if self.survey.names else ()

    def takes_width(self, width: int) -> bool:
        shape = self._with_width(width)
        return self._width is not None and self._usable([shape]) == [shape] and width in shape

    def inputs_from_matrix(self, x: Array) -> Iterator[Inputs]:
        shape = self._with_width(x.shape[1]) if self.takes_width(x.shape[1]) else self.plain()
        return self.contract.maker.from_matrix(shape, self.plan.dtype, x)

    def with_room_to_differ(self, ordinary: Case) -> Case:
        return ordinary

    def with_exact_sums(self, inputs: Inputs) -> Inputs:
        """Hard values may widen a range, and so may a long sum. The plain example's must not."""
        maker, dtype = self.contract.maker, self.plan.dtype
        shape = self.contract.signature.shape_of(inputs)
        is_too_long = not self._is_judged(maker.pool_shape(shape)) and self._is_judged(self.plain())
        return (is_too_long and maker.sparse(shape, dtype)) or maker.ordinary(shape, dtype)

    def may_go_unjudged(self, shape: Shape) -> bool:
        """In a row or a column or two, a function may come to a difference of equal values."""
        is_small = self.survey.elements(shape) < self.survey.elements(self.plain())
        return is_small and min(shape) <= 2 and self._is_judged(self.plain())

    def _is_judged(self, shape: Shape) -> bool:
        inputs = self.contract.ordinary(shape, self.plan.dtype)
        own = Observed(expected_codes(self.contract, inputs))
        return all(each.unjudged is None for each in self.contract.allowed(inputs, own))


shapes_for.register(ByExample, ExampleShapes)
