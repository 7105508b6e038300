"""Which kernels a run is about: ours, a library's, or those that a user names."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bitparity.conformance.adapters.in_tree import in_tree_kernels
from bitparity.conformance.adapters.key_values import parse_keywords
from bitparity.conformance.adapters.libraries.discovery import library_kernels
from bitparity.conformance.adapters.loading import load_kernels
from bitparity.conformance.core.kernel import Kernel
from bitparity.device.runtime.targets import get_target


@dataclass(frozen=True)
class Selection:
    target: str = "auto"
    profile: str = "quick"
    sources: str | None = None
    libraries: Sequence[str] = ()
    specs: Sequence[str] = ()
    contract: str | None = None
    keywords: Sequence[str] = ()
    device: str | None = None

    def kernels(self) -> list[Kernel]:
        if self.specs:
            given = parse_keywords(self.keywords) | ({"device": self.device} if self.device else {})
            return [
                kernel for spec in self.specs for kernel in load_kernels(spec, self.contract, given)
            ]
        target = get_target(self.target)
        if self.libraries:
            return [
                kernel
                for name in self.libraries
                for kernel in library_kernels(name, str(target.device))
            ]
        sources = None if self.sources is None else Path(self.sources).absolute()
        return in_tree_kernels(target, self.profile != "quick", sources)
