"""A kernel whose index overflows past 2**31 elements, and which then takes the context down."""

from types import SimpleNamespace

import pytest
import torch

from bitparity.conformance.calling import huge, modes
from bitparity.conformance.calling.examination import Ended
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.engine.run import run_check


def test_freeing_memory_does_not_hide_the_crash(monkeypatch):
    def empty_cache():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="test"))
    monkeypatch.setattr(torch.cuda, "empty_cache", empty_cache)
    with pytest.raises(Ended), huge.gpu_to_ourselves(torch.device("cuda")):
        raise Ended("crash", "It poisoned the CUDA context")


@pytest.mark.parametrize(
    ("mode", "parts"), [(modes.LARGE, ["crash"]), (modes.PLAIN, ["bits-", "crash"])]
)
def test_the_pin_leaves_out_only_what_a_stray_index_read(mode, parts):
    def wrong_and_then_dead(examination):
        plan = next(iter(examination.plans()))
        case = examination.ordinary((4, 4), plan.dtype)
        outputs = examination.caller.plainly(case.inputs)
        examination.count(examination.judged(case, mode, outputs))
        raise Ended("crash", "It poisoned the CUDA context", case, mode)

    kernel = make_kernel(lambda x: (-x).to(torch.float8_e5m2), "cast/e5m2")
    result = run_check(kernel, "large", Settings(), procedure=wrong_and_then_dead).result
    assert [part[:5] for part in result.pin.split("+")] == parts
