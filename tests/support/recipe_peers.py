"""The real libraries behind recipes, as NumPy functions with unpacked, row-major outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
import torch
from pytest import importorskip  # noqa: PT013

from bitparity import reference as ref

ALL_DTYPES = ("float32", "bfloat16", "float16")


def _amax(blocks):
    return np.abs(blocks).max(axis=1)


def _nothing(blocks, limits):
    return np.zeros(len(blocks), bool)


@dataclass(frozen=True)
class Peer:
    """`loses` picks the blocks that the library gets wrong, given the limits of their dtype."""

    run: Callable
    loses: Callable = _nothing
    dtypes: tuple = ("float32",)
    checks: tuple = ("boundaries", "tiny", "nonfinite")
    sample: Callable = lambda array: array


def to_torch(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(np.array(array))


def _bytes(tensor):
    return tensor.contiguous().view(torch.uint8).numpy()


def _from_nibbles(packed, layout="nibbles"):
    return ref.unpack(packed, layout, (len(packed), 2 * packed.shape[1]))


def _near_power_of_two(values):
    """Where a float32 log2 may round to an integer although the value is no power of two."""
    distance = np.abs(np.log2(values) - np.round(np.log2(values)))
    return (distance > 0) & (distance < 2.0**-16)


# torchao

_TORCHAO_ELEMENTS = {
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}


def _torchao_mx(family, rule):
    element = ref.recipe(f"{family}.{rule}").element_type

    def run(x):
        mx = importorskip("torchao.prototype.mx_formats.mx_tensor")
        mode = mx.ScaleCalculationMode[rule.upper()]
        scales, codes = map(_bytes, mx.to_mx(to_torch(x), _TORCHAO_ELEMENTS[family], 32, mode))
        return _from_nibbles(codes) if family == "mxfp4" else codes, scales

    def loses(blocks, limits):
        amax = _amax(blocks)
        lowest_scale = (amax > 0) & (amax < 2.0 ** (element.emax - 126))
        return lowest_scale | (_near_power_of_two(amax / element.max_value) & (rule == "rceil"))

    return Peer(run, loses, checks=("boundaries", "tiny"))


def _torchao_nvfp4(x, decode_scale):
    nvfp4 = importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    scales, codes = map(_bytes, nvfp4.nvfp4_quantize(to_torch(x), 16, to_torch(decode_scale)))
    return _from_nibbles(codes), scales


def _torchao_fp8(granularity):
    def run(x):
        quantization = importorskip("torchao.quantization")
        q = quantization.Float8Tensor.from_hp(to_torch(x), granularity=granularity(quantization))
        return _bytes(q.qdata), q.scale.numpy()

    def loses(blocks, limits):
        return _amax(blocks) / 448 <= float(limits.smallest_subnormal) / 2

    return Peer(run, loses, ALL_DTYPES)


def _torchao_training(x, per_row):
    utils = importorskip("torchao.float8.float8_scaling_utils")
    training = importorskip("torchao.float8.float8_training_tensor")
    granularity = utils.ScalingGranularity["AXISWISE" if per_row else "TENSORWISE"]
    q = utils.hp_tensor_to_float8_dynamic(
        to_torch(x),
        torch.float8_e4m3fn,
        training.LinearMMConfig(),
        scaling_granularity=granularity,
        axiswise_dim=-1 if per_row else None,
        round_scales_to_power_of_2=per_row,
    )
    return _bytes(q._data), q._scale.numpy()


def _torchao_int8(x):
    quantization = importorskip("torchao.quantization")
    q = quantization.Int8Tensor.from_hp(to_torch(x), quantization.PerRow())
    return q.qdata.numpy(), q.scale.numpy()


# gfloat


def _gfloat_mxint8(x):
    gfloat, formats = importorskip("gfloat"), importorskip("gfloat.formats")
    info, coded = formats.format_info_mxint8, []
    for block in x.astype(np.float64).reshape(-1, 32):
        scale = gfloat.compute_scale_amax(info.etype.emax, block)
        coded.append(list(gfloat.encode_block(info, scale, block / scale)))
    coded = np.array(coded, np.uint8)
    return coded[:, 1:].reshape(x.shape).view(np.int8), coded[:, 0].reshape(len(x), -1)


# gguf


def _gguf_fields(name):
    """The columns of one block's bytes that hold its scale, and its zero point if it has one."""
    return {"mxfp4": [slice(1)], "q4_1": [slice(2), slice(2, 4)]}.get(name, [slice(2)])


