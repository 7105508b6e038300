"""What the checks of one kernel share: ordinary inputs, and the verdicts on their outputs.

`shapes`, `strides` and `memory` make the same calls in different ways. The kernel runs every time,
but outputs that it has given before, to the bit, need no second reference.
"""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from bitparity.conformance.core.contract import Outputs
from bitparity.conformance.core.kernel import Claim
from bitparity.conformance.core.plan import Case
from bitparity.conformance.judging.judge import Comparison
from bitparity.reference.base.arrays import Array, DType, Shape

# Of inputs and outputs. A verdict holds a few times the bytes of its outputs besides.
_MOST_BYTES = 1 << 25


class Memo:
    def __init__(self) -> None:
        self._cases: dict[tuple[Shape, DType], Case] = {}
        self._verdicts: dict[Case, tuple[object, list[Comparison]] | None] = {}
        self._room = _MOST_BYTES

    @staticmethod
    def of(kernel: Claim) -> "Memo":
        """A kernel's checks follow each other, so only the latest kernel keeps its memo."""
        if kernel not in _LATEST:
            _LATEST.clear()
        return _LATEST.setdefault(kernel, Memo())

    def ordinary(self, shape: Shape, dtype: DType, make: Callable[[], Case]) -> Case:
        if case := self._cases.get((shape, dtype)):
            return case
        case = make()
        if self._takes(case.inputs):
            self._cases[shape, dtype], self._verdicts[case] = case, None
        return case

    def verdict(
        self, case: Case, outputs: Outputs, judge: Callable[[], list[Comparison]]
    ) -> list[Comparison]:
        if case not in self._verdicts:
            return judge()
        earlier, bits = self._verdicts[case], {n: _as_stored(a) for n, a in outputs.items()}
        if earlier and earlier[0] == bits:
            return earlier[1]
        comparisons = judge()
        if not earlier and self._takes(outputs):
            self._verdicts[case] = bits, comparisons
        return comparisons

    def _takes(self, arrays: Outputs) -> bool:
        size = sum(each.nbytes for each in arrays.values())
        if has_room := size <= self._room:
            self._room -= size
        return has_room


_LATEST: WeakKeyDictionary[Claim, Memo] = WeakKeyDictionary()


def _as_stored(array: Array) -> object:
    """All that the judge reads of an output. The strides of a view tell its layout."""
    return array.dtype, array.shape, array.strides, array.tobytes()
