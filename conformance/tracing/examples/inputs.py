"""The inputs of a function's cases: its example's, with other values in the floating tensors."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain

import numpy as np
from numpy.random import Generator

from bitparity.conformance.core.plan import Inputs, Plan, repeated, thinned
from bitparity.conformance.inputs.drawing import FILLERS
from bitparity.conformance.tracing.examples import values
from bitparity.conformance.tracing.examples.signature import ExampleSignature
from bitparity.conformance.tracing.examples.survey import PLAIN_ELEMENTS, with_size
from bitparity.conformance.tracing.examples.values import KINDS, in_place_of
from bitparity.reference.base.arrays import Array, DType, Shape, ceil_div

Change = Callable[[Generator, Inputs], Inputs]

_POOL_ELEMENTS, _LEAST_POOL_BANDS = PLAIN_ELEMENTS // 4, 3
_MOST_ALONE, _MOST_LIMITS = 3, 3
_SPARSE_TERMS = 128
_SHORT = 64
_RANDOM_SPAN = 2.0**-6, 2.0**6
# The kinds that share a large call, row by row.
_MIXED = ("ties after scaling", "zero blocks", "values at and past the limits", "small values")


class InputMaker:
    """`admits` tells whether the function's own result is finite. `limits` are its constants."""

    def __init__(
        self, signature: ExampleSignature, limits: Sequence[float], admits: Callable[[Inputs], bool]
    ) -> None:
        self.signature, self.survey, self.admits = signature, signature.survey, admits
        self._cases: dict[object, dict[str, Inputs | None]] = {}
        # Only a large one can be a block's amax, and those come first.
        large = [each for each in limits if each >= 2] or [16.0]
        self.peaks, self.limits = large[:_MOST_LIMITS], list(dict.fromkeys([*large, *limits]))

    @cached_property
    def _floats(self) -> list[str]:
        """Packed FP4 has NumPy's bytes for its dtype, and so stays as it is."""
        inputs = self.signature.example_inputs(self.survey.plain, None)
        return [
            name for name in self.signature.tensor_names if inputs[name].dtype.kind not in "biu"
        ]

    @cached_property
    def data(self) -> list[str]:
        """The tensors that get hard values, largest first. Scales and gains are only varied."""
        inputs = self.signature.example_inputs(self.survey.plain, None)
        along = self.survey.axes[self.survey.batch] if self.survey.names else {}
        read = [n for n in self._floats if not inputs[n].dtype.name.startswith("float8_e8m0")]
        largest = max((inputs[name].size for name in self.signature.tensor_names), default=0)
        most_along = max((inputs[name].size for name in along if name in inputs), default=largest)

        def is_data(name: str) -> bool:
            size = inputs[name].size
            if name in along or not along:
                return 8 * size > most_along or (size > 64 and inputs[name].astype(float).min() < 0)
            return 2 * size > largest

        return sorted(
            filter(is_data, read), key=lambda name: (name not in along, -inputs[name].size)
        )

    def pool_shape(self, shape: Shape) -> Shape:
        """Where rows are independent, a large input repeats a few of them."""
        if (dim := self.survey.rows) is None or not all(shape):
            return shape
        band = self.survey.units[dim]
        bands = _POOL_ELEMENTS // max(self.survey.elements(with_size(shape, dim, band)), 1)
        pool = with_size(shape, dim, max(bands, _LEAST_POOL_BANDS) * band)
        is_large = self.survey.elements(shape) > PLAIN_ELEMENTS and shape != self.survey.plain
        return pool if is_large and 2 * pool[dim] <= shape[dim] else shape

    def made(self, shape: Shape, dtype: DType, change: Change, seed: int = 0) -> Inputs | None:
        """None if the function's own result is not finite."""
        generator = np.random.default_rng([seed, *shape])
        pool = self.signature.example_inputs(self.pool_shape(shape), dtype.name, seed)
        changed = pool | change(generator, pool)
        return self._gathered(generator, changed, shape) if self.admits(changed) else None

    def _gathered(self, generator: Generator, pool: Inputs, shape: Shape) -> Inputs:
        own, dim = self.signature.shape_of(pool), self.survey.rows
        if dim is None or own == shape:
            return pool
        bands, wanted = (each[dim] // self.survey.units[dim] for each in (own, shape))
        # The last band stands only at the end, where an index that wraps must miss it.
        picks = np.append(
            generator.permutation(np.resize(np.arange(bands - 1), wanted - 1)), bands - 1
        )
        return self.signature.in_bands(pool, dim, bands, picks)

    def ordinary(self, shape: Shape, dtype: DType, peaks: bool = False) -> Inputs:
        """The example's own values, but for tensors of one value, which would hide faults."""

        def change(generator: Generator, inputs: Inputs) -> Inputs:
            plain = (name for name in self._floats if values.is_constant(inputs[name]))
            changed = {name: values.varied(generator, inputs[name]) for name in plain}
            for name in self.data if peaks else ():
                given = changed.get(name, inputs[name])
                if given.size:
                    rows = _as_rows(given).astype(np.float64)
                    changed[name] = in_place_of(given, values.with_peaks(generator, rows))
            return changed

        if inputs := self.made(shape, dtype, change):
            return inputs
        pool = self.signature.example_inputs(self.pool_shape(shape), dtype.name)
        return self._gathered(np.random.default_rng(shape), pool, shape)

    def _filled(
        self, fill: Callable[[Generator, Shape, DType], Array], generator: Generator, inputs: Inputs
    ) -> Inputs:
        """Each data tensor from `fill`, and the other floating ones varied."""
        return {
            name: in_place_of(given, fill(generator, _as_rows(given).shape, given.dtype))
            if name in self.data and given.size
            else values.varied(generator, given)
            for name, given in ((name, inputs[name]) for name in self._floats)
        }

    def _alone(self, name: str, x: Array, inputs: Inputs) -> Inputs:
        """Beside `x`, tensors of its shape hold 0, and gains and scales hold 1."""
        like = {n: float(inputs[n].shape != inputs[name].shape) for n in self._floats}
        neutral = {n: in_place_of(inputs[n], np.full(inputs[n].shape, v)) for n, v in like.items()}
        # A buffer that is written keeps values in which a stray write shows.
        kept = {n: inputs[n] for n in self.signature.updated if n not in self.data[:_MOST_ALONE]}
        return neutral | kept | {name: in_place_of(inputs[name], x)}

    def _changes(self, label: str) -> Iterator[tuple[str, Change]]:
        kind = KINDS[label]
        if not kind.is_alone:

            def fill(generator: Generator, shape: Shape, dtype: DType) -> Array:
                return kind.fill(generator, shape, self.limits, dtype)

            yield label, partial(self._filled, fill)
            return

        def alone(name: str, limit: float, generator: Generator, inputs: Inputs) -> Inputs:
            x = kind.fill(generator, _as_rows(inputs[name]).shape, [limit], inputs[name].dtype)
            return self._alone(name, x, inputs)

        for name in self.data[:_MOST_ALONE]:
            for limit in self.peaks:
                yield f"{label} to {limit:g}, in {name}", partial(alone, name, limit)

    def cases(self, check: str, plan: Plan) -> dict[str, Inputs | None]:
        """By label. None stands for values on which the function's own result is not finite."""
        key = check, plan.dtype, plan.profile
        if key not in self._cases:
            changes = self._every_value(plan) if check == "exhaustive" else self._of_check(check)
            self._cases[key] = {
                label: self.made(
                    self._shape_for(label, plan), plan.dtype, change, zlib.crc32(label.encode())
                )
                for label, change in changes
            }
        return self._cases[key]

    def _of_check(self, check: str) -> Iterator[tuple[str, Change]]:
        labels = (label for label, kind in KINDS.items() if kind.check == check)
        return chain.from_iterable(map(self._changes, labels))

    def _shape_for(self, label: str, plan: Plan) -> Shape:
        survey = self.survey
        if label not in KINDS or not KINDS[label].needs_short_sums:
            return survey.plain
        sizes = (n if dim == survey.batch else min(n, _SHORT) for dim, n in enumerate(survey.plain))
        short = survey.fitted(sizes, plan.units)
        return short if survey.sketch(short, plan.dtype.name) else survey.plain

    def _every_value(self, plan: Plan) -> Iterator[tuple[str, Change]]:
        inputs = self.signature.example_inputs(self.survey.plain, plan.dtype.name)
        for name in (name for name in self.data[:_MOST_ALONE] if inputs[name].itemsize <= 2):
            given = inputs[name]
            every = values.every_value(given.dtype)
            parts = np.arange(ceil_div(len(every), given.size))
            for part in thinned(parts, max(plan.profile.examples // 2, 4)):
                x = in_place_of(given, repeated(every[part * given.size :], given.shape))
                label = f"every {given.dtype} in {name}" + f", part {part}" * (len(parts) > 1)
                yield label, partial(_with, {name: x})

    def random(self, shape: Shape, dtype: DType, seed: int) -> Inputs:
        def change(generator: Generator, inputs: Inputs) -> Inputs:
            filler = FILLERS[generator.choice([name for name in FILLERS if name != "zeros"])]

            def fill(generator: Generator, shape: Shape, dtype: DType) -> Array:
                return filler(generator, shape, np.gcd(shape[1], 32), _RANDOM_SPAN)

            return self._filled(fill, generator, inputs)

        return (
            self.made(shape, dtype, change, seed)
            or self.made(shape, dtype, partial(_with, {}), seed)
            or self.ordinary(shape, dtype)
        )

    def mixed(self, shape: Shape, dtype: DType) -> Inputs | None:
        """Hard values of several kinds in one call, as many as leave the result finite."""

        def change(labels: Sequence[str], generator: Generator, inputs: Inputs) -> Inputs:
            given = inputs[self.data[0]]
            x: Array = np.empty(_as_rows(given).shape)
            # Few long rows are cut into pieces, so that each kind is among them.
            pieces = x.reshape(-1, 512) if len(x) < len(labels) and x.shape[-1] % 512 == 0 else x
            for number, label in enumerate(labels):
                part = pieces[number :: len(labels)]
                part[...] = KINDS[label].fill(generator, part.shape, self.limits, given.dtype)
            return self._alone(self.data[0], x, inputs)

        tries = (_MIXED, _MIXED[:1] + _MIXED[2:], _MIXED[:1]) if self.data else ()
        return next(
            filter(None, (self.made(shape, dtype, partial(change, t)) for t in tries)), None
        )

    def sparse(self, shape: Shape, dtype: DType) -> Inputs | None:
        """Few terms of a long sum are other than zero, in other places for each row."""

        def change(generator: Generator, inputs: Inputs) -> Inputs:
            name = max(self.data, key=lambda name: inputs[name].size)
            given = inputs[name]
            is_kept = generator.random(given.shape) * max(given.shape) < _SPARSE_TERMS
            return {name: np.where(is_kept, given, np.zeros((), given.dtype))}

        return self.made(shape, dtype, change) if self.data else None

    def from_matrix(self, shape: Shape, dtype: DType, x: Array) -> Iterator[Inputs]:
        """Calls whose first data tensor holds all of a user's values."""
        ordinary = self.ordinary(shape, dtype)
        for name in self.data[:1]:
            given = ordinary[name]
            for start in range(0, x.size, given.size):
                part = repeated(x.reshape(-1)[start : start + given.size], given.shape)
                if self.admits(inputs := ordinary | {name: in_place_of(given, part.astype(float))}):
                    yield inputs


def _with(arrays: Inputs, generator: Generator, inputs: Inputs) -> Inputs:
    return arrays


def _as_rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1]) if array.ndim else array.reshape(1, 1)
