"""The in-tree writer and reader, called as an engine calls them."""

import pytest
import torch

from bitparity import device
from bitparity.conformance import assert_matches
from bitparity.device.runtime.targets import get_target
from bitparity.reference import InputError

E4M3, DEVICE = torch.float8_e4m3fn, get_target("auto").device


def call(where, **changes):
    k = torch.randn(5, 2, 16, generator=torch.Generator().manual_seed(0)).bfloat16().to(where)
    caches = [torch.zeros(3, 4, 2, 16, device=where).to(E4M3) for _ in "kv"]
    slots = torch.tensor([6, -1, 11, 0, 3], device=where)
    return {
        "values": (k, -k),
        "caches": caches,
        "slots": slots,
        "given_scales": (0.01, 0.02),
    } | changes


def test_views_of_one_projection_and_of_one_cache_are_used_where_they_lie():
    qkv = torch.randn(5, 8, 16, device=DEVICE).bfloat16()
    k, v = qkv[:, 4:6], qkv[:, 6:]
    whole = torch.ones(3, 2, 4, 2, 16, device=DEVICE).to(E4M3)
    before, slots = whole.clone(), call(DEVICE)["slots"].int()
    device.write_cache((k, v), whole.unbind(1), slots, (0.01, 0.02))
    assert_matches("cache/write", (k, v, before, slots, 0.01, 0.02), whole, layout="nhd.kv_in_page")
    read = device.read_cache(whole.unbind(1), slots, (0.01, 0.02))
    assert_matches("cache/read", (whole, slots, 0.01, 0.02), read, layout="nhd.kv_in_page")


def test_an_unchecked_slot_past_the_cache_is_skipped():
    room = torch.zeros(2, 4, 4, 2, 16, device=DEVICE).to(E4M3)
    slots = torch.tensor([12, 13, 1 << 40, 15, -1], device=DEVICE)
    device.write_cache(
        **call(DEVICE, caches=room[:, :3].unbind(), slots=slots), check_indices=False
    )
    assert not room.view(torch.uint8).any()


def test_a_long_prefill_is_transposed_into_split_pages():
    k, v = torch.randn(2, 1030, 8, 128, device=DEVICE).bfloat16()
    # Whole pages, then a run that is out of step with the threads, and padding.
    slots = torch.arange(1030, device=DEVICE) + 16
    slots[512:] += 3
    slots[[9, 700]] = -1
    before = [torch.ones(66, 8, *last, device=DEVICE).to(E4M3) for last in ((8, 16, 16), (128, 16))]
    after = [each.clone() for each in before]
    device.write_cache((k, v), after, slots, (0.01, 0.02), layout="split")
    assert_matches("cache/write", (k, v, *before, slots, 0.01, 0.02), after, layout="split")


ROPE = {"rope": "neox", "positions": torch.arange(5), "cos_sin": torch.ones(5, 16)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slots": torch.tensor([6, -1, 12, 0, 3])}, r"slots\[2\] is 12, .* its last slot is 11"),
        ({"slots": torch.arange(4)}, r"k has shape \[5, 2, 16\], but .* need \[4, 2, 16\]"),
        ({"slots": torch.zeros(5)}, "slots has dtype torch.float32"),
        ({"values": torch.zeros(5, 2, 16)}, r"values has 1 item; this cache takes \(k, v\)"),
        ({"given_scales": ()}, r"takes \(k_scale, v_scale\)"),
        ({"given_scales": (torch.ones(2), 1.0)}, "or pass scales='head'"),
        ({"format": "e5m2"}, "this cache holds float8_e5m2"),
        ({"layout": "hnd"}, r"k has shape \[5, 2, 16\], but .* need \[5, 4, 16\]"),
        ({"layout": "split"}, "it has 5 dimensions"),
        ({"positions": torch.arange(5)}, "pass rope='neox'"),
        (ROPE | {"positions": torch.arange(1, 6)}, r"positions\[4\] is 5, but cos_sin has 5 row"),
        (ROPE | {"cos_sin": torch.ones(5, 18)}, "give an even number, at most 16"),
    ],
)
def test_an_impossible_argument_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        device.write_cache(**call("cpu", **changes))


def test_the_reader_refuses_a_slot_past_the_cache():
    with pytest.raises(InputError, match=r"slots\[0\] is 12"):
        device.read_cache(call("cpu")["caches"], torch.tensor([12]), (1.0, 1.0))
