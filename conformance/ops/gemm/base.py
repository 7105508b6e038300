"""What the GEMM contracts share: their axes, their inputs, and how a product is judged."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.core.contract import Outputs, Reach, Section
from bitparity.conformance.core.legacy import Contract, Cut
from bitparity.conformance.core.plan import Case, Inputs, Plan, fixed_generator
from bitparity.conformance.core.storage import Storage, WrongSignature
from bitparity.conformance.inputs.shapes import Shapes, shapes_for
from bitparity.conformance.judging.display import value_line, value_text
from bitparity.conformance.judging.distinct import Distinct
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.gemm import cases as gemms
from bitparity.conformance.ops.gemm.drafts import Draft, Factors, Maker
from bitparity.conformance.ops.gemm.sums import gates
from bitparity.conformance.ops.gemm.sums.epilogue import Epilogue
from bitparity.conformance.ops.gemm.sums.finding import is_coarse
from bitparity.conformance.ops.gemm.sums.problem import SCALE_ORDERS, Problem
from bitparity.conformance.ops.gemm.sums.product import Product
from bitparity.conformance.ops.gemm.sums.summation import Summation
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, DType, Shape, ceil_div, round_up
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.table import Format, get_format
from bitparity.reports.model.record import Line

# For each dimension of an input: "m", "n" or "k", and how many of those one element covers.
Axes = tuple[tuple[str, int], ...]
M, N, K, ONE = ("m", 1), ("n", 1), ("k", 1), ("", 1)

_PLAIN_COLUMNS = 128


@dataclass(frozen=True, kw_only=True)
class Gemm(Contract):
    """A product of a's M rows with b's N rows, K deep. `multiples` are those of M, N and K.

    Logical inputs hold values, not codes. The first is [M, K], and the second is the other operand.
    """

    summation: Summation
    epilogue: Epilogue
    multiples: tuple[int, int, int] = (1, 16, 16)
    batch_invariant: bool = False

    takes_values: ClassVar[bool] = False
    operands: ClassVar[int] = 2

    @property
    @abstractmethod
    def axes(self) -> dict[str, Axes]:
        """Of each logical input, after any experts."""

    @abstractmethod
    def formats(self, dtype: DType) -> tuple[Format, Format]:
        """Of the operands' elements, when the kernel is tried on `dtype`."""

    @abstractmethod
    def summed_dtype(self, inputs: Inputs) -> DType:
        """The type that the multiplier sees."""

    @abstractmethod
    def out_format(self, inputs: Inputs) -> Format: ...

    @abstractmethod
    def assemble(self, draft: Draft) -> Inputs:
        """One product's inputs around a draft's operands."""

    @abstractmethod
    def problem(self, inputs: Inputs) -> Problem:
        """For inputs that `taken` gave, with a row of scales for each row and column."""

    def lowest_scales(self, inputs: Inputs) -> Inputs | None:
        """The inputs with the smallest scales that the formats hold, if that is a case."""
        return None

    @property
    def value_checks(self) -> tuple[str, ...]:
        formats = self.formats(FLOAT_DTYPES["float16"])
        has_nan = any(format.nan_code is not None for format in formats)
        return (
            "boundaries",
            "tiny",
            *["nonfinite"] * has_nan,
            *["exhaustive"] * (formats[0].bits < 32),
        )

    @property
    def grain(self) -> tuple[int, int]:
        return self.multiples[0], self.multiples[2]

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip("MNK", self.multiples, strict=True))

    @property
    def rows_are_independent(self) -> bool:
        # Libraries choose their split of K by the shape, so this is checked only if promised.
        return self.batch_invariant

    @property
    def old_reach(self) -> Reach:
        # The judge finds a product's distinct rows and columns itself.
        return Reach(whole_rows=True, in_order=True)

    @property
    def stacked_along(self) -> Mapping[str, int | None]:
        """The experts repeat, or else the rows."""
        shared = (name for name, axes in self.axes.items() if axes and M not in axes)
        return {} if self.experts else dict.fromkeys(shared)

    def specialize(self, device: str, declared: Mapping[str, Any]) -> "Gemm":
        rows, columns, depth = map(math.lcm, self.multiples, declared.get("multiple_of", (1, 1, 1)))
        return replace(
            self,
            summation=replace(self.summation, device=device),
            multiples=(rows, columns, depth),
            batch_invariant=declared.get("batch_invariant", False),
        )

    def shape_of(self, inputs: Inputs) -> Shape:
        (_, a), (name, b), *_ = inputs.items()
        columns = b.shape[self.experts + self.axes[name].index(N)]
        return (*a.shape[:-1], columns, a.shape[-1])

    def elements_in(self, shape: Shape) -> int:
        return math.prod((*shape[:-3], *sorted(shape[-3:])[1:]))

    def depth_of(self, shape: Shape) -> int:
        """K, from the shape in which a kernel is given its first argument."""
        return shape[-1]

    def _whole_shape(self, shape: Shape) -> Shape:
        """With an N that follows from M and K, if it has none."""
        if len(shape) == 3 + self.experts:
            return shape
        *experts, rows, depth = shape
        columns = _PLAIN_COLUMNS if rows % _PLAIN_COLUMNS == 0 else 16 * (1 + (rows + depth) % 11)
        return (*experts, rows, round_up(columns, self.multiples[1]), depth)

    def stacked(self, each: list[Inputs], shape: Shape) -> Inputs:
        """The inputs of a call, from those of each of its products."""
        return each[0]

    def build(
        self, make: Maker, shape: Shape, dtype: DType, seed: int = 0, pooled: bool = False
    ) -> Inputs:
        """A large `pooled` product repeats a few rows of each operand, in no periodic order."""
        *experts, rows, columns, depth = shape
        side = gemms.pool_side((rows, columns, depth)) if pooled else max(rows, columns)
        each = []
        for expert in range(max(math.prod(experts), 1)):
            generator = (
                np.random.default_rng([seed, expert]) if seed or expert else fixed_generator()
            )
            in_rows, row_picks = gemms.pool_of(rows, side, self._block("m"), generator)
            in_columns, column_picks = gemms.pool_of(columns, side, self._block("n"), generator)
            sizes = in_rows, in_columns, depth
            draft = make(Draft(self.formats(dtype), sizes, generator, expert))
            inputs = self.assemble(draft)
            inputs = self._mirrored(inputs, generator) if draft.cancels else inputs
            for axis, picks in (("m", row_picks), ("n", column_picks)):
                inputs = inputs if picks is None else self._picked(inputs, axis, picks)
            each.append(inputs)
        return self.stacked(each, shape)

    def _block(self, axis: str) -> int:
        """The most of an axis that one element of any input covers."""
        return math.lcm(*(each for axes in self.axes.values() for at, each in axes if at == axis))

    def _picked(self, inputs: Inputs, axis: str, picks: Array, leading: int = 0) -> Inputs:
        return self._indexed(inputs, axis, lambda each: picks[::each] // each, leading)

    def from_values(self, x: Array) -> Inputs:
        make = partial(gemms.around, x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]))
        return self.build(make, self._whole_shape(x.shape), x.dtype, gemms.seed_of(x))

    def ordinary(self, shape: Shape, dtype: DType) -> Inputs:
        return self.build(gemms.ordinary, self._whole_shape(shape), dtype, pooled=True)

    def with_exact_sums(self, inputs: Inputs) -> Inputs:
        operands, summation = self.summed_dtype(inputs), self.summation
        bits = 24
        if summation.split_k_dtype != "float32":
            bits = 8
        elif operands != np.int8 and is_coarse(summation, operands):
            bits = 1 + summation.weakest(operands).fraction_bits
        make, dtype = partial(gemms.exact_in, bits), next(iter(inputs.values())).dtype
        return self.build(make, self.shape_of(inputs), dtype, pooled=True)

    def awkward_shapes(self, plan: Plan, any_rank: bool) -> list[Shape]:
        return gemms.awkward_shapes(plan, self.multiples)

    def production_shapes(self, plan: Plan) -> list[Shape]:
        return gemms.production_shapes(plan)

    def batch_shapes(self, plan: Plan) -> list[Shape]:
        return gemms.batch_shapes(plan)

    def large_cases(self, plan: Plan) -> Callable[[Shape], Iterator[Case]]:
        def cases(shape: Shape) -> Iterator[Case]:
            ordinary = self.ordinary(shape, plan.dtype)
            yield Case(f"ordinary values of shape {list(shape)}", ordinary, is_ordinary=True)
            hard = self.build(partial(gemms.hard, plan.nonfinite), shape, plan.dtype, pooled=True)
            yield Case(f"hard values, in {shape}", hard)

        return cases

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        experts = plan.plain_shape()[:-2]
        for label, make, sizes in gemms.fixed_cases(check, plan, self.formats(plan.dtype)):
            shape = (*experts, *map(round_up, sizes, self.multiples))
            yield Case(label, self.build(make, shape, plan.dtype))
        if check == "tiny":
            make = partial(gemms.small_integers, Factors.POWERS_OF_TWO)
            plain = self.build(make, self._whole_shape(plan.plain_shape()), plan.dtype)
            if lowest := self.lowest_scales(plain):
                yield Case("the lowest scales", lowest)

    def _mirrored(self, inputs: Inputs, generator: np.random.Generator) -> Inputs:
        """The second half of K cancels the first, so that only the accumulator's errors remain."""
        block = self._block("k")
        name, a = next(iter(inputs.items()))
        blocks = np.arange(a.shape[1]).reshape(-1, block)
        half = len(blocks) // 2
        echo = generator.permuted(generator.permutation(blocks[:half]), axis=1)
        order = np.concatenate([blocks[:half], echo, blocks[2 * half :]]).ravel()
        signs = np.where(np.arange(len(order)) < half * block, 1, -1).astype(a.dtype)
        mirrored = self._picked(inputs, "k", order)
        return mirrored | {name: mirrored[name] * signs}

    def _indexed(self, inputs: Inputs, axis: str, index: Any, leading: int = 0) -> Inputs:
        """`index` gives the elements to keep along `axis`, from how much of it each one covers."""
        result = dict(inputs)
        for name, axes in self.axes.items():
            for place, (letter, each) in enumerate(axes):
                if letter == axis:
                    result[name] = result[name].take(index(each), axis=leading + place)
        return result

    def taken(self, inputs: Inputs, rows: Array, columns: Array) -> Inputs:
        in_rows = self._indexed(inputs, "m", lambda each: rows // each)
        return self._indexed(in_rows, "n", lambda each: columns // each)

    def cuts(self, inputs: Inputs, grain: tuple[int, int]) -> list[Cut]:
        def cut(place: int, axis: str) -> Cut:
            def length(given: Inputs) -> int:
                return self.shape_of(given)[self.experts + place]

            def crop(given: Inputs, part: slice) -> Inputs:
                return self._picked(given, axis, np.arange(length(given))[part], self.experts)

            return Cut(length, math.lcm(self.multiples[place], self._block(axis)), crop)

        return [cut(place, axis) for place, axis in enumerate("mnk")]

    def require_shapes(self, inputs: Inputs) -> Inputs:
        """Somebody else's inputs in their logical shapes, which may differ by axes of size 1."""
        for name, operand in list(inputs.items())[:2]:
            self.require_rank(name, operand.shape)
        *experts, rows, columns, depth = self.shape_of(inputs)
        sizes = {"m": rows, "n": columns, "k": depth, "": 1}
        shaped = {}
        for name, array in inputs.items():
            wanted = [
                *experts,
                *(ceil_div(sizes[letter], each) for letter, each in self.axes[name]),
            ]
            if [n for n in array.shape if n != 1] != [n for n in wanted if n != 1]:
                raise WrongSignature(
                    f"{name} has shape {list(array.shape)}, but M, N, K = {rows}, {columns}, "
                    f"{depth} need {wanted}"
                )
            shaped[name] = array.reshape(wanted)
        return shaped

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        format = self.out_format(inputs)
        stored = Storage(format, self.shape_of(inputs)[:-1], of_values=format.bits > 8)
        return {self.output_ports[0].name: stored}

    def product_of(self, inputs: Inputs) -> Product:
        """For the inputs of one product."""
        (_, a), (name, b), *_ = inputs.items()
        shape = len(a), b.shape[self.axes[name].index(N)], a.shape[1]

        def problem_of(rows: Array, columns: Array, summation: Summation) -> Problem:
            return replace(self, summation=summation).problem(self.taken(inputs, rows, columns))

        def distinct(axis: str, count: int) -> Distinct:
            along = [
                (np.repeat(inputs[name], each, place).take(range(count), place), place)
                if each > 1
                else (inputs[name], place)
                for name, axes in self.axes.items()
                for place, (letter, each) in enumerate(axes)
                if letter == axis
            ]
            return Distinct.among(count, *along)

        return Product(
            self.summation,
            self.epilogue,
            self.out_format(inputs),
            self.summed_dtype(inputs),
            shape,
            problem_of,
            lambda: (distinct("m", shape[0]), distinct("n", shape[1])),
        )

    def _swapped(self, name: str) -> str:
        """The judge calls the product d, whatever the contract calls it."""
        own = self.output_ports[0].name
        return {"d": own, own: "d"}.get(name, name)

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        expected = self.product_of(inputs).expected()
        return {self._swapped(name): codes for name, codes in expected.items()}

    def compare(self, inputs: Inputs, actual: Outputs) -> list[Comparison]:
        swapped = {self._swapped(name): codes for name, codes in actual.items()}
        comparisons = gates.compare(self.product_of(inputs), swapped)
        return [replace(each, output=self._swapped(each.output)) for each in comparisons]

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        if len(index) != 2:
            return []
        product = self.product_of(inputs)
        problem = product.problem_of(np.array(index[:1]), np.array(index[1:]), self.summation)
        (low, _), bound = product.sums(problem)
        error = bound.error.item()
        note = f"any order is within {error:.3g} of it" if error else "exact in any order"
        lines = [Line(label="exact sum", value=value_text(bound.exact.item()), note=note)]
        if product.has_model and error:
            lines.append(value_line("model's sum", low[0, 0].astype(np.float32)))
        for name, neutral in (
            ("a_scale", 1),
            ("b_scale", 1),
            ("bias", 0),
            ("c", 0),
            ("d_scale", 1),
        ):
            if (value := getattr(problem, name).item()) != neutral:
                label = name if name in inputs else "scale"
                lines.append(value_line(label, np.asarray(value, np.float32)))
        return lines

    def acceptance(self, operands: object) -> list[Section]:
        """How `explain` describes the gates, and the evidence for a declared model."""
        summation = self.summation
        model = None if operands is get_format("int8") else summation.model(operands)
        if operands is get_format("int8"):
            sums = "Sums are exact."
        elif summation.fixes_bits(operands):
            sums = f"Sums equal those of the model, bit for bit: {summation.describe(operands)}."
        else:
            bound = summation.describe(operands) if model else "the weakest model for the device"
            sums = (
                "A sum that is exact in any order must be exact. Any other lies, without bias, "
                f"within the bound derived for {bound}."
            )
            sums += "" if model else " On a GPU, sums must equal the model that the outputs show."
        rules = [
            sums,
            f"A sum is multiplied by its scales in float32, {SCALE_ORDERS[summation.scale_order]}.",
            "Outputs round to nearest even, and a zero may have either sign.",
            "M, N and K are multiples of {}, {} and {}.".format(*self.multiples),
        ]
        evidence = [f"This arithmetic: {Evidence.SOURCE}"]
        evidence += [f"{model.name}: {model.evidence}", model.source] if model else []
        return [("Acceptance", rules), ("Evidence", evidence)]


class GemmShapes(Shapes):  # LEGACY
    def awkward(self):
        return self.contract.awkward_shapes(self.plan, False)

    def production(self):
        return self.contract.production_shapes(self.plan)

    def batches(self):
        return self.contract.batch_shapes(self.plan)

    def large_cases(self, shape):
        return self.contract.large_cases(self.plan)(shape)

    def with_exact_sums(self, inputs):
        return self.contract.with_exact_sums(inputs)


shapes_for.register(Gemm, GemmShapes)