def _gguf_quantize(name, x):
    gguf = importorskip("gguf")
    blocks = gguf.quantize(x, gguf.GGMLQuantizationType[name.upper()]).reshape(x.size // 32, -1)
    fields = _gguf_fields(name)
    data = blocks[:, fields[-1].stop :]
    codes = data.view(np.int8) if name == "q8_0" else np.hstack([data & 15, data >> 4])
    dtype = np.uint8 if name == "mxfp4" else np.float16
    per_block = (blocks[:, field].copy().view(dtype).reshape(len(x), -1) for field in fields)
    return codes.reshape(x.shape), *per_block


def _gguf_dequantize(name, codes, *per_block):
    gguf = importorskip("gguf")
    blocks = codes.reshape(-1, 32).view(np.uint8)
    data = blocks if name == "q8_0" else blocks[:, :16] | blocks[:, 16:] << 4
    stored = np.hstack([*(array.reshape(-1, 1).view(np.uint8) for array in per_block), data])
    return gguf.dequantize(stored, gguf.GGMLQuantizationType[name.upper()]).reshape(codes.shape)


def _gguf_mxfp4_loses(blocks, limits):
    amax = _amax(blocks)
    return ~np.isfinite(amax) | _near_power_of_two(amax) | ((amax > 0) & (amax < 2.0**-125))


# compressed-tensors

_CT_MX = {
    "type": "float",
    "strategy": "group",
    "group_size": 32,
    "scale_dtype": torch.uint8,
    "zp_dtype": torch.uint8,
}
_CT_ARGUMENTS = {
    "mxfp4.ct": _CT_MX | {"num_bits": 4},
    "mxfp8_e4m3.ct": _CT_MX | {"num_bits": 8},
    "nvfp4.ct": {
        "type": "float",
        "num_bits": 4,
        "strategy": "tensor_group",
        "group_size": 16,
        "scale_dtype": torch.float8_e4m3fn,
        "zp_dtype": torch.float8_e4m3fn,
    },
    "int4.ct": {"num_bits": 4, "strategy": "group", "group_size": 128},
    "int4_asymmetric.ct": {
        "num_bits": 4,
        "strategy": "group",
        "group_size": 128,
        "symmetric": False,
    },
    "int8_row.ct": {"num_bits": 8, "strategy": "channel"},
    "fp8_row.ct": {"type": "float", "num_bits": 8, "strategy": "channel"},
}


def _ct_quantize(name, x, encode_scale=None):
    ct = importorskip("compressed_tensors.quantization")
    recipe, arguments = ref.recipe(name), ct.QuantizationArgs(**_CT_ARGUMENTS[name])
    weight = to_torch(x)
    wide = None if encode_scale is None else to_torch(encode_scale).reshape(1)
    groups = weight.reshape(len(x), -1, arguments.group_size or x.shape[1])
    scales, zeros = ct.utils.calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, wide)
    values = ct.quantize(weight, scales, zeros, arguments, global_scale=wide).float().numpy()
    if recipe.scale_format == "e8m0":
        mx = importorskip("compressed_tensors.compressors.mx_utils")
        stored = mx.compress_mx_scale(scales, torch.uint8).numpy()
    else:
        stored = (
            _bytes(scales.to(torch.float8_e4m3fn))
            if recipe.tensor_scale
            else scales.float().numpy()
        )
    return (
        ref.encode(values, recipe.element),
        stored,
        *([] if arguments.symmetric else [zeros.numpy()]),
    )


def _ct_dequantize(name, codes, scales, last=None):
    ct = importorskip("compressed_tensors.quantization")
    recipe, arguments = ref.recipe(name), ct.QuantizationArgs(**_CT_ARGUMENTS[name])
    return ct.dequantize(
        to_torch(ref.decode(codes, recipe.element)),
        to_torch(ref.decode(scales, recipe.scale_format)),
        to_torch(last) if recipe.zero_point_format else None,
        arguments,
        global_scale=to_torch(last).reshape(1) if recipe.tensor_scale else None,
    ).numpy()


