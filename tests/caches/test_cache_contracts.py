"""`assert_matches` on calls that are made by hand, and the options of the cache contracts."""

import ml_dtypes
import numpy as np
import pytest
import torch

from bitparity.conformance import assert_matches, check
from bitparity.conformance.calling import huge
from bitparity.conformance.calling.caller import Caller
from bitparity.conformance.core.plan import Plan
from bitparity.conformance.core.settings import PROFILES
from bitparity.conformance.engine.api import kernels_of
from bitparity.conformance.judging.judge import correct_outputs, judge
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference import InputError
from bitparity.reference.bounds.rope import rotated
from zoo.cache_faults import CORRECT
from zoo.cache_parts import Writer

E4M3 = torch.float8_e4m3fn
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def call(**changes):
    """Two tokens and one of padding, into three pages of four."""
    k = torch.tensor([[[1.0, -3.0]], [[9.0, 9.0]], [[1000.0, 0.53125]]]).bfloat16()
    caches = {f"{x}_cache": torch.full((3, 4, 1, 2), 7.0).to(E4M3) for x in "kv"}
    scales = {"k_scale": torch.tensor(0.5), "v_scale": torch.tensor(2.0)}
    return {"k": k, "v": -k, **caches, "slots": torch.tensor([6, -1, 8]), **scales} | changes


def right_caches():
    k_cache, v_cache = torch.full((2, 3, 4, 1, 2), 7.0)
    # 1.0625 lies halfway between 1 and 1.125, and 2000 is past the largest value.
    k_cache[1, 2, 0], k_cache[2, 0, 0] = torch.tensor([[2, -6], [448, 1]])
    v_cache[1, 2, 0], v_cache[2, 0, 0] = torch.tensor([[-0.5, 1.5], [-448, -0.25]])
    return k_cache.to(E4M3), v_cache.to(E4M3)


def test_a_write_that_is_worked_by_hand_matches():
    assert_matches("cache/write", tuple(call().values()), right_caches())


def test_a_read_that_is_worked_by_hand_matches():
    inputs = (*right_caches(), torch.tensor([8, -1, 6]), 0.5, 2.0)
    k = torch.tensor([[[224, 0.5]], [[torch.nan, 5]], [[1, -3]]]).bfloat16()
    v = torch.tensor([[[-896, -0.5]], [[5, 5]], [[-1, 3]]]).bfloat16()
    assert_matches("cache/read", inputs, (k, v))
    with pytest.raises(AssertionError, match="page 2, offset 0, head 0"):
        assert_matches("cache/read", inputs, (k.flip(0), v))


def test_one_changed_byte_of_another_slot_fails_with_its_place():
    k_cache, v_cache = right_caches()
    v_cache.view(torch.uint8)[2, 3, 0, 1] ^= 1
    with pytest.raises(AssertionError, match="page 2, offset 3, head 0; no token has it"):
        assert_matches("cache/write", tuple(call().values()), (k_cache, v_cache))


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "mla.584"},
        {"layout": "nvfp4.hnd.swizzled"},
        {"layout": "split", "scales": "token"},
    ],
)
def test_no_byte_outside_the_tokens_may_change(options):
    contract = get_contract("cache/write", options)
    shape = tuple(max(n, 2) for n in contract.signature.dims.values())
    inputs = contract.ordinary((1, *shape[1:]), BFLOAT16)
    right, generator = correct_outputs(contract, inputs), np.random.default_rng(0)
    others = contract.cache(right).copy()
    for field in contract.layout.fields + contract.layout.unused:
        others.write(field.name, others.read(field.name) * 0 + 1)
        others.write(field.name, others.read(field.name, inputs["slots"]) * 0, inputs["slots"])
    for name, marks in others.buffers.items():
        places = np.flatnonzero(marks.view(np.uint8))
        for at in (places[0], places[-1], *generator.choice(places, 6)):
            changed = right[name].copy()
            changed.reshape(-1).view(np.uint8)[at] ^= 1
            wrong = [
                c.output for c in judge(contract, inputs, right | {name: changed}) if c.mismatches
            ]
            assert [each.split()[0] for each in wrong] == ["kept"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"slots": torch.tensor([6, 12, 8])},
            r"slots\[1\] is 12, but the cache has 3 pages of 4",
        ),
        (
            {"slots": torch.tensor([6, -1, 6])},
            r"slots\[2\] is 6, but an earlier token has that slot",
        ),
        ({"slots": torch.tensor([6, 8])}, r"k has shape \[3, 1, 2\], not \[2, 1, 2\]"),
        ({"v_cache": torch.zeros(3, 1, 4, 2).to(E4M3)}, r"v_cache has shape \[3, 1, 4, 2\], not"),
        ({"k_cache": torch.zeros(12, 1, 2).to(E4M3)}, r"it has 4 dimensions: \[pages, page_size"),
        ({"k_cache": torch.zeros(3, 4, 1, 2).bfloat16()}, "k_cache has dtype bfloat16, not float8"),
        ({"v": torch.zeros(3, 1, 2)}, "v has dtype float32, not bfloat16"),
    ],
)
def test_an_impossible_argument_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        assert_matches("cache/write", tuple(call(**changes).values()), right_caches())


