"""The contract that one kernel makes for another: the same bits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from bitparity.conformance.calling.frameworks import array_from
from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import Reach, Section
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.tracing.examples.contract import ByExample


@dataclass(frozen=True, kw_only=True, eq=False)
class SameBits(ByExample):
    @property
    def reach(self) -> Reach:
        # The old kernel's bits may depend on the batch, so it is given every call whole.
        return replace(super().reach, in_order=True, can_repeat_rows=False)

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        storage = self.signature.storage(inputs)
        for name, result in self.results(inputs).items():
            array = self.signature.as_stored(name, array_from(result))
            yield Allowed(name, storage[name].format, storage[name].read(name, array)[0])

    def explain(self) -> list[Section]:
        return [("Arithmetic", ["The bits of the old kernel. Any NaN stands for any other."])]
