"""The time and memory that `assert_matches` takes for a function, beside `assert_close`.

python benchmarks/function_speed.py --device cuda --rows 4096 --cols 4096

A run on a GPU stores its figures.
"""

import argparse
import time

import recording
import torch
import torch.nn.functional as F

from bitparity.conformance import assert_matches


def add_rmsnorm_fp8(x, residual, gamma, is_fused=False):
    h = x.float() + residual.float()
    y = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    y = y * gamma if is_fused else y.to(x.dtype) * gamma
    scale = (y.float().abs().amax(-1, keepdim=True) / 448).clamp(min=1e-12)
    return (y.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale, h.to(x.dtype)


def silu_mul(x, up, gamma, is_fused=False):
    return (F.silu(x.float()) * up).to(x.dtype) if is_fused else F.silu(x) * up


def routing(x, bias, gamma, is_fused=False):
    return (x.float().sigmoid() + bias).topk(8)


def linear(x, weight, bias, is_fused=False):
    return (x.float() @ weight.float().T).to(x.dtype)


def seconds(call):
    started = time.perf_counter()
    call()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def measure(function, inputs, is_fused):
    got = function(*inputs, is_fused)
    times = [seconds(lambda: assert_matches(function, inputs, got)) for _ in range(4)]
    peer = min(seconds(lambda: close_enough(function(*inputs), got)) for _ in range(3))
    return times[0], min(times[1:]), peer


def close_enough(expected, got):
    pairs = zip(expected, got, strict=True) if isinstance(got, tuple) else [(expected, got)]
    for first, second in pairs:
        torch.testing.assert_close(first.float(), second.float(), rtol=1, atol=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--cols", type=int, default=4096)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    shape = arguments.rows, arguments.cols
    inputs = [
        torch.randn(each).bfloat16().to(arguments.device) for each in (shape, shape, shape[1])
    ]
    on_gpu = inputs[0].is_cuda
    print(f"{list(shape)} on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}")
    rows: recording.Rows = {}
    for function in (add_rmsnorm_fp8, silu_mul, routing, linear):
        for is_fused in (False, True) if function in (add_rmsnorm_fp8, silu_mul) else (False,):
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            first, later, peer = measure(function, inputs, is_fused)
            name = f"`{function.__name__}`, {'fused' if is_fused else 'eager'}"
            rows[name] = {
                "The first call": f"{first:.3f} s",
                "`assert_matches`": f"{later:.3f} s",
                "The function and `assert_close`": f"{peer:.4f} s",
            }
            if on_gpu:
                rows[name]["Peak memory"] = f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
            print(name, rows[name], flush=True)
    if on_gpu:
        recording.save("function-speed-cuda", rows, hardware=torch.cuda.get_device_name())


if __name__ == "__main__":
    main()
