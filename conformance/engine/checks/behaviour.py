"""The checks that keep the values ordinary and vary how the kernel is called."""

import re
from contextlib import suppress

import torch

from bitparity.conformance.calling import huge, modes
from bitparity.conformance.calling.caller import Misbehaviour
from bitparity.conformance.calling.examination import Ended, Examination, Observation, Raised
from bitparity.conformance.calling.memory import can_fence
from bitparity.conformance.core.codes import differs
from bitparity.conformance.core.plan import Case, Plan
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.inputs.shapes import shapes_for

_REPEATS = {"quick": 4, "standard": 25, "exhaustive": 200}
_ZEROS = re.compile("zero (blocks|rows)|all.zero")
# Batch, heads, sequence and head size.
_HEADS = (2, 3, 16, 32)
# The input, two outputs' worth of float32, and room for a kernel's temporaries.
_LARGE_BYTES = 10 * huge.LARGE_ELEMENTS


def strides(examination: Examination) -> None:
    _require_memory_access(examination)
    views = (modes.MISALIGNED, *(() if examination.kernel.contiguous else modes.STRIDED))
    for plan in examination.plans():
        case = examination.plain(plan)
        for mode in views:
            examination.run(case, mode)
        if examination.contract.signature.any_rank and plan.shape_multiple == (1, 1):
            heads = examination.ordinary(_HEADS, plan.dtype)
            for mode in views:
                examination.run(heads, mode, quietly=True)


def memory(examination: Examination) -> None:
    plans, caller = list(examination.plans()), examination.caller
    has_fences = caller.device.type == "cpu" and caller.framework.sees_memory
    if has_fences and not can_fence():
        has_fences = False
        examination.leave_out("reads past an input, which this system does not show")
    for number, plan in enumerate(plans):
        plain = examination.plain(plan)
        examination.run(plain, modes.POISONED)
        examination.run(plain, modes.READ_LATE)
        examination.run(plain, modes.REFILLED)
        for mode in (modes.FENCED_AT_END, modes.FENCED_AT_START) if has_fences else ():
            examination.run(plain, mode)
        awkward = shapes_for(examination.contract, plan).awkward()
        for shape in awkward[number :: len(plans)] if plan.profile.name == "quick" else awkward:
            case = examination.ordinary(shape, plan.dtype)
            if examination.run(case, modes.POISONED, quietly=True) and has_fences:
                examination.run(case, modes.FENCED_AT_END, quietly=True)
    # A kernel may skip the stores for a block of zeros, trusting memory that it never cleared.
    answered = [plan for plan in plans if plan.dtype not in examination.broken_dtypes]
    for case in examination.contract.cases("tiny", answered[0]) if answered else ():
        if _ZEROS.search(case.label):
            examination.run(case, modes.POISONED)


def repeat(examination: Examination) -> None:
    for plan in examination.plans():
        _repeat(examination, plan)


def _repeat(examination: Examination, plan: Plan) -> None:
    kernel = examination.kernel
    # A race needs enough work to fill the GPU.
    elements = 1 << 21 if examination.caller.on_gpu and plan.profile.name != "quick" else 1 << 16
    own = shapes_for(examination.contract, plan)
    case = own.with_room_to_differ(examination.ordinary(own.plain(elements), plan.dtype))
    first = examination.run(case)
    if first is None:
        return
    rerun = examination.caller.rerunning(case.inputs, first.outputs)
    for _ in range(_REPEATS[plan.profile.name] - 1):
        again = examination.guarded(case, modes.PLAIN, rerun)
        if again is first.outputs:
            examination.count_again(first)
            continue
        observation = examination.judged(case, modes.PLAIN, again)
        examination.count(observation)
        if kernel.deterministic and _accepted_but_unequal(first, observation, least_rank=0):
            text = (
                "the same input gave different bits, each of them allowed; declare "
                "deterministic=False if so"
            )
            examination.report(Ended("fail", text, case, cause="nondeterministic"))
    if (
        kernel.batch_invariant
        and kernel.deterministic
        and examination.contract.reach.batch_invariant
    ):
        _first_rows_alone(examination, plan)


