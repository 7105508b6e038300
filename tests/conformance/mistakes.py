"""Mistakes that kernel authors really make, written from the manual alone.

`make(True)` is the wrong kernel and `make(False)` its right twin, each with fresh state.
"""

import itertools

import torch
import torch.nn.functional as F

E4M3 = torch.float8_e4m3fn
BF16 = {"dtypes": "bfloat16"}
MISTAKES = {}


def mistake(contract, check, **declarations):
    def register(make):
        MISTAKES[make.__name__] = make, contract, check, declarations
        return make

    return register


def fp8(v):
    return v.float().clamp(-448, 448).to(E4M3)


def amax_of(v, running=None):
    seen = v.float().abs().nan_to_num(0.0, torch.inf).flatten()
    return torch.cat([seen, torch.zeros(1) if running is None else running.reshape(1)]).max()


def per_row(v, seen=None):
    seen = v if seen is None else seen
    scale = (F.pad(seen.float().abs(), (0, 1)).amax(-1, keepdim=True) / 448).clamp(min=1e-8)
    return fp8(v.float() / scale), scale


def mm(a, b):
    return a.float() @ b.float().T


def block_mm(a, b, a_scale, b_scale):
    d = torch.zeros(len(a), len(b))
    b_scale = b_scale.repeat_interleave(128, 0)[: len(b)]
    for i in range(a.shape[1] // 128):
        k = slice(128 * i, 128 * i + 128)
        d += mm(a[:, k], b[:, k]) * (a_scale[:, i, None] * b_scale[:, i])
    return d


@mistake("gemm/weight_only", "memory", layout="row_major", **BF16)
def weight_cached_on_tensor(wrong):
    """The widened weight is kept on the weight tensor, and outlives an in-place update."""

    def kernel(x, weight, scales):
        if not (wrong and hasattr(weight, "widened")):
            weight.widened = weight.float()
        return (x.float() @ (weight.widened * scales.float()).to(x.dtype).float()).to(x.dtype)

    return kernel


@mistake("fused/cast", "memory", **BF16)
def scale_cached_by_pointer(wrong):
    """scale.item() is memoised by address to avoid a sync; the entry keeps the tensor alive."""
    cache = {}

    def kernel(x, scale, amax):
        if not wrong or scale.data_ptr() not in cache:
            cache.clear()
            cache[scale.data_ptr()] = scale, scale.item()
        value = torch.tensor(cache[scale.data_ptr()][1])
        return fp8(x.float() * value), amax_of(x, amax), 1 / value

    return kernel


@mistake("cast/e4m3fn", "memory", **BF16)
def double_buffered_output(wrong):
    """Two ping-pong buffers for each shape: the third call overwrites the first one's result."""
    rings = {}

    def kernel(x):
        if x.shape not in rings:
            rings[x.shape] = itertools.cycle([torch.empty(x.shape, dtype=E4M3) for _ in range(2)])
        return next(rings[x.shape]).copy_(fp8(x)) if wrong else fp8(x)

    return kernel


@mistake("quantize/fp8_row", "sizes", **BF16)
def static_output_for_decode(wrong):
    """The one-token path replays a graph, and returns its static output without a clone."""
    static = {}

    def kernel(x):
        codes, scales = per_row(x)
        if wrong and len(x) == 1:
            codes = static.setdefault(x.shape, codes).copy_(codes)
        return codes, scales

    return kernel


@mistake("pack/scale_128x4", "shapes")
def stale_padding(wrong):
    """The padded staging buffer is zeroed when it is allocated, not for each call."""
    staging = {}

    def kernel(array):
        rows, cols = array.shape
        r, c = -(-rows // 128), -(-cols // 4)
        if not wrong or (r, c) not in staging:
            staging[r, c] = torch.zeros(r * 128, c * 4, dtype=torch.uint8)
        staging[r, c][:rows, :cols] = array
        return staging[r, c].view(r, 4, 32, c, 4).permute(0, 3, 2, 1, 4).flatten().clone()

    return kernel


@mistake("gemm/fp8", "repeat", scales="row", accumulate=True)
def autotune_accumulates(wrong):
    """An autotuner without restore_value: a shape's first call adds the product once per trial."""
    tuned = set()

    def kernel(a, b, a_scale, b_scale, c):
        key, d = (a.shape, b.shape), c.clone()
        for _ in range(3 if wrong and key not in tuned else 1):
            d += mm(a, b) * (a_scale * b_scale.T)
        tuned.add(key)
        return d

    return kernel


@mistake("quantize/fp8_row", "sizes", **BF16)
def plan_cached_by_bucket(wrong):
    """The launch plan is keyed on the rows' next power of two, but holds the first call's grid."""
    plans = {}

    def kernel(x):
        key = max(len(x) - 1, 0).bit_length(), x.shape[1]
        grid = plans.setdefault(key, len(x)) if wrong else len(x)
        codes, scales = per_row(x)
        codes.view(torch.uint8)[grid:], scales[grid:] = 0, 0
        return codes, scales

    return kernel


@mistake("gemm/fp8", "sizes", scales="row")
def swap_ab_mid_batch(wrong):
    """The swap-AB kernel for 16 < M <= 64 and real weights reads row scales modulo 16."""

    def kernel(a, b, a_scale, b_scale):
        if wrong and 16 < len(a) <= 64 and min(b.shape) >= 1024:
            a_scale = a_scale[torch.arange(len(a)) % 16]
        return mm(a, b) * (a_scale * b_scale.T)

    return kernel


@mistake("quantize/fp8_row", "sizes", **BF16)
def two_ctas_per_row_mid_batch(wrong):
    """For 129..512 rows of 2048 or more, two CTAs share a row, and the second's amax is lost."""

    def kernel(x):
        split = wrong and 128 < len(x) <= 512 and x.shape[1] >= 2048
        return per_row(x, x[:, : x.shape[1] // 2] if split else x)

    return kernel


@mistake("gemm/fp8", "sizes", scales="row")
def split_k_uneven_tiles(wrong):
    """Skinny products split K into four equal runs of tiles, and lose the tiles left over."""

    def kernel(a, b, a_scale, b_scale):
        k = a.shape[1]
        if wrong and len(a) <= 16 and k >= 4096 and k % 128 == 0:
            k = k // 512 * 512
        return mm(a[:, :k], b[:, :k]) * (a_scale * b_scale.T)

    return kernel


@mistake("gemm/fp8", "sizes", scales="row", bias=True)
def bias_in_every_split(wrong):
    """Under split-K, each part adds the bias."""

    def kernel(a, b, a_scale, b_scale, bias):
        splits = 2 if wrong and len(a) <= 16 and a.shape[1] >= 8192 else 1
        return mm(a, b) * (a_scale * b_scale.T) + splits * bias

    return kernel


@mistake("fused/cast", "sizes", **BF16)
def amax_first_1024_partials(wrong):
    """A two-stage amax, whose second stage reads 1024 partial results of 4096 elements each."""

    def kernel(x, scale, amax):
        seen = x.flatten()[: 1024 * 4096] if wrong else x
        return fp8(x.float() * scale), amax_of(seen, amax), 1 / scale

    return kernel


@mistake("scale/delayed.te", "sizes")
def history_past_one_block(wrong):
    """One block of 256 threads takes the history's maximum, without a stride loop."""

    def kernel(history, scale):
        amax = history[: 256 if wrong else None].nan_to_num(0.0, torch.inf).amax(0)
        new = (torch.tensor(448.0) / amax).clamp(max=torch.finfo().max)
        scale = torch.where((amax > 0) & amax.isfinite(), new, scale)
        history = history.roll(-1, 0)
        history[0] = 0
        return history, scale, 1 / scale

    return kernel


@mistake("checkpoint/gptq", "sizes")
def g_idx_in_a_byte(wrong):
    """Group indices are staged as uint8, so wrap when K / 32 > 256."""

    def kernel(qweight, qzeros, scales, g_idx):
        shifts, g = torch.arange(0, 32, 4), (g_idx.byte() if wrong else g_idx).long()
        codes = (qweight[:, None] >> shifts[:, None] & 15).flatten(0, 1)
        zeros = (qzeros[..., None] >> shifts & 15).flatten(1) + 1
        return (scales[g].float() * (codes - zeros[g])).half()

    return kernel


def grouped(a, b, a_scale, b_scale, spans):
    d = torch.zeros(len(a), b.shape[1])
    for e, (start, end) in spans:
        d[start:end] = block_mm(a[start:end], b[e], a_scale[start:end], b_scale[e])
    return d


@mistake("gemm/block_scaled", "sizes", experts="contiguous", max_shape=(640, 128, 256))
def grid_from_mean_expert_load(wrong):
    """Each expert gets tiles for twice the mean load; a hot expert's other tokens are dropped."""

    def kernel(a, b, a_scale, b_scale, offsets):
        room = -(-2 * len(a) // (128 * max(len(b), 1))) * 128 if wrong else len(a)
        spans = [(s, min(e, s + room)) for s, e in itertools.pairwise([0, *offsets.tolist()])]
        return grouped(a, b, a_scale, b_scale, enumerate(spans))

    return kernel


@mistake("gemm/block_scaled", "sizes", experts="contiguous", max_shape=(640, 128, 256))
def two_empty_experts_in_a_row(wrong):
    """The scheduler steps over an empty expert with `if`, where it needs `while`."""

    def kernel(a, b, a_scale, b_scale, offsets):
        spans, last = [], -1
        for e, (start, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
            if end > start:
                spans.append((min(e, last + 2) if wrong else e, (start, end)))
                last = e
        return grouped(a, b, a_scale, b_scale, spans)

    return kernel


@mistake("fused/transpose", "shapes")
def transpose_is_a_view(wrong):
    """.contiguous() was forgotten: no byte moves, and the result aliases the input."""
    return lambda codes: codes.T if wrong else codes.T.clone(memory_format=torch.contiguous_format)


@mistake("cast/e4m3fn", "strides", **BF16)
def permuted_heads(wrong):
    """Matrices honour strides; a dense tensor of more axes is read in the order of memory."""

    def kernel(x):
        if wrong and x.ndim > 2:
            order = sorted(range(x.ndim), key=lambda axis: -x.stride(axis))
            if x.permute(order).is_contiguous():
                x = x.permute(order).reshape(x.shape)
        return fp8(x)

    return kernel


@mistake("quantize/fp8_row", "strides", batched=True, **BF16)
def batch_stride_assumed(wrong):
    """Row and column strides are passed, and the batch stride is taken as seq * row stride."""

    def kernel(x):
        if wrong and x.shape[1] > 1 and x.stride(0) > x.shape[1] * x.stride(1):
            x = x.as_strided(x.shape, (x.shape[1] * x.stride(1), *x.stride()[1:]))
        return per_row(x)

    return kernel


@mistake("gemm/block_scaled", "strides")
def scale_strides_ignored(wrong):
    """The operands' strides are honoured, but a_scale is read as if row-major."""

    def kernel(a, b, a_scale, b_scale):
        if wrong:
            a_scale = a_scale.as_strided(a_scale.shape, (a_scale.shape[1], 1))
        return block_mm(a, b, a_scale, b_scale)

    return kernel


@mistake("gemm/fp8", "boundaries", scales="row")
def scale_axis_guessed_from_length(wrong):
    """A scale's axis is inferred from its length, so M == N puts b_scale on the rows."""

    def kernel(a, b, a_scale, b_scale):
        return mm(a, b) * (a_scale * (b_scale if wrong and len(b_scale) == len(a) else b_scale.T))

    return kernel


@mistake("cast/e4m3fn", "shapes", **BF16)
def right_bits_wrong_dtype(wrong):
    """The bytes are E4M3FN, but are labelled E4M3FNUZ, so every value reads as half."""
    return lambda x: fp8(x).view(torch.float8_e4m3fnuz if wrong else E4M3)


@mistake("gemm/int8", "sizes", out_dtype="int32")
def int8_split_k_in_float(wrong):
    """For long K, exact int32 partial sums are merged in a float32 workspace."""

    def kernel(a, b):
        parts = [
            p.double() @ q.double().T
            for p, q in zip(a.tensor_split(4, 1), b.tensor_split(4, 1), strict=True)
        ]
        return sum(p.float() if wrong and a.shape[1] >= 4096 else p for p in parts).int()

    return kernel


@mistake("fused/cast_transpose_dbias", "sizes", **BF16)
def dbias_partials_in_bf16(wrong):
    """From 2048 rows, each 256-row partial sum goes through a workspace of dy's dtype."""

    def kernel(dy, scale, amax):
        codes, dbias = fp8(dy.float() * scale), dy.float().sum(0)
        if wrong and len(dy) >= 2048:
            dbias = sum(part.float().sum(0).to(dy.dtype).float() for part in dy.split(256))
        return codes, codes.T.contiguous(), dbias.to(dy.dtype), amax_of(dy, amax), 1 / scale

    return kernel


@mistake("fused/rmsnorm_plain", "sizes", **BF16)
def mean_over_padded_width(wrong):
    """The path for multiples of 1024 divides by its power-of-two block, and not by the width."""

    def kernel(x, gamma):
        n = x.shape[1]
        n = 1 << (n - 1).bit_length() if wrong and n % 1024 == 0 and n < 7168 else n
        rsigma = torch.rsqrt(x.float().square().sum(1) / n + 1e-5)
        return (gamma.float() * rsigma[:, None] * x.float()).to(x.dtype), rsigma

    return kernel
