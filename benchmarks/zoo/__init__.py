"""Kernels with planted faults, and correct kernels written in different ways.

None of them uses bitparity's reference, and bitparity knows nothing of them.
"""

from zoo import (
    attention_faults,
    cache_faults,
    cast_faults,
    cuda_faults,
    family_faults,
    fused_faults,
    gemm_faults,
    later_faults,
    memory_faults,
    moe_branch_faults,
    moe_faults,
    quantize_faults,
)

FAULTS = [
    *cast_faults.FAULTS,
    *quantize_faults.FAULTS,
    *memory_faults.FAULTS,
    *cuda_faults.FAULTS,
    *later_faults.FAULTS,
    *gemm_faults.FAULTS,
    *fused_faults.FAULTS,
    *family_faults.FAULTS,
    *cache_faults.FAULTS,
    *attention_faults.FAULTS,
    *moe_faults.FAULTS,
    *moe_branch_faults.FAULTS,
]
