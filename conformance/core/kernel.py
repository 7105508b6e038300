"""A claim to follow a contract, and the kernel that makes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from bitparity.conformance.core.contract import Contract, id_text
from bitparity.conformance.core.declarations import Declarations
from bitparity.conformance.core.float_modes import FloatMode


@dataclass(frozen=True, eq=False, kw_only=True)
class Claim(Declarations):
    """All that it takes to judge outputs that were computed elsewhere."""

    contract: Contract
    name: str
    device: str = "cpu"
    # The declarations that were given, and not left to their defaults.
    declared: Mapping[str, Any] = field(default_factory=dict)
    # The contract as it was given, and a function's `example`, from which to make it again.
    against: Any = None
    example: object = None
    # Where `bitparity replay` finds the function again.
    origin: str = ""
    # Whether this is CUDA source, which on a CPU runs on the host target.
    is_cuda_source: bool = False
    # Why it cannot run on its device, if it cannot.
    unavailable: str = ""
    # Whether it meets the production sizes under some seeds only, as ours do on the host.
    takes_turns: bool = False

    @property
    def id(self) -> str:
        return f"{self.contract.id}:{id_text(self.name)}"

    def is_of(self, contract: object) -> bool:
        """Whether it is against this function, or a contract of this name. None stands for any."""
        return contract in (None, self.contract.name, self.against)

    @property
    def target(self) -> str:
        return "host" if self.is_cuda_source and self.device == "cpu" else self.device

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.outputs or tuple(self.contract.signature.output_names)

    @property
    def returned_names(self) -> tuple[str, ...]:
        """The outputs that are not read back from the arguments. JAX can only return them."""
        updated = () if self.framework == "jax" else self.contract.signature.updated
        return tuple(name for name in self.output_names if name not in updated)

    def expected_signature(self) -> str:
        signature = self.contract.signature
        line = signature.call_line(self.output_names, self.fills_outputs)
        ports = (f"  {port}" for port in signature.describe_ports())
        return "\n".join([f"{self.contract.name} expects {line}", *ports])

    def wrong_signature(self, how: object) -> str:
        return f"Wrong signature: {how}.\n{self.expected_signature()}"

    def without_function(self) -> "Claim":
        return Claim(**{each.name: getattr(self, each.name) for each in fields(Claim)})


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel(Claim):
    """A claim with a function that can be called."""

    function: Callable[..., Any]
    float_mode: FloatMode = field(default_factory=FloatMode)

    def call_arguments(self, given: Sequence[Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """From one for each port and buffer. A launch line takes just those."""
        return (given, {}) if self.is_cuda_source else self.contract.signature.call_arguments(given)