def test_a_position_past_the_table_is_named():
    inputs = (*call().values(), torch.tensor([0, 99, 5]), torch.ones(5, 2))
    with pytest.raises(InputError, match=r"positions\[2\] is 5, but cos_sin has 5 row"):
        assert_matches("cache/write", inputs, right_caches(), rope="neox")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "mla", "scales": "head"}, "mla has no heads"),
        ({"layout": "mla.656", "recipe": "fp8_row"}, "try 'fp8_1x128'"),
        ({"layout": "mla.656", "format": "e5m2"}, "unknown option"),
        ({"recipe": "fp8_128x128"}, "a cache needs one whose scales each cover a head"),
        ({"rope": "neox", "rotary_dim": 7}, "give an even number"),
        ({"rotary_dim": 64}, "unknown option"),
        ({"overflow": "wrap"}, "unknown overflow"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        get_contract("cache/write", options)


@pytest.mark.parametrize(
    ("pairing", "due"), [("neox", [-3, 2, 1, 4, 5]), ("gptj", [-2, 1, 3, 4, 5])]
)
def test_a_quarter_turn_of_the_first_pair(pairing, due):
    bounds = rotated(np.arange(1.0, 6), np.array([0, 1, 1, 0]), pairing, np.dtype(np.float32))
    assert bounds.low.tolist() == bounds.high.tolist() == due


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "split", "rope": "neox", "scales": "head"},
        {"layout": "nvfp4.hnd.swizzled"},
        {"layout": "mla", "rope": "gptj"},
    ],
)
def test_a_call_stays_valid_when_any_dimension_is_cut(options):
    contract = get_contract("cache/write", options)
    signature = contract.signature
    shape = tuple(4 * n for n in signature.dims.values())
    inputs = contract.ordinary(shape, BFLOAT16)
    for dim, step in enumerate(signature.dims.values()):
        for part in (slice(step), slice(3 * step, None)):
            cut = signature.inputs_from(signature.arguments(signature.cropped(inputs, dim, part)))
            assert signature.shape_of(cut)[dim] == step


def test_the_map_of_a_failure_lies_along_pages_and_heads():
    kernel = Writer(is_token=lambda slots: slots > -2)
    (result,) = check(kernel, "cache/write", dtypes=["bfloat16"], only="repeat").results
    found = result.failure.figures.map
    assert [axis.name for axis in found.down] == ["page", "offset"]
    assert [axis.name for axis in found.across] == ["head", "channel"]
    assert [edge.every for edge in found.edges] == [(16, 128)]


@pytest.mark.parametrize(("page_bits", "is_right"), [(5, False), (8, True)])
def test_the_slots_of_a_repeated_call_reach_its_last_pages(page_bits, is_right, monkeypatch):
    monkeypatch.setattr(huge, "copies_needed", lambda *_: 9)
    narrow = Writer(locate=lambda slots, size: (slots // size % (1 << page_bits), slots % size))
    (kernel,) = kernels_of(narrow, "cache/write", {})
    inputs = kernel.contract.ordinary((45, 6, 16, 2, 16), BFLOAT16)
    outputs = huge.stacked_past_2_to_31(Caller(kernel), inputs)
    assert is_right != any(each.mismatches for each in judge(kernel.contract, inputs, outputs))


def test_rope_is_held_to_the_rounding_that_its_probe_shows():
    contract = get_contract("cache/write", {"rope": "neox"})
    (probe,) = contract.probes(Plan(PROFILES["quick"], BFLOAT16))
    unrounded, rounded = (
        correct_outputs(contract.with_options(rope_rounding=way), probe.inputs)
        for way in ("none", "result")
    )

    def accepts(held, outputs):
        return not any(each.mismatches for each in judge(held, probe.inputs, outputs))

    settled = contract.settled([(probe, unrounded)])
    assert [accepts(each, rounded) for each in (contract, settled)] == [True, False]
    assert accepts(settled, unrounded)


@pytest.mark.parametrize("specimen", CORRECT, ids=lambda specimen: specimen.name)
def test_a_correct_kernel_raises_no_alarm(specimen):
    """benchmarks/cache_versions.py puts every check to them, under ten seeds."""
    verdict = specimen.check(only=["values", "nonfinite"], dtypes=["bfloat16"])
    assert verdict.passed, str(verdict)
