"""What the GEMM contracts share: how their inputs are built, and how a product is judged."""

import math
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import VALUE_CHECKS, Contract, Reach, Section
from bitparity.conformance.core.plan import Case, Inputs, Plan, fixed_generator
from bitparity.conformance.inputs.far_scales import far_powers
from bitparity.conformance.judging.display import value_line, value_text
from bitparity.conformance.judging.distinct import Distinct
from bitparity.conformance.ops.gemm import operands
from bitparity.conformance.ops.gemm.experts import Grouped
from bitparity.conformance.ops.gemm.operands import Draft, Factors, Maker, Sizes
from bitparity.conformance.ops.gemm.options import GemmOptions
from bitparity.conformance.ops.gemm.ports import GemmSignature
from bitparity.conformance.ops.gemm.sums.epilogue import Epilogue
from bitparity.conformance.ops.gemm.sums.gates import allowed_for
from bitparity.conformance.ops.gemm.sums.problem import SCALE_ORDERS, Problem
from bitparity.conformance.ops.gemm.sums.product import Product
from bitparity.conformance.ops.gemm.sums.summation import Summation
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, DType, Shape, round_up
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.bounds.sums import error_in
from bitparity.reference.formats.table import Format, get_format
from bitparity.reports.model.record import Line

_M, _N, _K = range(3)
_PLAIN_COLUMNS = 128
# The fields of a problem that a failure's message shows, unless they have these values.
_NEUTRAL = {"a_scale": 1, "b_scale": 1, "bias": 0, "c": 0, "d_scale": 1}


