"""A kernel on which nothing was compared must not hide among others that pass."""

from collections.abc import Iterable

from bitparity.conformance.core.kernel import Kernel
from bitparity.reports.model.record import Result, conforms

UNCOMPARED = "nothing-compared"


def may_go_uncompared(kernel: Kernel, check: str) -> bool:
    """Its owner said so, or it is one of ours, some of which need a GPU."""
    is_ours = kernel.origin.startswith("in-tree:")
    return is_ours or check in kernel.skip


def fail_uncompared(results: Iterable[tuple[Result, bool]]) -> bool:
    """Gives each such kernel an error, and tells whether there is one.

    Each result comes with `may_go_uncompared`. A run that does not conform anyway is left as it is.
    """
    by_kernel: dict[str, list[tuple[Result, bool]]] = {}
    for result, is_excused in results:
        by_kernel.setdefault(result.kernel_id, []).append((result, is_excused))
    unexcused = [
        next(result for result, is_excused in own if not is_excused)
        for own in by_kernel.values()
        if not any(
            result.elements or result.status == "xfail" or result.failed for result, _ in own
        )
        and not all(is_excused for _, is_excused in own)
    ]
    if conforms(result for own in by_kernel.values() for result, _ in own):
        for result in unexcused:
            result.reason = (
                f"Nothing was compared on this kernel ({result.check}: {result.reason}). Select "
                f"a check that applies to it, or mark it with pytest.mark.skip."
            )
            result.status, result.pin = "error", UNCOMPARED
    return bool(unexcused)
