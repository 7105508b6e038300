"""Every job that `bitparity bench` runs: the in-tree ones, or those of a user's kernel."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import repeat
from operator import le, mod

from bitparity.conformance.adapters.in_tree import in_tree_kernel
from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.inputs.shapes import shapes_for
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.conformance.tools.bench.cache_jobs import cache_writes
from bitparity.conformance.tools.bench.calls import call_of
from bitparity.conformance.tools.bench.conversion_jobs import (
    casts,
    dequantizers,
    layouts,
    quantizers,
)
from bitparity.conformance.tools.bench.fused_jobs import fusions, statistics
from bitparity.conformance.tools.bench.gemm_jobs import FEW_ROWS, gemms
from bitparity.conformance.tools.bench.job import (
    CHECKED_ROWS,
    Arguments,
    Job,
    Peer,
    Workbench,
    whole,
)
from bitparity.conformance.tools.bench.twins import interface_of
from bitparity.reference.base.arrays import FLOAT_DTYPES, round_up

# To add jobs, list their function from a `Workbench` to `Job`s.
_JOB_LISTS = (casts, quantizers, dequantizers, layouts, fusions, statistics, gemms, cache_writes)
_AT_SERVING_SHAPES = (quantizers, fusions)


def in_tree_jobs(bench: Workbench) -> list[Job]:
    found: list[Job] = []
    for jobs in _JOB_LISTS:
        shapes = bench.serving_shapes if jobs in _AT_SERVING_SHAPES else []
        served = [jobs(replace(bench, serving=shape)) for shape in shapes]
        for job, *others in zip(jobs(bench), *served, strict=True):
            found.append(job)
            for other, (rows, columns) in zip(others, shapes, strict=True):
                if not rows % _contract_of(job).reach.band:
                    label = f"{job.label} {rows}x{columns}".strip()
                    multiple = math.gcd(rows, CHECKED_ROWS), job.shape_multiple[1]
                    # So few rows are checked whole, in the very call that is timed.
                    part = other.checked_output if rows > CHECKED_ROWS else None
                    changes = {"label": label, "shape_multiple": multiple, "checked_output": part}
                    found.append(replace(other, **changes))
    return found


def _contract_of(job: Job) -> Contract:
    return job.kernel.contract if job.kernel else get_contract(job.contract, job.options)


def name_of(job: Job) -> str:
    return f"{_contract_of(job).id} {job.label}".strip()


def kernel_of(job: Job, bench: Workbench) -> Kernel | None:
    return job.kernel or in_tree_kernel(job.contract, dict(job.options), bench.target, None)


def jobs_for(kernel: Kernel, bench: Workbench) -> Iterator[Job]:
    """On the inputs of our jobs of the same signature, unless it declares shapes or needs others.

    The in-tree kernel, and the peers of those jobs, are its peers.
    """
    contract = kernel.contract
    own = Job(
        contract=contract.name, options=contract.options.changed(), arguments=tuple, checked=whole
    )
    if kernel.example is not None:
        yield from _at_own_shapes(replace(own, kernel=kernel), kernel, None, bench)
        return
    interface = interface_of(contract)
    alike = [job for job in in_tree_jobs(bench) if interface_of(_contract_of(job)) == interface]
    alike = [job for job in alike if _contract_of(job).id == contract.id] or alike

    def peers_of(job: Job) -> dict[str, Peer]:
        ours = kernel_of(job, bench)
        in_tree = {ours.name: partial(call_of, ours)} if ours and not ours.unavailable else {}
        return {**in_tree, **job.peers}

    def fits(job: Job) -> bool:
        return not any(map(mod, job.shape_multiple, kernel.multiple_of))

    takes_bfloat16 = "bfloat16" in kernel.dtypes or not contract.signature.takes_values
    fitting = {job.label: job for job in alike if fits(job)}
    if fitting and takes_bfloat16 and not kernel.shapes:
        for label, job in fitting.items():
            yield replace(
                job,
                options=contract.options.changed(),
                kernel=kernel,
                peers=peers_of(job),
                label=f"{kernel.name} {label}",
                checked=job.checked if job.checked_output else whole,
            )
    else:
        own = replace(own, kernel=kernel, peers=peers_of(alike[0] if alike else own))
        yield from _at_own_shapes(own, kernel, "bfloat16" if takes_bfloat16 else None, bench)


def _at_own_shapes(job: Job, kernel: Kernel, dtype: str | None, bench: Workbench) -> Iterator[Job]:
    signature, examination = kernel.contract.signature, Examination(kernel, Settings())
    dtype = (dtype or kernel.dtypes[0]) if signature.takes_values else "float32"
    plan, multiples = examination.plan(FLOAT_DTYPES[dtype]), signature.multiples

    def arguments(shape: tuple[int, ...]) -> Arguments:
        return tuple(examination.caller.arguments(examination.ordinary(shape, plan.dtype).inputs))

    # A product has three sizes, and takes half as much of each.
    size = bench.size // max(len(multiples) - 1, 1)
    steps = list(map(math.lcm, multiples.values(), kernel.declared.get("multiple_of", repeat(1))))
    square = (*plan.plain_shape()[:-2], *(round_up(size, step) for step in steps))
    if (own := shapes_for(kernel.contract, plan)).plain() != plan.plain_shape():
        usable = (shape for shape in own.production() if not own.why_not(shape))
        square = max(usable, key=signature.work_in, default=own.plain())
    is_product = tuple(multiples) == ("M", "N", "K") and not signature.experts
    serving = [
        shape
        for shape in (bench.serving_shapes if signature.rows_are_tokens else ())
        if len(steps) == len(shape)
        and not any(map(mod, shape, steps))
        and all(map(le, shape, kernel.max_shape))
        and not own.why_not(shape)
    ]
    for shape in kernel.shapes or dict.fromkeys((square, *serving)):
        label = f"{kernel.name} {'x'.join(map(str, shape))}"
        operations = 2 * math.prod(shape) if is_product and shape[-3] > FEW_ROWS else 0
        yield replace(job, label=label, arguments=partial(arguments, shape), operations=operations)