@dataclass(frozen=True, kw_only=True)
class Gemm(Contract):
    """A product of a's M rows with b's N rows, K deep. `multiples` are those of M, N and K.

    `of` sets the fields from the options, and `specialize` adds what the kernel declares.
    """

    options: GemmOptions
    summation: Summation
    epilogue: Epilogue
    multiples: Sizes
    # Libraries choose their split of K by the shape, so this is checked only if promised.
    batch_invariant: bool = False

    @property
    @abstractmethod
    def single(self) -> GemmSignature:
        """The signature of one product, without any experts."""

    @abstractmethod
    def summed_dtype(self, inputs: Inputs) -> DType:
        """The type that the multiplier sees."""

    @abstractmethod
    def assemble(self, draft: Draft) -> Inputs:
        """One product's inputs around a draft's operands."""

    @abstractmethod
    def problem(self, inputs: Inputs, summation: Summation) -> Problem:
        """For the inputs of one product, with scales for each row and each column."""

    def formats(self, dtype: DType) -> tuple[Format, Format]:
        """Of the operands' elements, when the kernel is tried on `dtype`."""
        a, b = (port.format or get_format(dtype) for port in self.single.inputs[:2])
        # Unsigned codes stand for signed weights.
        return a, b if b.signed else replace(b, signed=True)

    def lowest_scales(self, inputs: Inputs) -> Inputs | None:
        """The inputs with the smallest scales that the formats hold, if that is a case."""
        return None

    @cached_property
    def signature(self) -> GemmSignature:
        grouping = self.options.experts
        return Grouped.of(self.single, grouping == "contiguous") if grouping else self.single

    @property
    def dims(self) -> dict[str, int]:
        return dict(zip("MNK", self.multiples, strict=True))

    @property
    def value_checks(self) -> tuple[str, ...]:
        a, b = self.formats(FLOAT_DTYPES["float16"])
        applies = {"nonfinite": bool(a.nan_code or b.nan_code), "exhaustive": a.bits < 32}
        return tuple(check for check in VALUE_CHECKS if applies.get(check, True))

    @property
    def reach(self) -> Reach:
        # The judge finds a product's distinct rows and columns itself.
        # Offsets would have to grow from one copy of contiguous experts to the next.
        return Reach(
            whole_rows=True,
            in_order=True,
            batch_invariant=self.batch_invariant,
            can_repeat_rows=self.options.experts != "contiguous",
        )

    def specialize(self, device: str, declared: Mapping[str, Any]) -> "Gemm":
        rows, columns, depth = map(math.lcm, self.multiples, declared.get("multiple_of", (1, 1, 1)))
        return replace(
            self,
            summation=replace(self.summation, device=device),
            multiples=(rows, columns, depth),
            batch_invariant=declared.get("batch_invariant", False),
        )

    def _whole_shape(self, shape: Shape) -> Shape:
        """With an N that follows from M and K, if it has none."""
        if len(shape) == 3 + self.signature.experts:
            return shape
        *leading, rows, depth = shape
        columns = _PLAIN_COLUMNS if rows % _PLAIN_COLUMNS == 0 else 16 * (1 + (rows + depth) % 11)
        return (*leading, rows, round_up(columns, self.multiples[1]), depth)

    def build(
        self, make: Maker, shape: Shape, dtype: DType, seed: int = 0, pooled: bool = False
    ) -> Inputs:
        """A large `pooled` product repeats a few rows of each operand, in no periodic order."""
        *leading, rows, columns, depth = shape
        side = operands.pool_side((rows, columns, depth)) if pooled else max(rows, columns)
        single, formats, each = self.single, self.formats(dtype), []
        for expert in range(max(math.prod(leading), 1)):
            is_fixed = not (seed or expert)
            generator = fixed_generator() if is_fixed else np.random.default_rng([seed, expert])
            in_rows, row_picks = operands.pool_of(rows, side, single.block("M"), generator)
            in_columns, column_picks = operands.pool_of(columns, side, single.block("N"), generator)
            draft = make(Draft(formats, (in_rows, in_columns, depth), generator, expert))
            inputs = self.assemble(draft)
            inputs = self._mirrored(inputs, generator) if draft.cancels else inputs
            for dim, picks in ((_M, row_picks), (_N, column_picks)):
                inputs = inputs if picks is None else single.taken(inputs, dim, picks)
            each.append(inputs)
        signature = self.signature
        return signature.stacked(each, shape) if isinstance(signature, Grouped) else each[0]

    def from_values(self, x: Array) -> Inputs:
        make = partial(operands.around, x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]))
        return self.build(make, self._whole_shape(x.shape), x.dtype, zlib.crc32(x.tobytes()) + 1)

    def ordinary(self, shape: Shape, dtype: DType) -> Inputs:
        return self.build(operands.ordinary, self._whole_shape(shape), dtype, pooled=True)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        leading = plan.plain_shape()[:-2]
        for label, make, sizes in operands.fixed_cases(check, plan, self.formats(plan.dtype)):
            shape = (*leading, *map(round_up, sizes, self.multiples))
            yield Case(label, self.build(make, shape, plan.dtype))
        shape = self._whole_shape(plan.plain_shape())
        if check == "tiny":
            make = partial(operands.small_integers, Factors.POWERS_OF_TWO)
            if lowest := self.lowest_scales(self.build(make, shape, plan.dtype)):
                yield Case("the lowest scales", lowest)
        scales = [name for name in self.single.input_names if "scale" in name and name != "d_scale"]
        for side in dict.fromkeys("a" if name.startswith("a_") else "b" for name in scales):
            for power in far_powers(check, self._of_scaled_values(plan.dtype)):
                make = partial(operands.shifted, (power, 0) if side == "a" else (0, power))
                label = f"{side}'s scales times 2**{power}"
                yield Case(label, self.build(make, shape, plan.dtype))

    def _of_scaled_values(self, dtype: DType) -> list[Format]:
        """The formats in which a kernel may hold what it has scaled, a 16-bit operand's too."""
        outputs = (port.format or get_format(dtype) for port in self.single.outputs)
        formats = self.formats(dtype)[0], get_format(self.summation.held_in(dtype)), *outputs
        return [each for each in formats if each.bits > 8 and each.kind == "float"]

    def _mirrored(self, inputs: Inputs, generator: np.random.Generator) -> Inputs:
        """The second half of K cancels the first, so that only the accumulator's errors remain."""
        block = self.single.block("K")
        name, a = next(iter(inputs.items()))
        blocks = np.arange(a.shape[1]).reshape(-1, block)
        half = len(blocks) // 2
        echo = generator.permuted(generator.permutation(blocks[:half]), axis=1)
        order = np.concatenate([blocks[:half], echo, blocks[2 * half :]]).ravel()
        signs = np.where(np.arange(len(order)) < half * block, 1, -1).astype(a.dtype)
        mirrored = self.single.taken(inputs, _K, order)
        return mirrored | {name: mirrored[name] * signs}

    def _problem_at(
        self, inputs: Inputs, rows: Array, columns: Array, summation: Summation
    ) -> Problem:
        """For any rows and columns, each of which is given its own copy of its block's scales."""
        for dim, picks in ((_M, rows), (_N, columns)):
            along = self.single.along(dim).items()
            inputs = inputs | {n: inputs[n].take(picks // axis.per, at) for n, (at, axis) in along}
        return self.problem(inputs, summation)

    def product_of(self, inputs: Inputs) -> Product:
        """For the inputs of one product."""
        shape, (stored, *_) = self.single.shape_of(inputs), self.single.storage(inputs).values()

        def distinct(dim: int) -> Distinct:
            picks = np.arange(shape[dim])
            along = (
                (inputs[name].take(picks // axis.per, at) if axis.per > 1 else inputs[name], at)
                for name, (at, axis) in self.single.along(dim).items()
            )
            return Distinct.among(shape[dim], *along)

        return Product(
            self.summation,
            replace(self.epilogue, format=stored.format),
            self.summed_dtype(inputs),
            partial(self._problem_at, inputs),
            distinct(_M),
            distinct(_N),
            shape[_K],
        )

    def fullest_product(self, inputs: Inputs, d: Array) -> tuple[Inputs, Array]:
        """The inputs and the part of `d` of the expert with the most rows, if there are experts."""
        if not isinstance(signature := self.signature, Grouped):
            return inputs, d
        expert, name = int(inputs["rows"].argmax()), signature.output_names[0]
        return signature.one(inputs, expert), d[signature.place(name, inputs, expert)]

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        if isinstance(signature := self.signature, Grouped):
            return signature.allowed(self.allowed_of_one, inputs, observed, self.options.padding)
        return self.allowed_of_one(inputs, observed)

    def allowed_of_one(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        # The sums call the product d, whatever the contract calls it.
        own = self.single.output_names[0]
        actual = {"d" if name == own else name: codes for name, codes in observed.items()}
        for each in allowed_for(self.product_of(inputs), actual):
            yield replace(each, output=own) if each.output == "d" != own else each

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        if isinstance(signature := self.signature, Grouped):
            inputs, index = signature.one(inputs, index[0]), index[1:]
        if len(index) != 2 or index[0] >= self.single.shape_of(inputs)[_M]:
            return []
        summation = self.summation
        problem = self._problem_at(inputs, np.array(index[:1]), np.array(index[1:]), summation)
        bound = summation.bound(problem)
        error = error_in(bound).item()
        note = f"any order is within {error:.3g} of it" if error else "exact in any order"
        lines = [Line(label="exact sum", value=value_text(bound.value.item()), note=note)]
        if error and summation.fixes_bits(self.summed_dtype(inputs)):
            modelled = summation.modelled(problem).low
            lines.append(value_line("model's sum", modelled[0, 0].astype(np.float32)))
        for name, neutral in _NEUTRAL.items():
            if (value := getattr(problem, name).item()) != neutral:
                label = name if name in inputs else "scale"
                lines.append(value_line(label, np.asarray(value, np.float32)))
        return lines

    def acceptance(self, summed: DType) -> list[Section]:
        """How `explain` describes the gates, and the evidence for a declared model."""
        summation = self.summation
        model = None if summed == np.int8 else summation.model(summed)
        if summed == np.int8:
            sums = "Sums are exact."
        elif summation.fixes_bits(summed):
            sums = f"Sums equal those of the model, bit for bit: {summation.describe(summed)}."
        else:
            bound = summation.describe(summed) if model else "the weakest model for the device"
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
        if isinstance(signature := self.signature, Grouped):
            rest = "are zero" if self.options.padding == "zero" else "may hold anything"
            if signature.split == "K":
                rules.append(
                    "Each expert sums over its own rows of K, and an empty one gives zeros."
                )
            elif not signature.contiguous:
                rules.append(f"Past an expert's own rows, outputs {rest}, in an empty expert too.")
        evidence = [f"This arithmetic: {Evidence.SOURCE}"]
        evidence += [f"{model.name}: {model.evidence}", model.source] if model else []
        return [("Acceptance", rules), ("Evidence", evidence)]
