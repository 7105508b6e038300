"""The in-tree writer and reader, called as an engine calls them."""

import numpy as np
import pytest
import torch

from bitparity import device
from bitparity.conformance import assert_matches
from bitparity.conformance.adapters.in_tree.caches import launcher
from bitparity.conformance.calling.frameworks import tensor_from
from bitparity.conformance.ops.cache.inputs import ordinary_batch
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.device.ops import caches as launchers
from bitparity.device.runtime.targets import get_target
from bitparity.reference import InputError
from bitparity.reference.base.arrays import FLOAT_DTYPES
from bitparity.reference.caches.record import Geometry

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


def requests(page_size):
    """Prefills that start and end anywhere in their pages, then decoded and padding tokens."""
    spans = [(0, 37), (5, 70), (0, 3), (17, 64), (0, 48), *((at, at + 1) for at in range(19))]
    places = torch.cat([torch.arange(*span) + 96 * n for n, span in enumerate(spans)])
    pages = torch.randperm(96 * len(spans) // page_size, generator=torch.Generator().manual_seed(0))
    slots = pages[places // page_size] * page_size + places % page_size
    slots[[20, 150, -2]] = -1
    return slots.numpy(), len(pages)


@pytest.mark.parametrize(
    ("options", "dtype", "page_size", "heads", "head_dim"),
    [
        ({"layout": "split", "scales": "head"}, "bfloat16", 16, 8, 80),
        ({"layout": "split", "format": "bf16", "rope": "neox"}, "bfloat16", 32, 2, 96),
        ({"layout": "split", "format": "fp32"}, "float32", 48, 2, 16),
        ({"layout": "split", "recipe": "fp8_1x128"}, "float16", 16, 2, 256),
        ({"scales": "token", "rope": "neox"}, "bfloat16", 8, 6, 96),
        ({"layout": "mla.656", "rope": "gptj"}, "bfloat16", 32, 1, 512),
        ({"layout": "nvfp4.hnd.swizzled"}, "bfloat16", 16, 4, 48),
    ],
)
def test_threads_of_many_pieces_write_a_batch_of_requests(
    options, dtype, page_size, heads, head_dim, monkeypatch
):
    monkeypatch.setattr(launchers, "_MANY_ELEMENTS", 0)
    contract, (slots, pages) = get_contract("cache/write", options), requests(page_size)
    geometry = Geometry(pages, page_size, heads, head_dim)
    batch = ordinary_batch(contract.layout, len(slots), geometry, FLOAT_DTYPES[dtype])
    for rows in batch.rows.values():
        # A zero scale, and a quotient too small for the shared reciprocal, need the second pass.
        rows[50], rows[60, 0, 3] = 0, 1e-30
    inputs = contract.inputs_for(batch, geometry, slots)
    before = [tensor_from(np.asarray(each)) for each in contract.signature.arguments(inputs)]
    after = [each.to(DEVICE, copy=True) for each in before]
    launcher(contract)(*after)
    written = [contract.signature.by_name(after)[name] for name in contract.signature.updated]
    assert_matches("cache/write", before, written, **options)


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
