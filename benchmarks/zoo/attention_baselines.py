"""Attention tested as its libraries test it: Gaussian values, scales of 1, and a tolerance."""

from collections.abc import Callable

import torch

from zoo.attention_parts import Tensor
from zoo.specimen import Specimen

# Queries and keys of each sequence, as in vLLM's tests/kernels/attention/test_flash_attn.py.
BATCHES = (((1, 1328), (5, 18), (129, 463)), ((1, 523), (1, 37), (1, 2011)))
HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE, PAGES = 8, 2, 128, 16, 2048

# From the outputs and the right ones, to whether the test passes.
TESTS: dict[str, Callable[[Tensor, Tensor], bool]] = {
    "attention within 0.015 + 1% (vLLM, 16 bits)": lambda a, b: torch.allclose(a, b, 0.01, 0.015),
    "attention within 0.15 + 15% (vLLM, FP8)": lambda a, b: torch.allclose(a, b, 0.15, 0.15),
    "attention within 0.07 + 4% (FlashInfer, FP8)": lambda a, b: torch.allclose(a, b, 0.04, 0.07),
    "attention with a mean square error under 1 (FlashInfer, FP8 prefill)": lambda a, b: bool(
        (a - b).square().mean() < 1
    ),
}


def libraries_tests(right: Callable[..., object], specimen: Specimen) -> dict[str, bool]:
    """Whether each fails. The kernel without its fault stands for the test's reference."""
    fails = dict.fromkeys(TESTS, False)
    for batch in BATCHES:
        arguments = _arguments(batch, specimen.keywords)
        got, due = (kernel(*arguments) for kernel in (specimen.build(), right))
        pairs = zip(got, due, strict=True) if isinstance(got, tuple) else [(got, due)]
        for first, second in pairs:
            for name, passes in TESTS.items():
                fails[name] |= not passes(first.float(), second.float())
    return fails


def _arguments(batch: tuple[tuple[int, int], ...], options: dict[str, object]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    queries, keys = torch.tensor(batch, dtype=torch.int32).T
    q = torch.randn(int(queries.sum()), HEADS, HEAD_DIM, generator=generator)
    caches = torch.randn(2, PAGES, PAGE_SIZE, KV_HEADS, HEAD_DIM, generator=generator)
    table = torch.randint(
        PAGES, (len(batch), int(keys.max()) // PAGE_SIZE + 1), generator=generator
    )
    has_fp8_queries = "q_format" in options
    one = torch.ones(KV_HEADS if options.get("scales") == "head" else ())
    return [
        q.to(torch.float8_e4m3fn if has_fp8_queries else torch.bfloat16),
        *caches.to(getattr(torch, f"float8_{options.get('format', 'e4m3fn')}")),
        table.int(),
        torch.nn.functional.pad(queries.cumsum(0), (1, 0)).int(),
        keys,
        *[one] * (2 + has_fp8_queries),
        torch.tensor(HEAD_DIM**-0.5),
        *[torch.randn(HEADS, generator=generator)] * ("sinks" in options),
    ]
