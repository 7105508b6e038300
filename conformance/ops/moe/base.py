"""What the contracts of a mixture of experts share: their kind of signature, and their shapes."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bitparity.conformance.core.contract import VALUE_CHECKS, Contract, Reach
from bitparity.conformance.core.declarations import UNLIMITED
from bitparity.conformance.core.plan import Case, Inputs, Plan, fixed_generator, repeated
from bitparity.conformance.core.ports import Port, Sizes
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.inputs.shapes import RandomExample, Shapes, shapes_for
from bitparity.reference.base.arrays import Array, DType, Shape, ceil_div, round_up

Generator = np.random.Generator
# Makes one kind of input, from a problem's sizes by name.
Maker = Callable[[Mapping[str, int], DType, Generator], Inputs]

EVIDENCE = "compared with vLLM 0.36.0 on an H200, under the options that docs/moe.md lists"

# The reference's work for a large call, in elements, and the fewest distinct tokens that it has.
_POOL_ELEMENTS, _LEAST_POOL = 1 << 17, 5


class Listing(Port):
    """A vector of integers whose length is no dimension of the problem. Its note says what is."""

    def describe(self) -> str:
        return f"int32 {self.note}"

    def read(self, argument: Array, sizes: Sizes) -> Array:
        if argument.ndim != 1:
            raise WrongSignature(f"{self.name} has shape {list(argument.shape)}, not one axis")
        return self.values_in(argument)


@dataclass(frozen=True, kw_only=True, eq=False)
class MoeSignature(Signature):
    """`flaw` says why no kernel could answer some inputs. `whole` dimensions are never cut."""

    flaw: Callable[[Inputs], str | None]
    whole: tuple[str, ...] = ()

    def steps(self, shape: Shape) -> Shape:
        each = zip(self.dims, shape, super().steps(shape), strict=True)
        return tuple(max(size, 1) if dim in self.whole else step for dim, size, step in each)

    def repeat_axis(self, name: str) -> int | None:
        return None if isinstance(self.port(name), Listing) else super().repeat_axis(name)

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        inputs = super().inputs_from(arguments)
        if flaw := self.flaw(inputs):
            raise WrongSignature(flaw)
        return inputs


class ShapeTable(NamedTuple):
    """Before they are fitted to a kernel. The higher profiles add those with `more`."""

    plain: Shape
    awkward: tuple[Shape, ...]
    more_awkward: tuple[Shape, ...]
    production: tuple[Shape, ...]
    more_production: tuple[Shape, ...]
    batches: tuple[Shape, ...]
    # What is repeated past 2**31 elements, if the plain shape would need too much memory.
    repeatable: Shape | None = None


@dataclass(frozen=True, kw_only=True)
class Moe(Contract):
    """Its first dimension is the tokens. A subclass names its kinds of input, check by check."""

    table: ClassVar[ShapeTable]

    @property
    @abstractmethod
    def makers(self) -> Mapping[str, Mapping[str, Maker]]:
        """By check and label. Under `sizes`, ordinary values come first, and then hard ones."""

    def fitting_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The nearest in which a token has enough experts to choose from."""
        return dict(sizes)

    def work_for_a_token(self, sizes: Mapping[str, int]) -> int:
        return self.signature.elements_in((1, *list(sizes.values())[1:]))

    def sizes_of(self, shape: Shape) -> dict[str, int]:
        return dict(zip(self.signature.dims, shape, strict=True))

    def make(self, maker: Maker, shape: Shape, dtype: DType, seed: Sequence[int] = ()) -> Inputs:
        """A large call draws its tokens from a few, in no periodic order."""
        sizes = self.fitting_sizes(self.sizes_of(shape))
        generator = np.random.default_rng([*shape, *seed])
        pool = max(_POOL_ELEMENTS // max(self.work_for_a_token(sizes), 1), _LEAST_POOL)
        if self.reach.in_order or shape[0] <= 2 * pool:
            return maker(sizes, dtype, generator)
        picks = generator.permutation(np.resize(np.arange(pool), shape[0]))
        return self.signature.taken(maker(sizes | {"tokens": pool}, dtype, generator), 0, picks)

    def ordinary(self, shape: Shape, dtype: DType) -> Inputs:
        return self.make(next(iter(self.makers["sizes"].values())), shape, dtype)

    def other_inputs(self, inputs: Inputs) -> Inputs:
        maker, first = next(iter(self.makers["sizes"].values())), next(iter(inputs.values()))
        return self.make(maker, self.signature.shape_of(inputs), first.dtype, [1])

    @property
    def value_checks(self) -> tuple[str, ...]:
        return tuple(check for check in self.makers if check in VALUE_CHECKS)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        shape = shapes_for(self, plan).plain()
        for label, maker in self.makers.get(check, {}).items():
            yield Case(label, self.make(maker, shape, plan.dtype))

    @property
    def reach(self) -> Reach:
        # A kernel may be chosen by the batch, and sum in another order.
        return Reach(dim=0, whole_rows=True, batch_invariant=False)


class MoeShapes(Shapes):
    contract: Moe

    def plain(self, elements: int = 1) -> Shape:
        tokens, *others = self.contract.table.plain
        return self.with_tokens(max(tokens, ceil_div(elements, others[-1])))

    def with_tokens(self, tokens: int) -> Shape:
        return self._fitted((tokens, *self.contract.table.plain[1:]))

    def repeatable(self) -> Shape:
        return self._fitted(self.contract.table.repeatable or self.taller(3))

    def awkward(self) -> list[Shape]:
        table = self.contract.table
        shapes = self._listed(table.awkward, table.more_awkward)
        return [shape for shape in shapes if not self.why_not(shape)]

    def production(self) -> list[Shape]:
        table = self.contract.table
        return self._listed(table.production, table.more_production, within_limits=False)

    def batches(self) -> list[Shape]:
        return self._listed(self.contract.table.batches, (), within_limits=False)

    def why_not(self, shape: Shape) -> str | None:
        sizes = self.contract.sizes_of(shape)
        if self.contract.fitting_sizes(sizes) != sizes:
            return "has too few experts to choose from"
        return super().why_not(shape)

    def large_cases(self, shape: Shape) -> Iterator[Case]:
        for number, (label, maker) in enumerate(self.contract.makers["sizes"].items()):
            inputs = self.contract.make(maker, shape, self.plan.dtype)
            yield Case(f"{label}, in shape {list(shape)}", inputs, is_ordinary=not number)

    def random_inputs(self, seed: int) -> Iterator[RandomExample]:
        makers = list(self.contract.makers["values"].values())
        shapes = [self.plain(), *(shape for shape in self.awkward() if shape[0])]
        generator = np.random.default_rng(seed)
        for number in range(self.plan.profile.examples):
            maker = makers[number % len(makers)]
            make = partial(self.contract.make, maker, dtype=self.plan.dtype, seed=[seed, number])
            shape = shapes[generator.integers(len(shapes)) if number >= len(makers) else 0]
            yield RandomExample(make(shape), partial(make, shapes[0]))

    def takes_width(self, width: int) -> bool:
        return False

    def inputs_from_matrix(self, x: Array) -> Iterator[Inputs]:
        """The values stand in the first input of calls in the plain shape's widths."""
        contract, signature = self.contract, self.contract.signature
        if not signature.takes_values:
            return
        name = signature.logical[0].name
        each_token = contract.ordinary(self.plain(), self.plan.dtype)[name][0].size
        shape = self.with_tokens(ceil_div(x.size, each_token))
        *_, maker = contract.makers["sizes"].values()
        inputs = maker(contract.sizes_of(shape), self.plan.dtype, fixed_generator())
        for part in np.array_split(x.reshape(-1), ceil_div(x.size, inputs[name].size)):
            yield inputs | {name: _in_range(repeated(part, inputs[name].shape))}

    def with_room_to_differ(self, ordinary: Case) -> Case:
        contract = self.contract
        sizes = contract.sizes_of(contract.signature.shape_of(ordinary.inputs))
        if "top_k" in sizes:
            # Two rows add up alike in either order.
            sizes["top_k"] = max(sizes["top_k"], 4)
        *_, (label, maker) = contract.makers.get("repeat", contract.makers["sizes"]).items()
        return Case(
            label, contract.make(maker, self._fitted(tuple(sizes.values())), self.plan.dtype)
        )

    def with_exact_sums(self, inputs: Inputs) -> Inputs:
        return self.contract.ordinary(self.contract.signature.shape_of(inputs), self.plan.dtype)

    def _listed(
        self, quick: Sequence[Shape], more: Sequence[Shape], within_limits: bool = True
    ) -> list[Shape]:
        listed = quick if self.is_quick else (*quick, *more)
        return list(dict.fromkeys(self._fitted(shape, within_limits) for shape in listed))

    def _fitted(self, shape: Shape, within_limits: bool = True) -> Shape:
        """The nearest shape that both the contract and the kernel take."""
        units = self.plan.units or tuple(self.contract.signature.dims.values())
        limits = (
            self.plan.limits if within_limits and self.plan.limits else [UNLIMITED] * len(units)
        )

        def fit(sizes: Shape) -> Shape:
            each = zip(sizes, units, limits, strict=True)
            return tuple(
                min(round_up(n, unit), max(most - most % unit, unit)) for n, unit, most in each
            )

        return fit(tuple(self.contract.fitting_sizes(self.contract.sizes_of(fit(shape))).values()))


shapes_for.register(Moe, MoeShapes)


@np.errstate(all="ignore")
def _in_range(values: Array) -> Array:
    """Each row times the power of two that takes its amax to [4, 8), where a layer's h fits."""
    wide = values.astype(np.float64)
    amax = np.nan_to_num(np.abs(wide), posinf=0).max(axis=-1, keepdims=True)
    return np.asarray(np.ldexp(wide, 3 - np.frexp(amax)[1]), values.dtype)