def _first_rows_alone(examination: Examination, plan: Plan) -> None:
    contract, own = examination.contract, shapes_for(examination.contract, plan)
    batch = own.with_room_to_differ(examination.ordinary(own.taller(3), plan.dtype))
    dim = contract.reach.dim % len(own.plain())
    first_rows = contract.signature.cropped(batch.inputs, dim, slice(own.plain()[dim]))
    part = Case("the first rows alone", first_rows)
    together, alone = examination.run(batch), examination.run(part)
    if together and alone and _accepted_but_unequal(alone, together):
        text = "a row's bits depend on the rest of the batch; declare batch_invariant=False if so"
        examination.report(Ended("fail", text, batch, cause="batch-dependent"))


def _accepted_but_unequal(first: Observation, second: Observation, least_rank: int = 2) -> bool:
    """Whether two accepted answers differ where their outputs of that rank overlap."""
    if first.mismatches or second.mismatches:
        return False
    others = {comparison.output: comparison.actual for comparison in second.comparisons}
    return any(
        differs(
            each.format, each.actual, others[each.output][tuple(map(slice, each.actual.shape))]
        ).any()
        for each in first.comparisons
        if each.output in first.outputs and each.actual.ndim >= least_rank
    )


def streams(examination: Examination) -> None:
    _require_gpu(examination)
    for plan in examination.plans():
        case = examination.plain(plan)
        examination.run(case, modes.SIDE_STREAM)
        # A kernel that must refuse some values has to wait for the GPU, which no graph can hold.
        if not examination.contract.may_refuse and examination.kernel.framework == "torch":
            examination.run(case, modes.GRAPH)


def large(examination: Examination) -> None:
    _require_gpu(examination)
    if examination.settings.profile.name == "quick":
        raise Ended("skip", "it runs from the standard profile")
    if not examination.contract.reach.can_repeat_rows:
        raise Ended("skip", "this contract's outputs cannot be checked piece by piece")
    plan = min(examination.plans(), key=lambda plan: plan.dtype.itemsize)
    contract, shape = examination.contract, shapes_for(examination.contract, plan).repeatable()
    case = examination.ordinary(shape, plan.dtype)
    case = examination.stand_in_for(case) or case
    count = huge.copies_needed(examination.caller, case.inputs)
    count = 1 if contract.reach.looks_up else count
    whole = (count * shape[0], *shape[1:])
    if whole[plan.experts] > plan.limits[0]:
        raise Ended("skip", "the kernel's max_shape is smaller")
    for name in examination.kernel.output_names:
        if contract.signature.repeat_axis(name) is None:
            examination.leave_out(f"{name} past 2**31 elements")
    # The real call meets any such fault again, and reports it.
    with suppress(Raised, Misbehaviour, WrongSignature):
        examination.guarded(
            case, modes.LARGE, lambda: huge.rehearse(examination.caller, case.inputs)
        )
    with huge.gpu_to_ourselves(examination.caller.device):
        if torch.cuda.mem_get_info(examination.caller.device)[0] < _LARGE_BYTES:
            raise Ended("skip", f"it needs {_LARGE_BYTES / 2**30:.0f} GiB of free GPU memory")
        observation = examination.run(case, modes.LARGE)
    if observation and not observation.mismatches:
        examination.count_sizes(whole)
        for each in observation.comparisons:
            more = count - 1 if each.actual.ndim else 0
            examination.credit(each.output, each.elements * more, 0, each.open * more)


def _require_memory_access(examination: Examination) -> None:
    if not examination.caller.framework.sees_memory:
        raise Ended("skip", f"a {examination.kernel.framework} kernel gets copies of its inputs")


def _require_gpu(examination: Examination) -> None:
    if not examination.caller.on_gpu:
        raise Ended("skip", "it needs a GPU")
    _require_memory_access(examination)