def _ct_mx_loses(emax):
    def loses(blocks, limits):
        amax = _amax(blocks)
        too_small = (amax < float(limits.smallest_subnormal) * 2.0**emax) | (
            amax < float(limits.smallest_normal)
        )
        return ~(amax < 1.75 * 2.0 ** (limits.maxexp - 1)) | (too_small & (limits.maxexp == 16))

    return loses


def _range_overflows(blocks, limits):
    return np.maximum(blocks.max(axis=1), 0) - np.minimum(blocks.min(axis=1), 0) > float(limits.max)


# bitsandbytes


def _bnb_4bit(kind, x):
    functional = importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(to_torch(x), quant_type=kind)
    codes = _from_nibbles(packed.numpy().reshape(len(x), -1), "nibbles_high_first")
    return codes, state.absmax.numpy().reshape(len(x), -1)


def _bnb_4bit_values(kind, codes, scales):
    functional = importorskip("bitsandbytes.functional")
    state = functional.QuantState(
        to_torch(scales).reshape(-1),
        torch.Size(codes.shape),
        blocksize=64,
        quant_type=kind,
        dtype=torch.float32,
    )
    packed = to_torch(ref.pack(codes, "nibbles_high_first")).reshape(-1, 1)
    return functional.dequantize_4bit(packed, state).numpy()


def bnb_blockwise_fallback(x):
    levels = importorskip("bitsandbytes.functional").create_dynamic_map()
    fallback = torch._C.DispatchKey.CompositeExplicitAutograd
    codes, scales = torch.ops.bitsandbytes.quantize_blockwise.default._op_dk(
        fallback, to_torch(x), levels, 256
    )
    return codes.numpy(), scales.numpy().reshape(len(x), -1)


_GGUF = ("q8_0", "q4_0", "q4_1", "mxfp4")
_CT_LOSSES = {
    "mxfp4.ct": _ct_mx_loses(2),
    "mxfp8_e4m3.ct": _ct_mx_loses(8),
    "int4_asymmetric.ct": _range_overflows,
}

QUANTIZERS = {
    **{
        f"{family}.{rule}": _torchao_mx(family, rule)
        for family in _TORCHAO_ELEMENTS
        for rule in ("floor", "ceil", "rceil", "even")
    },
    # gfloat works an element at a time, so it gets one block of every fourth row.
    "mxint8.floor": Peer(
        _gfloat_mxint8, checks=("boundaries", "tiny"), sample=lambda x: x[::4, :32]
    ),
    "nvfp4.torchao": Peer(_torchao_nvfp4, dtypes=("float32", "bfloat16")),
    "fp8_row.torchao": _torchao_fp8(lambda module: module.PerRow()),
    "fp8_tensor.torchao": _torchao_fp8(lambda module: module.PerTensor()),
    "fp8_1x128.torchao": _torchao_fp8(lambda module: module.PerBlock([1, 128])),
    "fp8_tensor.torchao_training": Peer(partial(_torchao_training, per_row=False)),
    "fp8_row.torchao_training": Peer(
        partial(_torchao_training, per_row=True),
        lambda blocks, limits: _near_power_of_two(448 / _amax(blocks)),
        ALL_DTYPES,
    ),
    "int8_row.torchao": Peer(_torchao_int8, dtypes=ALL_DTYPES),
    **{
        f"{name}.gguf": Peer(
            partial(_gguf_quantize, name), _gguf_mxfp4_loses if name == "mxfp4" else _nothing
        )
        for name in _GGUF
    },
    **{
        name: Peer(partial(_ct_quantize, name), _CT_LOSSES.get(name, _nothing), ALL_DTYPES)
        for name in _CT_ARGUMENTS
    },
    **{
        f"{kind}.bnb_cpu": Peer(partial(_bnb_4bit, kind), dtypes=("float32", "bfloat16"))
        for kind in ("nf4", "fp4")
    },
    "dynamic8.bnb_torch": Peer(bnb_blockwise_fallback),
}
DECODERS = {
    **{f"{name}.gguf": partial(_gguf_dequantize, name) for name in _GGUF},
    **{name: partial(_ct_dequantize, name) for name in _CT_ARGUMENTS},
    **{f"{kind}.bnb_cpu": partial(_bnb_4bit_values, kind) for kind in ("nf4", "fp4")},
}
