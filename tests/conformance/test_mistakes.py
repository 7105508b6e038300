"""Each plausible mistake is caught by the check that is meant for it, and its twin passes."""

import pytest
import torch

from bitparity.conformance import assert_matches, check, cuda_kernel
from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.checks.table import PROCEDURES
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.policy import LiveCheck
from bitparity.reference import InputError

from .mistakes import MISTAKES, amax_of, fp8

LAUNCH = "quantize<T><<<ceil_div(numel, 256), 256>>>(x, codes, scales, numel)"
SHARED = """#include <cuda_fp8.h>
#include <cstdint>
template <class T>
__global__ void quantize(const T* x, uint8_t* codes, uint8_t* scales, int64_t n) {
  __shared__ int shared[8];
  const int64_t base = int64_t(blockIdx.x) * 256, i = base + threadIdx.x;
  const float value = i < n ? float(x[i]) : 0.f;
  int amax = __float_as_int(value) & 0x7FFFFFFF;
  for (int d = 16; d; d /= 2) amax = max(amax, __shfl_xor_sync(~0u, amax, d));
  const int scale = max((amax >> 23) - 8, 0);
  if (threadIdx.x % 32 == 0) shared[threadIdx.x / 32] = amax >= 0x7F800000 ? 255 : scale;
  BARRIER
  const int lane = int(threadIdx.x) - READER * 32;  // one warp stores all eight scales
  if (lane >= 0 && lane < 8 && base + lane * 32 < n) scales[base / 32 + lane] = shared[lane];
  const float factor = __int_as_float((254 - scale) << 23);
  if (i < n) codes[i] = __nv_cvt_float_to_fp8(value * factor, __NV_SATFINITE, __NV_E4M3);
}
"""


class Caught(Exception):
    pass


class UntilWrong(Examination):
    """Stops at the first fault, and so saves the diagnosis."""

    def count(self, observation):
        if observation.mismatches:
            raise Caught
        super().count(observation)

    def report(self, incident):
        raise Caught(incident)


@pytest.mark.sampled(every=9)
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_caught_and_its_twin_is_not(name):
    make, contract, check_name, declarations = MISTAKES[name]
    twin, faulty = (
        UntilWrong(make_kernel(make(wrong), contract, **declarations), Settings())
        for wrong in (False, True)
    )
    PROCEDURES[check_name](twin)
    assert twin.cases
    with pytest.raises(Caught):
        PROCEDURES[check_name](faulty)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("scale_cached_by_pointer", "stale-input"),
        ("double_buffered_output", "shared-output"),
        ("static_output_for_decode", "shared-output"),
        ("permuted_heads", "strides-ignored"),
    ],
)
def test_a_mistake_of_conduct_is_named(name, cause):
    make, contract, check_name, declarations = MISTAKES[name]
    (result,) = check(make(True), contract, only=check_name, **declarations).results
    assert result.failure.cause.id == cause


def test_a_constant_output_may_be_shared():
    one = torch.ones(1)

    def quantize(x, scale, amax):
        return fp8(x.float() * scale), amax_of(x, amax), one if scale == 1 else 1 / scale

    assert check(quantize, "fused/cast", dtypes="bfloat16", only=["memory", "sizes"])


def test_a_running_value_is_not_judged_against_itself():
    x, scale, amax = torch.randn(64, 256), torch.tensor(16.0), torch.tensor(0.0)
    before = amax.clone()
    outputs = fp8(x * scale), amax.copy_(amax_of(x * scale)), 1 / scale
    with pytest.raises(InputError, match="amax was updated in place"):
        assert_matches("fused/cast", (x, scale, amax), outputs)
    with pytest.raises(AssertionError, match="amax-after-scaling"):
        assert_matches("fused/cast", (x, scale, before), outputs)


def test_a_live_check_gives_the_kernel_a_whole_prefill():
    shapes = []
    live = LiveCheck(lambda x: shapes.append(x.shape) or x.bfloat16(), "cast/bf16")
    live("layer", "activation", torch.randn(1100, 4096), 0)
    assert (shapes, live.verdict.results[0].elements) == ([(1100, 4096)], 1100 * 4096)


@pytest.mark.slow
@pytest.mark.parametrize("reader", [0, 7])
def test_the_host_shows_a_missing_barrier_whichever_warp_reads(tmp_path, reader):
    def passes(barrier):
        path = tmp_path / f"{len(barrier)}.cu"
        path.write_text(SHARED.replace("BARRIER", barrier).replace("READER", str(reader)))
        kernel = cuda_kernel(
            path, "quantize/mxfp8_e4m3.floor", LAUNCH, dtypes=["bfloat16"], device="host"
        )
        return check(kernel, only="tiny").passed

    assert (passes("__syncthreads();"), passes("")) == (True, False)
