"""Checking a kernel from Python, in the caller's own process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bitparity.conformance.calling.caller import require_setup
from bitparity.conformance.core.checks import check_names
from bitparity.conformance.core.declarations import takes_declarations
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.marker import KERNELS_ATTRIBUTE
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.checks.table import checks_for
from bitparity.conformance.engine.claims import claims_on
from bitparity.conformance.engine.declaring import Against, OldKernel, amended, make_kernel
from bitparity.conformance.engine.environment import machine_of
from bitparity.conformance.engine.known import apply_known_failures, load_known_failures
from bitparity.conformance.engine.run import blank_result, run_check
from bitparity.conformance.engine.uncompared import fail_uncompared, may_go_uncompared
from bitparity.conformance.inputs.tensors import stored_tensors
from bitparity.reference.base.errors import InputError
from bitparity.reports.model.record import Result, conforms
from bitparity.reports.views.terminal import summarize


@dataclass(frozen=True)
class Verdict:
    """What `check` and `compare` return, with a `Result` for each check. It is true if it passed.

    Print it to see each failure with its smallest input and its cause.
    """

    results: list[Result]

    @property
    def passed(self) -> bool:
        """Whether nothing failed and something was compared."""
        return conforms(self.results)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return summarize(self.results)

    __repr__ = __str__


@takes_declarations
def check(
    function: Callable[..., Any],
    contract: str | Callable[..., Any] | None = None,
    *,
    example: object = None,
    profile: str = "quick",
    seed: int = 0,
    only: Sequence[str] | str | None = None,
    tensors: str | Path | None = None,
    known_failures: str | Path | None = None,
    **options: Any,
) -> Verdict:
    """Check a kernel against a contract, such as "cast/e4m3fn", in this process.

    For a function with `@implements`, `contract` may be left out, and keywords add to its claim.

    `contract` may also be a torch function or module, your reference. Then `example` gives its
    arguments: a tuple or a dict, or a function that makes them, whose integer keywords are the
    sizes that may vary.

    About the run:
        profile: How hard to try: "quick", "standard" or "exhaustive".
        seed: The seed of the random inputs.
        only: The checks to run, if not all.
        tensors: A safetensors file, a folder or a Hugging Face model, whose values are tried too.
        known_failures: A TOML file of failures that are accepted for now.
    """
    kernels = partial(kernels_of, function, contract, _with_example(options, example))
    return _verdict(kernels, Settings.of(profile, seed, tensors), only, known_failures)


@takes_declarations
def compare(
    old: Callable[..., Any],
    new: Callable[..., Any],
    *,
    example: object,
    profile: str = "quick",
    seed: int = 0,
    only: Sequence[str] | str | None = None,
    tensors: str | Path | None = None,
    known_failures: str | Path | None = None,
    **options: Any,
) -> Verdict:
    """Check that `new` gives the very bits that `old` does, on hard values and in many sizes.

    Both take and return torch tensors. The other arguments are as for `check`.
    """
    if not callable(old):
        raise InputError(f"old is {old!r}, which cannot be called; pass a function.")

    def kernels() -> list[Kernel]:
        return [make_kernel(new, OldKernel(old), example=example, **options)]

    return _verdict(kernels, Settings.of(profile, seed, tensors), only, known_failures)


def _with_example(keywords: dict[str, Any], example: object) -> dict[str, Any]:
    return keywords if example is None else keywords | {"example": example}


def _verdict(
    make_kernels: Callable[[], list[Kernel]],
    settings: Settings,
    only: Sequence[str] | str | None,
    known_failures: str | Path | None,
) -> Verdict:
    chosen = None if only is None else check_names("only", only)
    known = [] if known_failures is None else load_known_failures(known_failures)
    kernels = make_kernels()
    if settings.tensors is not None:
        stored_tensors(settings.tensors)
    results: list[Result] = []
    excused: list[bool] = []
    for kernel in kernels:
        require_setup(kernel)
        machine = machine_of(kernel)
        for name in checks_for(kernel.contract):
            if chosen is not None and name not in chosen:
                continue
            excused.append(may_go_uncompared(kernel, name))
            if any("crash#" in str(result.pin) for result in results):
                reason = "the CUDA context is lost; `bitparity check` goes on in a new process"
                results.append(blank_result(kernel, name, "skip", reason))
                continue
            results.append(run_check(kernel, name, settings).result)
            apply_known_failures(results[-1], known, machine)
    fail_uncompared(zip(results, excused, strict=True))
    return Verdict(results)


def kernels_of(
    function: Callable[..., Any], contract: Against | None, keywords: dict[str, Any]
) -> list[Kernel]:
    """What the function claims, narrowed to `contract` and amended by `keywords`."""
    # A wrapper may well differ from what it wraps, so it takes over claims only if none is named.
    carried = getattr(function, KERNELS_ATTRIBUTE, ())
    claims = (
        claims_on(function) if contract is None else [k for k in carried if k.function is function]
    )
    matching = [claim for claim in claims if claim.is_of(contract)]
    if matching:
        return [amended(claim, keywords) for claim in matching]
    if contract is None:
        name = getattr(function, "__name__", function)
        raise InputError(
            f"contract is missing, and {name} has no @implements; name one, such as 'cast/e4m3fn'."
        )
    return [make_kernel(function, contract, **keywords)]
