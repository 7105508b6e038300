"""Real results of small faulty kernels: one of each kind that a report shows."""

from functools import cache

import torch

from bitparity.conformance import check
from bitparity.reports import Record
from bitparity.reports.model.record import Environment
from zoo import parts

HOSTILE = '</script><img src=x onerror="1">|```\x1b[2J\x00'
SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\x00", "\\x00")
# Chromium's flags for a machine with no network.
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MXFP4 = "quantize/mxfp4.floor"


def _raises(x):
    raise ValueError(HOSTILE)


def _skips_the_tail(x):
    codes = parts.e4m3(x.float())
    if x.ndim == 2:
        codes[x.shape[0] // 128 * 128 :] = 0
    return codes


def _refuses_views(x):
    if not x.is_contiguous():
        raise ValueError("x must be contiguous")
    return parts.e4m3(x.float())


def _dirty(*size, **keywords):
    return torch.full(size if isinstance(size[0], int) else size[0], 7, **keywords)


SWIZZLED = {"scale_layout": "scale_128x4"}
KERNELS = {
    "right": (parts.Mx(), MXFP4, ["values", "tiny", "streams"], {}),
    "ties": (parts.Mx(encode=lambda v: parts.e2m1(v, "up")), MXFP4, ["values"], {}),
    "tail": (_skips_the_tail, "cast/e4m3fn", ["shapes"], {}),
    "layout": (parts.Mx(store_scales=lambda s: s.flatten()), MXFP4, ["values"], SWIZZLED),
    "padding": (
        parts.Mx(store_scales=lambda s: parts.swizzle(s, _dirty)),
        MXFP4,
        ["shapes"],
        SWIZZLED,
    ),
    "refuses": (_refuses_views, "cast/e4m3fn", ["strides"], {}),
    HOSTILE: (_raises, "cast/e5m2", ["values"], {}),
}


@cache
def results_of(name):
    function, contract, only, options = KERNELS[name]
    return check(function, contract, only=only, name=name, dtypes="bfloat16", **options).results


def record_of(results, **fields):
    """Holds copies, so that a test may change them."""
    environment = {"started": "2026-01-01T00:00:00+00:00", "target": "cpu", "profile": "quick"}
    return Record(
        environment=Environment(**{**environment, "seed": 0, **fields}),
        results=[result.model_copy(deep=True) for result in results],
    )


def sample_record(*names, **fields):
    return record_of([r for name in names or KERNELS for r in results_of(name)], **fields)


def large_record(kernels=1000, checks=10, failures=200):
    """Copies of the real results above, under ids as long as the in-tree kernels' longest."""
    faulty = [results_of(name)[0] for name in ("ties", "tail", "layout", "padding")]
    results = []
    for kernel in range(kernels):
        fails = kernel % (kernels // failures) == 0
        for number in range(checks):
            source = faulty[kernel % 4] if fails and number == 0 else results_of("right")[0]
            name, check_name = f"kernel_{kernel}", f"check_{number}"
            id = f"{MXFP4}+experts+scale_layout-scale_128x4:{name}:{check_name}"
            results.append(
                source.model_copy(update={"id": id, "kernel": name, "check": check_name})
            )
    return record_of([]).model_copy(update={"results": results})
