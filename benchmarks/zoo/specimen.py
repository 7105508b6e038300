"""One kernel of the zoo, and how its verdict is scored."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from bitparity.conformance import Verdict, check
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.api import kernels_of
from bitparity.conformance.engine.checks.table import checks_for
from bitparity.conformance.engine.run import run_check
from bitparity.reports.model.record import Result


@dataclass(frozen=True)
class Specimen:
    """`causes` are the cause ids that are true of the fault; a correct kernel has none.

    `build` makes the kernel afresh, since some keep state or need a compiler. `usual` takes
    the place of `baselines.usual_tests`, for an operation that its libraries test in another way.
    """

    name: str
    kind: str
    contract: str | Callable[..., Any]
    build: Callable[[], Callable[..., Any]]
    causes: tuple[str, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    needs_gpu: bool = False
    usual: Callable[["Specimen"], dict[str, bool]] | None = None

    def check(self, **more: Any) -> Verdict:
        return check(self.build(), self.contract, **(self._arguments() | more))

    def results(self) -> Iterator[Result]:
        """Those of `check`, one at a time."""
        keywords = self._arguments()
        settings, only = (
            Settings.of(keywords.pop("profile", "quick"), 0),
            keywords.pop("only", None),
        )
        (kernel,) = kernels_of(self.build(), self.contract, keywords)
        for name in [only] if only else checks_for(kernel.contract):
            yield run_check(kernel, name, settings).result

    def _arguments(self) -> dict[str, Any]:
        on_gpu = {"device": "cuda", "profile": "standard"} if self.needs_gpu else {}
        return {"name": self.name, **on_gpu, **self.keywords}

    def score(self, verdict: Verdict) -> str:
        """ "missed", "caught" (and left unexplained), "named" or "misnamed"."""
        if verdict.passed:
            return "missed"
        named = causes_in(verdict)
        return "misnamed" if named - set(self.causes) else "named" if named else "caught"


def causes_in(verdict: Verdict) -> set[str]:
    named = set()
    for result in verdict.results:
        if result.failure and result.failure.cause:
            named |= set(result.failure.cause.id.split("+"))
        elif str(result.pin).startswith("raises#"):
            named.add("raises")
    return named - {"unexplained"}


def planted(
    kind: str,
    name: str,
    contract: str | Callable[..., Any],
    kernel: Callable[..., Any],
    *causes: str,
    **keywords: Any,
) -> Specimen:
    return Specimen(name, kind, contract, lambda: kernel, causes, keywords)
