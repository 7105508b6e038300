"""The fused operations and the statistics, most beside the same under torch.compile."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bitparity.conformance.ops.catalogue import get_contract
from bitparity.conformance.tools.bench.job import (
    CHECKED_ROWS,
    Arguments,
    Job,
    Workbench,
    compiled,
    last_rows_of,
)

Tensors = tuple[Tensor, ...]

_E4M3_MAX, _EPS = 448.0, 1e-5


def _codes(v: Tensor) -> Tensor:
    return v.clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)


def _cast(v: Tensor, scale: Tensor, amax: Tensor) -> Tensors:
    return _codes(v.float() * scale), torch.maximum(amax, v.abs().max().float()), 1 / scale


def _cast_transpose(v: Tensor, scale: Tensor, amax: Tensor) -> Tensors:
    codes, *state = _cast(v, scale, amax)
    return codes, codes.t().contiguous(), *state


def _dbias(dy: Tensor, *state: Tensor) -> Tensors:
    return *_cast_transpose(dy, *state), dy.float().sum(0).to(dy.dtype)


def _dbias_dgelu(dy: Tensor, x: Tensor, *state: Tensor) -> Tensors:
    v = torch.ops.aten.gelu_backward(dy.float(), x.float(), approximate="tanh")
    return *_cast_transpose(v, *state), v.sum(0).to(dy.dtype)


def _layernorm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensors:
    return torch.native_layer_norm(x.float(), x.shape[1:], gamma.float(), beta.float(), _EPS)


def _rmsnorm(x: Tensor, gamma: Tensor) -> Tensors:
    rsigma = torch.rsqrt(x.float().square().mean(1, keepdim=True) + _EPS)
    return x * rsigma * gamma, rsigma


def _to_fp8(norm: Callable[..., Tensors]) -> Callable[..., Tensors]:
    def job(*arguments: Tensor) -> Tensors:
        v, *moments = norm(*arguments[:-2])
        return *_cast(v, *arguments[-2:]), *moments

    return job


def _plain(norm: Callable[..., Tensors]) -> Callable[..., Tensors]:
    def job(x: Tensor, *weights: Tensor) -> Tensors:
        v, *moments = norm(x, *weights)
        return v.to(x.dtype), *moments

    return job


def _backward(dz: Tensor, x: Tensor, *rest: Tensor) -> Tensors:
    *mu, rsigma, gamma = rest
    y = (x - mu[0][:, None] if mu else x) * rsigma[:, None]
    d = dz.float() * gamma
    along_y = y * (d * y).mean(1, keepdim=True)
    dx = rsigma[:, None] * (d - (along_y + d.mean(1, keepdim=True) if mu else along_y))
    sums = [(dz * y).sum(0), *(dz.float().sum(0) for _ in mu)]
    return tuple(each.to(x.dtype) for each in (dx, *sums))


def _silu_mul(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=1)
    return F.silu(gate) * up


def _gpt_oss(x: Tensor) -> Tensor:
    gate, up = x[..., ::2].float().clamp(max=7), x[..., 1::2].float().clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def _with_residual(tail: Callable[[Tensor], Tensors]) -> Callable[..., Tensors]:
    def job(x: Tensor, residual: Tensor, gamma: Tensor) -> Tensors:
        total = x.float() + residual
        return *tail(_rmsnorm(total, gamma)[0]), total.to(x.dtype)

    return job


def _in_groups(v: Tensor, group: int | None, amax_max: float = torch.inf) -> Tensors:
    blocks = v.view(len(v), -1, group or v.shape[1])
    amax = blocks.abs().amax(2, keepdim=True).clamp(max=amax_max)
    scales = (amax / _E4M3_MAX).clamp(min=1e-10)
    return _codes(blocks / scales), scales


_PEERS: dict[str, Callable[..., object]] = {
    "cast": _cast,
    "cast_back": lambda codes, scale_inv: (codes.float() * scale_inv).bfloat16(),
    "transpose": lambda codes: codes.t().contiguous(),
    "cast_transpose": _cast_transpose,
    "cast_transpose_dbias": _dbias,
    "cast_transpose_dbias_dgelu": _dbias_dgelu,
    "gelu": lambda x, *state: _cast(F.gelu(x.float(), approximate="tanh"), *state),
    "layernorm": _to_fp8(_layernorm),
    "layernorm_plain": _plain(_layernorm),
    "layernorm_backward": _backward,
    "rmsnorm": _to_fp8(_rmsnorm),
    "rmsnorm_plain": _plain(_rmsnorm),
    "rmsnorm_backward": _backward,
}
_GROUPS = {"fp8_row.vllm": None, "fp8_1x128.vllm": 128}
_GPT_OSS = {"gate_order": "interleaved", "limit": 7.0, "alpha": 1.702, "up_offset": 1.0}
_EXPERTS = 8
# Further fusions of vLLM and TransformerEngine, whose kernels are their only peers.
_OF_LIBRARIES: tuple[tuple[str, dict[str, Any]], ...] = (
    *(
        (name, {"recipe": recipe, "intermediate_dtype": "input"})
        for name in ("rmsnorm_quantize", "silu_mul_quantize")
        for recipe in ("fp8_static.vllm", "fp8_tensor.te", "int8_1x128.vllm")
    ),
    ("cast", {"format": "e5m2"}),
    ("silu_mul_plain", {"gate_order": "up_first"}),
    ("silu_mul_plain", _GPT_OSS | {"gate_order": "gate_first"}),
    (
        "silu_mul_quantize",
        {
            "recipe": "fp8_1x128.sglang@1.0",
            "scale_layout": "deepgemm.mn_major",
            "intermediate_dtype": "input",
        },
    ),
    ("rmsnorm_quantize", {"recipe": "int8_row.vllm"}),
    ("rmsnorm_quantize", {"recipe": "fp8_1x128.vllm", "residual": True}),
    (
        "rmsnorm_quantize",
        {"recipe": "fp8_static.vllm", "residual": True, "intermediate_dtype": "input"},
    ),
)


def fusions(bench: Workbench) -> Iterator[Job]:
    def job(name: str, peer: Callable[..., object] | None, **options: Any) -> Job:
        signature = get_contract(f"fused/{name}", options).signature
        ports = [port.name for port in signature.inputs]
        by_row = name.startswith("silu") and all(
            port.axes[:1] == signature.inputs[0].axes[:1] for port in signature.outputs
        )
        return Job(
            contract=f"fused/{name}",
            options=options,
            arguments=lambda: tuple(_argument(bench, port) for port in ports),
            peers={"torch.compile": compiled(peer)} if peer else {},
            checked=partial(_last_rows, ports),
            checked_output=last_rows_of if by_row and "scale_layout" not in options else None,
        )

    for name, peer in _PEERS.items():
        yield job(name, peer, **({"out_dtype": "bfloat16"} if name == "cast_back" else {}))
    for recipe, group in _GROUPS.items():
        peer = partial(lambda n, *given: _in_groups(_rmsnorm(*given)[0], n), group)
        yield job("rmsnorm_quantize", peer, recipe=recipe)
        peer = partial(lambda n, x: _in_groups(_silu_mul(x), n), group)
        yield job("silu_mul_quantize", peer, recipe=recipe)

    yield job("layernorm_quantize", lambda *given: _in_groups(_layernorm(*given)[0], None))
    yield job("rmsnorm_plain", _with_residual(lambda v: (v.bfloat16(),)), residual=True)
    peer = _with_residual(lambda v: _in_groups(v, None, amax_max=1200))
    yield job("rmsnorm_quantize", peer, residual=True, amax_max=1200.0)
    yield job("silu_mul_plain", lambda x: _silu_mul(x).bfloat16())
    yield job("silu_mul_plain", lambda x: _gpt_oss(x).bfloat16(), **_GPT_OSS)
    recipe = "fp8_1x128.vllm"
    yield job(
        "silu_mul_quantize", lambda x: _in_groups(_gpt_oss(x), 128), recipe=recipe, **_GPT_OSS
    )

    yield from (job(name, None, **options) for name, options in _OF_LIBRARIES)

    def full_experts() -> Arguments:
        """With no row masked, the bytes that are moved are those of the arguments."""
        x = bench.gaussian().view(min(_EXPERTS, bench.shape[0]), -1, bench.shape[1])
        return x, x.new_full((len(x),), x.shape[1], dtype=torch.int32)

    masked = partial(
        Job,
        contract="fused/silu_mul_quantize",
        arguments=full_experts,
        checked=lambda given: (given[0][-2:, -32:], given[1][-2:].clamp(max=32)),
    )
    yield masked(
        options={"recipe": recipe, "experts": True},
        peers={"torch.compile": compiled(lambda x, _: _in_groups(_silu_mul(x.flatten(0, 1)), 128))},
    )
    yield masked(options={"recipe": recipe, "experts": True, "limit": 10.0})


def _argument(bench: Workbench, port: str) -> Tensor:
    match port:
        case "scale" | "amax":
            return bench.scalar(73.0 if port == "scale" else 0.0)
        case "scale_inv" | "decode_scale":
            return bench.scalar(1 / 73)
        case "gamma" | "beta":
            return bench.gaussian(bench.shape[1]) / 4 + (port == "gamma")
        case "mu" | "rsigma":
            return bench.gaussian(bench.shape[0], dtype=torch.float32) / 100 + (port == "rsigma")
        case "codes":
            return _codes(bench.gaussian() * 73)
    return bench.gaussian()


def _last_rows(ports: list[str], arguments: Arguments) -> Arguments:
    return tuple(
        given[-CHECKED_ROWS:] if given.ndim == 2 or port in ("mu", "rsigma") else given
        for port, given in zip(ports, arguments, strict=True)
    )


def statistics(bench: Workbench) -> Iterator[Job]:
    job = partial(Job, contract="stats/tensor")
    peers = {"torch.compile": compiled(_statistics_in_torch)}
    yield job(arguments=lambda: (bench.gaussian(),), peers=peers)
    # Zeros take the kernel's longer path.
    yield job(label="half zeros", arguments=lambda: (bench.gaussian().relu_(),))
    job = partial(job, options={"format": "e4m3fn"})
    yield job(arguments=lambda: (bench.gaussian(), bench.scalar(73)))
    yield job(label="half zeros", arguments=lambda: (bench.gaussian().relu_(), bench.scalar(73)))


def _statistics_in_torch(x: Tensor) -> object:
    x = x.float()
    amax, least = x.abs().max(), torch.where(x == 0, torch.inf, x.abs()).min()
    norms = x.abs().sum(), x.square().sum().sqrt()
    return x.min(), x.max(), x.mean(), x.std(), *norms, amax, (amax / least).log2()
