"""The checks that vary a kernel's values."""

import zlib
from collections.abc import Callable
from functools import lru_cache

import hypothesis
import numpy as np

from bitparity.conformance.calling.examination import Ended, Examination
from bitparity.conformance.core.declarations import UNLIMITED
from bitparity.conformance.core.plan import Case, Plan, narrow, repeated
from bitparity.conformance.inputs import tensors
from bitparity.conformance.strategies import matrices
from bitparity.reference.base.arrays import Array, round_up


def fixed(check: str) -> Callable[[Examination], None]:
    def run(examination: Examination) -> None:
        for plan in examination.plans():
            for case in examination.contract.cases(check, plan):
                examination.run(case, quietly=case.is_narrow)

    return run


def values(examination: Examination) -> None:
    for plan in examination.plans():
        examination.run(examination.ordinary(plan.plain_shape(), plan.dtype))
        draw = _KEEPING.get(plan.profile.name, _examples)
        span = examination.contract.magnitudes(plan.dtype)
        for number, x in enumerate(draw(plan, span, examination.settings.seed)):
            _run_in_any_shape(examination, f"random example {number}", x, plan)


@lru_cache(maxsize=64)
def _drawer(plan: Plan, span: tuple[float, float]) -> Callable[[bytes], list[Array]]:
    """From bytes to the example that they make, if they make one."""
    drawn: list[Array] = []

    @hypothesis.settings(database=None, deadline=None)
    @hypothesis.given(matrices(plan.dtype, span, plan.shape_multiple, plan.experts))
    def collect(x: Array) -> None:
        drawn.append(x)

    def draw(choices: bytes) -> list[Array]:
        collect.hypothesis.fuzz_one_input(choices)  # type: ignore[attr-defined]
        return [drawn.pop()] if drawn else []

    return draw


def _examples(plan: Plan, span: tuple[float, float], seed: int) -> list[Array]:
    """Draws from seeded bytes. Hypothesis's own generator also uses constants that it finds in
    whichever modules are imported, so its seed alone would not reproduce a run."""
    drawn: list[Array] = []
    generator = np.random.default_rng([seed, zlib.crc32(f"{plan.dtype} {span}".encode())])
    while len(drawn) < plan.profile.examples:
        drawn += _drawer(plan, span)(generator.bytes(1024))
        # All zeros is what the strategy shrinks to, and belongs to `tiny`.
        if drawn and np.count_nonzero(drawn[-1]) < drawn[-1].size // 2:
            drawn.pop()
    return drawn


# Drawing costs more than judging, and neighbouring contracts share their formats and blocks.
_KEEPING = {"quick": lru_cache(maxsize=64)(_examples), "standard": lru_cache(maxsize=24)(_examples)}


def _run_in_any_shape(examination: Examination, label: str, x: Array, plan: Plan) -> None:
    """A refused shape is for `shapes` to report; here the values are tried again in a plain one."""
    contract = examination.contract
    if examination.run(Case(label, contract.from_values(x)), quietly=True) is None:
        examination.run(Case(label, contract.from_values(plan.matrix_of(x))))


def run_on_matrix(examination: Examination, label: str, matrix: Array, plan: Plan) -> None:
    """Somebody's own values, in the plan's dtype and in their own width if the kernel takes it."""
    x = narrow(matrix, plan.dtype)
    most_rows, *_, widest = examination.kernel.max_shape or (UNLIMITED, UNLIMITED)
    rows, columns = round_up(len(x), plan.shape_multiple[0]), x.shape[1]
    if columns % plan.shape_multiple[1] or columns > widest:
        examination.leave_out("the widths of some tensors, whose values went into a plain shape")
        x = plan.matrix_of(x)
    else:
        x = repeated(x, (rows, columns))
        x = np.stack([x, x[::-1] * x.dtype.type(0.5)]) if plan.experts else x
    step = max(most_rows - most_rows % plan.shape_multiple[0], plan.shape_multiple[0])
    for first in range(0, x.shape[-2], step):
        inputs = examination.contract.from_values(x[..., first : first + step, :])
        examination.run(Case(label, inputs, is_required=True, is_real=True))


def real_tensors(examination: Examination) -> None:
    settings = examination.settings
    if settings.tensors is None:
        raise Ended("skip", "no tensors were given")
    used = 0
    for label, matrix in tensors.pieces(
        settings.tensors, settings.profile.tensor_elements, settings.seed
    ):
        used += matrix.size
        for plan in examination.plans():
            run_on_matrix(examination, label, matrix, plan)
    stored = tensors.stored_tensors(settings.tensors)
    total = sum(tensor.size for tensor in stored)
    how_many = "all" if used == total else f"a sample of {used:,} of the"
    examination.notes.append(f"Tried {how_many} {total:,} elements in {len(stored)} tensors.")
