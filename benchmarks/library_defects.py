"""Faults of TransformerEngine, FlashInfer and DeepGEMM, shown on a GPU without bitparity.

    python benchmarks/library_defects.py [NAME ...]

Each is shown after the nearest input that works. Most end in a crash, so each gets a process.
"""

from functools import partial

import torch
from defects import show_each

FP8 = torch.float8_e4m3fn
ones = partial(torch.ones, device="cuda")
zeros = partial(torch.zeros, device="cuda")


def transformer_engine():
    import transformer_engine.pytorch as te
    import transformer_engine_torch as tex

    return te, tex


def past_2_to_31(function, tile):
    """Repeats `tile` to 2**31 elements and then further. Every copy must give the same bytes."""
    for copies in (2**31 // tile.numel(), 2**31 // tile.numel() + 8):
        print(f"  [{copies * len(tile)}, {tile.shape[1]}]:", end=" ", flush=True)
        result = function(tile.repeat(copies, 1)).view(torch.uint8).view(copies, -1)
        wrong = (result[-8:] != result[0]).any(dim=1).sum()
        print(f"{wrong} of the last 8 copies differ from the first", flush=True)
        del result
        torch.cuda.empty_cache()


def row():
    return torch.linspace(-1, 2, 256, dtype=torch.bfloat16, device="cuda")[None]


def random_bytes(*shape):
    return torch.randint(1, 256, shape, dtype=torch.uint8, device="cuda")


def te_norm_forward(name):
    te, _ = transformer_engine()
    past_2_to_31(getattr(te, name)(256, params_dtype=torch.bfloat16), row())


def te_norm_backward(name):
    """Through the extension, since a module's forward pass would crash first."""
    _, tex = transformer_engine()

    def dx(x):
        statistics = [ones(len(x))] * (2 if name == "layernorm_bwd" else 1)
        return getattr(tex, name)(x, x, *statistics, torch.ones_like(x[0]), 0, False)[0]

    past_2_to_31(dx, row())


def te_subnormal_amax():
    te, tex = transformer_engine()
    quantizer = te.Float8CurrentScalingQuantizer(tex.DType.kFloat8E4M3, "cuda", columnwise=False)
    for value in (2e-38, 1e-38):
        x = value * ones(16, 16)
        amax, scale, scale_inv = (zeros(1) for _ in range(3))
        skip = zeros(1, dtype=torch.int32)
        tex.compute_amax(x, amax)
        tex.multi_tensor_compute_scale_and_scale_inv(
            1 << 16, skip, [[amax], [scale], [scale_inv]], 448.0, False, 0.0
        )
        master, own = (x * scale).to(FP8)[0, 0], quantizer(x)._data.view(FP8)[0, 0]
        print(
            f"  amax {amax.item():.3g}: the scale for master weights is {scale.item():.3g}, which "
            f"gives {master.item():g}; the quantiser gives {own.item():g}"
        )


def te_no_columns():
    te, tex = transformer_engine()
    quantizer = te.Float8BlockQuantizer(
        tex.DType.kFloat8E4M3, rowwise=True, columnwise=False, block_scaling_dim=1
    )
    for shape in ([0, 128], [4, 0]):
        print(f"  {shape}:", end=" ", flush=True)
        print(list(quantizer(zeros(shape)).shape), flush=True)


def flashinfer_kv_dequantize():
    import flashinfer

    def decode(source):
        """Two codes fill a byte, so half of each row stands for the whole."""
        codes, scales = source[:, :2048].contiguous(), ones(len(source), 256).to(FP8)
        return flashinfer.nvfp4_kv_dequantize(codes, scales.view(torch.uint8), ones(1))

    past_2_to_31(decode, random_bytes(1, 4096))


def flashinfer_scales(name, *arguments):
    import flashinfer

    past_2_to_31(lambda x: getattr(flashinfer, name)(x, *arguments), random_bytes(128, 256))


def deepgemm_masked_rows():
    """Expert e's weights are all e + 1, so each of its outputs must be 128 * (e + 1)."""
    import deep_gemm

    experts, n, k = 8, 128, 128
    weights = torch.arange(1.0, experts + 1, device="cuda")[:, None, None]
    b = weights.expand(experts, n, k).to(FP8).contiguous(), ones(experts, 1, 1)
    for rows in (64, 32):
        a = ones(experts, rows, k).to(FP8), ones(experts, rows, 1)
        d = zeros(experts, rows, n, dtype=torch.bfloat16)
        counts = rows * ones(experts, dtype=torch.int32)
        deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, d, counts, rows)
        print(f"  {rows} rows each: {(d != k * weights).sum()} of {d.numel()} outputs are wrong")


DEFECTS = {
    "te_layernorm": partial(te_norm_forward, "LayerNorm"),
    "te_rmsnorm": partial(te_norm_forward, "RMSNorm"),
    "te_layernorm_backward": partial(te_norm_backward, "layernorm_bwd"),
    "te_rmsnorm_backward": partial(te_norm_backward, "rmsnorm_bwd"),
    "te_subnormal_amax": te_subnormal_amax,
    "te_no_columns": te_no_columns,
    "flashinfer_kv_dequantize": flashinfer_kv_dequantize,
    "flashinfer_interleave": partial(flashinfer_scales, "block_scale_interleave"),
    "flashinfer_shuffle": partial(flashinfer_scales, "shuffle_matrix_sf_a", 128),
    "deepgemm_masked_rows": deepgemm_masked_rows,
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    show_each(DEFECTS)
