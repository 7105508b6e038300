"""The checks that vary a kernel's values."""

from collections.abc import Callable

from bitparity.conformance.calling.examination import Ended, Examination
from bitparity.conformance.core.plan import Case, Plan, narrow
from bitparity.conformance.inputs import tensors
from bitparity.conformance.inputs.shapes import shapes_for
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.counting import counted


def fixed(check: str) -> Callable[[Examination], None]:
    def run(examination: Examination) -> None:
        for plan in examination.plans():
            for case in examination.contract.cases(check, plan):
                examination.run(case, quietly=case.is_narrow)
            for what in examination.contract.left_out(check, plan):
                examination.leave_out(what)

    return run


def values(examination: Examination) -> None:
    for plan in examination.plans():
        examination.run(examination.plain(plan))
        drawn = shapes_for(examination.contract, plan).random_inputs(examination.settings.seed)
        for number, example in enumerate(drawn):
            # A refused shape is for `shapes` to report.
            label = f"random example {number}"
            if not examination.run(Case(label, example.inputs), quietly=True):
                examination.run(Case(label, example.in_a_plain_shape()))


def run_on_matrix(examination: Examination, label: str, matrix: Array, plan: Plan) -> None:
    """Somebody's own values, in the plan's dtype and in their own width if the kernel takes it."""
    own = shapes_for(examination.contract, plan)
    if not own.takes_width(matrix.shape[1]):
        examination.leave_out("the widths of some tensors, whose values went into a plain shape")
    for inputs in own.inputs_from_matrix(narrow(matrix, plan.dtype)):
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
    examination.notes.append(
        f"Tried {how_many} {counted(total, 'element')} in {counted(len(stored), 'tensor')}."
    )
