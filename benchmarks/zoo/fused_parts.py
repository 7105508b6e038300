"""The fused operations in plain torch, from parts that a planted fault can replace."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

Tensor = torch.Tensor
Tensors = tuple[Tensor, ...]


def unchanged(v: Tensor, like: Tensor) -> Tensor:
    return v


def in_input_type(v: Tensor, like: Tensor) -> Tensor:
    return v.to(like.dtype).float()


def to_e4m3(v: Tensor) -> Tensor:
    return v.clamp(-448, 448).to(torch.float8_e4m3fn)


def magnitude(v: Tensor) -> Tensor:
    return F.pad(v.abs().nan_to_num(0.0, torch.inf).flatten(), (0, 1)).max()


def two_pass(x: Tensor) -> Tensors:
    mu = x.mean(1, keepdim=True)
    return mu, (x - mu).square().mean(1, keepdim=True)


def welford(x: Tensor) -> Tensors:
    """One update for each column, all in float32."""
    mu, m2 = x.new_zeros(2, len(x), 1)
    for count, column in enumerate(x.split(1, dim=1) if x.shape[1] else (), 1):
        step = column - mu
        mu = mu + step / count
        m2 = m2 + step * (column - mu)
    return mu, m2 / x.shape[1]


@dataclass(frozen=True)
class Te:
    """`factor` and `intermediate` may round a value; `amax` sees (old, before, after, scale)."""

    factor: Callable[[Tensor, Tensor], Tensor] = unchanged
    intermediate: Callable[[Tensor, Tensor], Tensor] = unchanged
    encode: Callable[[Tensor], Tensor] = to_e4m3
    amax: Callable[..., Tensor] = lambda old, before, after, scale: old.maximum(magnitude(after))
    approximate: str = "tanh"
    moments: Callable[[Tensor], Tensors] = two_pass
    inverse_root: Callable[[Tensor], Tensor] = lambda variance: torch.rsqrt(variance + 1e-5)
    summed: Callable[..., Tensor] = lambda v, codes, scale: v.sum(0)

    def tail(self, v: Tensor, like: Tensor, scale: Tensor, amax: Tensor) -> Tensors:
        rounded = self.intermediate(v, like)
        return self.encode(rounded * scale), self.amax(amax, v, rounded, scale), 1 / scale

    def cast_transpose(self, x: Tensor, scale: Tensor, amax: Tensor) -> Tensors:
        codes, *state = self.tail(x.float(), x, scale, amax)
        return codes, codes.t().contiguous(), *state

    def _with_dbias(self, v: Tensor, dy: Tensor, scale: Tensor, amax: Tensor) -> Tensors:
        codes, *state = self.tail(v, dy, scale, amax)
        return codes, codes.t().contiguous(), self.summed(v, codes, scale).to(dy.dtype), *state

    def cast_transpose_dbias(self, dy: Tensor, scale: Tensor, amax: Tensor) -> Tensors:
        return self._with_dbias(dy.float(), dy, scale, amax)

    def cast_transpose_dbias_dgelu(
        self, dy: Tensor, x: Tensor, scale: Tensor, amax: Tensor
    ) -> Tensors:
        v = torch.ops.aten.gelu_backward(dy.float(), x.float(), approximate=self.approximate)
        return self._with_dbias(v, dy, scale, amax)

    def gelu(self, x: Tensor, scale: Tensor, amax: Tensor) -> Tensors:
        v = x.float()
        if self.approximate == "tanh":
            return self.tail(F.gelu(v, approximate="tanh"), x, scale, amax)
        # On some processors torch's own overflows near 3e38, which would be a second fault.
        return self.tail(0.5 * v * (1 + torch.erf(v * 0.5**0.5)), x, scale, amax)

    def _layernorm(self, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensors:
        mu, variance = self.moments(x.float())
        rsigma = self.inverse_root(variance)
        y = self.factor((x.float() - mu) * rsigma, x)
        return y * gamma.float() + beta.float(), mu[:, 0], rsigma[:, 0]

    def layernorm(
        self, x: Tensor, gamma: Tensor, beta: Tensor, scale: Tensor, amax: Tensor
    ) -> Tensors:
        v, mu, rsigma = self._layernorm(x, gamma, beta)
        codes, *state = self.tail(v, x, scale, amax)
        return codes, mu, rsigma, *state

    def layernorm_plain(self, x: Tensor, gamma: Tensor, beta: Tensor, *amax: Tensor) -> Tensors:
        v, mu, rsigma = self._layernorm(x, gamma, beta)
        seen = (self.amax(old, v, in_input_type(v, x), 1) for old in amax)
        return v.to(x.dtype), mu, rsigma, *seen

    def _rmsnorm(self, x: Tensor, gamma: Tensor) -> Tensors:
        rsigma = self.inverse_root(x.float().square().mean(1, keepdim=True))
        return self.factor(x.float() * rsigma, x) * gamma.float(), rsigma[:, 0]

    def rmsnorm(self, x: Tensor, gamma: Tensor, scale: Tensor, amax: Tensor) -> Tensors:
        v, rsigma = self._rmsnorm(x, gamma)
        codes, *state = self.tail(v, x, scale, amax)
        return codes, rsigma, *state

    def rmsnorm_plain(self, x: Tensor, gamma: Tensor) -> Tensors:
        v, rsigma = self._rmsnorm(x, gamma)
        return v.to(x.dtype), rsigma

    def _backward(self, dz: Tensor, y: Tensor, r: Tensor, gamma: Tensor, centred: bool) -> Tensors:
        d = dz.float() * gamma.float()
        dx = d - y * (d * y).mean(1, keepdim=True)
        dx = r[:, None] * (dx - d.mean(1, keepdim=True) if centred else dx)
        terms = (dz.float() * y, dz.float())[: 1 + centred]
        return dx.to(dz.dtype), *(self.summed(v, None, 1).to(gamma.dtype) for v in terms)

    def layernorm_backward(
        self, dz: Tensor, x: Tensor, mu: Tensor, rsigma: Tensor, gamma: Tensor
    ) -> Tensors:
        return self._backward(dz, (x.float() - mu[:, None]) * rsigma[:, None], rsigma, gamma, True)

    def rmsnorm_backward(self, dz: Tensor, x: Tensor, rsigma: Tensor, gamma: Tensor) -> Tensors:
        return self._backward(dz, x.float() * rsigma[:, None], rsigma, gamma, False)

    def _per_row(self, v: Tensor, like: Tensor) -> Tensors:
        v = self.intermediate(v, like)
        amax = F.pad(v.abs().nan_to_num(0.0, torch.inf), (0, 1)).amax(1, keepdim=True)
        # A tensor divisor, since torch may multiply by the reciprocal of a number.
        scale = (amax / torch.full_like(amax, 448)).clamp(min=1 / (448 * 512))
        return self.encode((v / scale).nan_to_num(448.0)), scale[:, : v.shape[1]]

    def rmsnorm_quantize(self, x: Tensor, gamma: Tensor) -> Tensors:
        return self._per_row(self._rmsnorm(x, gamma)[0], x)

    def silu_mul_quantize(self, x: Tensor) -> Tensors:
        gate, up = x.float().tensor_split(2, dim=1)
        return self._per_row(self.factor(F.silu(gate), x) * up, x)


def bounded_scale(amax: Tensor, bound: float = torch.inf) -> Tensor:
    return (amax.clamp(max=bound) / torch.full_like(amax, 448)).clamp(min=1 / (448 * 512))


def in_blocks(v: Tensor, block: int | None, scale_of: Callable[[Tensor], Tensor]) -> Tensors:
    """vLLM's FP8 for each row, or for each block of a row."""
    blocks = v.unflatten(-1, (v.shape[-1] // block, block) if block else (1, v.shape[-1]))
    amax = F.pad(blocks.abs().nan_to_num(0.0, torch.inf), (0, 1)).amax(-1, keepdim=True)
    scale = scale_of(amax)
    return to_e4m3((blocks / scale).nan_to_num(448.0)).flatten(-2), scale[..., 0]


@dataclass(frozen=True)
class AddNorm:
    """A residual, a norm and FP8 rows. `stored` and `normalised` see x and the old residual."""

    stored: Callable[[Tensor, Tensor], Tensor] = torch.add
    normalised: Callable[[Tensor, Tensor], Tensor] = lambda x, old: x.float() + old.float()
    weight: Callable[[Tensor, Tensor], Tensor] = lambda weight, like: weight.float()
    scale_of: Callable[[Tensor], Tensor] = bounded_scale

    def _values(self, x: Tensor, residual: Tensor, gamma: Tensor, *beta: Tensor) -> Tensor:
        h, weights = self.normalised(x, residual), [self.weight(w, x) for w in (gamma, *beta)]
        h = h - h.mean(1, keepdim=True) if beta else h
        v = h * torch.rsqrt(h.square().mean(1, keepdim=True) + 1e-5) * weights[0]
        residual.copy_(self.stored(x, residual))
        return v + weights[1] if beta else v

    def plain(self, x: Tensor, residual: Tensor, *weights: Tensor) -> Tensors:
        return self._values(x, residual, *weights).to(x.dtype), residual

    def __call__(self, x: Tensor, residual: Tensor, *weights: Tensor) -> Tensors:
        return *in_blocks(self._values(x, residual, *weights), None, self.scale_of), residual


@dataclass(frozen=True)
class GptOss:
    """Its SwiGLU, to FP8 in blocks of 128. Rows past an expert's count are left as allocated."""

    split: Callable[[Tensor], Tensors] = lambda x: (x[..., ::2], x[..., 1::2])
    gate: Callable[[Tensor], Tensor] = lambda gate: gate.clamp(max=7)
    up: Callable[[Tensor], Tensor] = lambda up: up.clamp(-7, 7) + 1
    alpha: float = 1.702
    rows: Callable[[int], int] = int

    def values(self, x: Tensor) -> Tensor:
        gate, up = self.split(x.float())
        gate = self.gate(gate)
        return gate * torch.sigmoid(self.alpha * gate) * self.up(up)

    def plain(self, x: Tensor) -> Tensor:
        return self.values(x).to(x.dtype)

    def masked(self, x: Tensor, counts: Tensor) -> Tensors:
        *leading, columns = *x.shape[:2], x.shape[2] // 2
        codes = x.new_empty(*leading, columns, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(*leading, columns // 128, dtype=torch.float32)
        for expert, count in enumerate(map(self.rows, counts.tolist())):
            outputs = in_blocks(self.values(x[expert, :count]), 128, bounded_scale)
            codes[expert, :count], scales[expert, :count] = outputs
        return codes, scales


def native_layernorm(x: Tensor, gamma: Tensor, beta: Tensor) -> Any:
    wide = x.float(), x.shape[1:], gamma.float(), beta.float()
    y, mu, rsigma = torch.native_layer_norm(*wide, 1e-5)
    return y.to(x.dtype), mu, rsigma


def native_layernorm_backward(
    dz: Tensor, x: Tensor, mu: Tensor, rsigma: Tensor, gamma: Tensor
) -> Any:
    weight = gamma.float()
    gradients = torch.ops.aten.native_layer_norm_backward(
        dz.float(), x.float(), x.shape[1:], mu, rsigma, weight, weight, [True] * 3
    )
    return [each.to(x.dtype) for each in gradients]
