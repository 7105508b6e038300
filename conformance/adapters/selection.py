"""Which kernels a run is about: ours, a library's, or those that a user names."""

from pathlib import Path

from bitparity.conformance.adapters.in_tree import in_tree_kernels
from bitparity.conformance.adapters.key_values import keywords_of
from bitparity.conformance.adapters.libraries.discovery import library_kernels
from bitparity.conformance.adapters.loading import load_kernels
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.settings import RunOptions
from bitparity.device.runtime.targets import get_target


def selected_kernels(options: RunOptions) -> list[Kernel]:
    if options.specs:
        given = keywords_of(options)
        return [k for spec in options.specs for k in load_kernels(spec, options.contract, given)]
    target = get_target(options.target)
    if options.libraries:
        return [k for name in options.libraries for k in library_kernels(name, str(target.device))]
    sources = None if options.sources is None else Path(options.sources).absolute()
    return in_tree_kernels(target, options.profile != "quick", sources)
