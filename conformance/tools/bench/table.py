"""Every job that `bitparity bench` runs: the in-tree ones, or those of a user's kernel."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import repeat
from operator import mod

from bitparity.conformance.adapters.in_tree import in_tree_kernel
from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.inputs.shapes import shapes_for
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.conformance.tools.bench.cache_jobs import cache_writes
from bitparity.conformance.tools.bench.conversion_jobs import casts, layouts, quantizers
from bitparity.conformance.tools.bench.fused_jobs import fusions, statistics
from bitparity.conformance.tools.bench.gemm_jobs import gemms
from bitparity.conformance.tools.bench.job import Arguments, Job, Workbench, whole
from bitparity.conformance.tools.bench.measuring import call_of
from bitparity.reference.base.arrays import FLOAT_DTYPES, round_up

# To add jobs, list their function from a `Workbench` to `Job`s.
_JOB_LISTS = (casts, quantizers, layouts, fusions, statistics, gemms, cache_writes)
# Options that say how a kernel rounds, and not what it takes or gives.
_OF_ARITHMETIC = {
    *("accumulation", "promote_every", "scale_order", "scale_applied", "bias_applied"),
    *("split_k", "split_k_tile", "split_k_dtype", "math", "intermediate_dtype"),
    *("division", "rope_rounding"),
}
# With no more, a product is limited by reading its weights, and is set beside a copy.
_FEW_ROWS = 64


def in_tree_jobs(bench: Workbench) -> list[Job]:
    return [job for jobs in _JOB_LISTS for job in jobs(bench)]


def name_of(job: Job) -> str:
    contract = job.kernel.contract if job.kernel else get_contract(job.contract, job.options)
    return f"{contract.id} {job.label}".strip()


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
        yield from _at_own_shapes(replace(own, kernel=kernel), kernel, None, bench.size)
        return
    alike = [job for job in in_tree_jobs(bench) if _signature(job) == _signature(own)]
    alike = [job for job in alike if name_of(replace(job, label="")) == contract.id] or alike
    nearest = alike[-1] if alike else own
    ours = kernel_of(nearest, bench)
    peers = dict(nearest.peers)
    if ours and not ours.unavailable:
        peers = {ours.name: partial(call_of, ours), **peers}
    peers.pop(kernel.name, None)
    own = replace(own, kernel=kernel, peers=peers)

    takes_bfloat16 = "bfloat16" in kernel.dtypes or not contract.signature.takes_values
    fitting = [job for job in alike if not any(map(mod, job.shape_multiple, kernel.multiple_of))]
    if fitting and takes_bfloat16 and not kernel.shapes:
        for label, job in {job.label: job for job in fitting}.items():
            yield replace(
                job,
                options=contract.options.changed(),
                kernel=kernel,
                peers=peers,
                label=f"{kernel.name} {label}",
                checked=job.checked if job.checked_output else whole,
            )
    else:
        yield from _at_own_shapes(own, kernel, "bfloat16" if takes_bfloat16 else None, bench.size)


def _at_own_shapes(job: Job, kernel: Kernel, dtype: str | None, size: int) -> Iterator[Job]:
    signature, examination = kernel.contract.signature, Examination(kernel, Settings())
    dtype = (dtype or kernel.dtypes[0]) if signature.takes_values else "float32"
    plan, multiples = examination.plan(FLOAT_DTYPES[dtype]), signature.multiples

    def arguments(shape: tuple[int, ...]) -> Arguments:
        return tuple(examination.caller.arguments(examination.ordinary(shape, plan.dtype).inputs))

    # A product has three sizes, and takes half as much of each.
    size //= max(len(multiples) - 1, 1)
    steps = map(math.lcm, multiples.values(), kernel.declared.get("multiple_of", repeat(1)))
    square = (*plan.plain_shape()[:-2], *(round_up(size, step) for step in steps))
    if (own := shapes_for(kernel.contract, plan)).plain() != plan.plain_shape():
        usable = (shape for shape in own.production() if not own.why_not(shape))
        square = max(usable, key=signature.work_in, default=own.plain())
    is_product = tuple(multiples) == ("M", "N", "K") and not signature.experts
    for shape in kernel.shapes or (square,):
        label = f"{kernel.name} {'x'.join(map(str, shape))}"
        operations = 2 * math.prod(shape) if is_product and shape[-3] > _FEW_ROWS else 0
        yield replace(job, label=label, arguments=partial(arguments, shape), operations=operations)


def _signature(job: Job) -> tuple[str, dict[str, object]]:
    options = get_contract(job.contract, job.options).options.changed()
    return job.contract, {name: v for name, v in options.items() if name not in _OF_ARITHMETIC}
