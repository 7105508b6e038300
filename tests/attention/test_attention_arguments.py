"""Impossible arguments get the same clear error from the launcher and from `assert_matches`."""

import pytest
import torch

from bitparity.conformance import assert_matches
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.device import paged_attention
from bitparity.reference import InputError

CONTRACT = "attention/paged"


def launch(arguments, **keywords):
    q, k_cache, v_cache, *tables, k_scale, v_scale, softmax_scale = arguments.values()
    return paged_attention(
        q, (k_cache, v_cache), tables, (k_scale, v_scale), softmax_scale, **keywords
    )


def at(index, value):
    def change(tensor):
        tensor[index] = value
        return tensor

    return change


INDPTR = {"page_lists": "indptr"}
MISTAKES = [
    (
        {},
        "block_table",
        at((0, 2), 99),
        r"page 2 of sequence 0 is 99, but the cache has pages 0 to 17",
    ),
    ({}, "block_table", at((1, 4), -1), r"page 4 of sequence 1 is -1"),
    ({}, "block_table", lambda table: table[:2], r"block_table .* \[2, 10\]"),
    (
        {},
        "kv_lengths",
        at(0, 161),
        r"kv_lengths\[0\] is 161, but a row of block_table holds from 0 to 160",
    ),
    ({}, "kv_lengths", at(1, 4), r"sequence 1 has 5 queries and 4 keys.*empty_rows=True"),
    ({}, "query_starts", at(2, 0), r"query_starts falls from 1 to 0"),
    ({}, "query_starts", at(3, 8), r"query_starts ends at 8, but there are 9 tokens"),
    ({}, "query_starts", at(0, 1), r"query_starts must .* start with 0"),
    ({}, "q", lambda q: q[:, :3], r"q has 3 heads, which is no multiple of the cache's 2"),
    ({}, "q", lambda q: q[..., :32], r"q has shape \[9, 4, 32\].*\[tokens, heads, 64\]"),
    ({}, "q", lambda q: q.float(), r"q has dtype .*float32"),
    (
        {},
        "v_cache",
        lambda v: v[:-1],
        r"v_cache has shape \[17, 16, 2, 64\], not \[18, 16, 2, 64\]",
    ),
    ({}, "k_cache", lambda k: k.half(), r"k_cache has dtype .*float16.*format"),
    ({}, "k_scale", lambda scale: scale.expand(2), r"k_scale has (shape \[2\]|2 element)"),
    (INDPTR, "last_page_lengths", at(0, 0), r"last_page_lengths\[0\] is 0; give 1 to 16"),
    (INDPTR, "pages", lambda pages: pages[:-1], r"page_starts ends at 16, but pages has 15"),
    (INDPTR, "pages", at(10, 18), r"page 0 of sequence 1 is 18"),
]


@pytest.mark.parametrize(("options", "name", "change", "message"), MISTAKES)
def test_an_impossible_argument_is_named(call, options, name, change, message):
    arguments = call(**options)
    out = torch.zeros_like(arguments["q"])
    arguments[name] = change(arguments[name])
    with pytest.raises(InputError, match=message):
        launch(arguments)
    with pytest.raises(InputError, match=message):
        assert_matches(CONTRACT, tuple(arguments.values()), out, **options)


def test_entries_past_a_sequences_pages_may_be_anything(call):
    arguments = call()
    arguments["block_table"][2, 1:] = -1
    assert_matches(CONTRACT, tuple(arguments.values()), launch(arguments, splits=4))


def test_an_unchecked_page_out_of_range_spoils_only_its_sequence(call):
    arguments = call()
    right = launch(arguments)
    arguments["block_table"][0, 2] = 1 << 30
    out = launch(arguments, check_indices=False)
    assert out[0].isnan().all()
    assert torch.equal(out[1:], right[1:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window is 0; give a whole number"),
        ({"window": 8, "causal": False}, "needs causal=True"),
        ({"softcap": 0}, "softcap is 0; give a positive number"),
        ({"lse": "log10"}, "unknown lse 'log10'"),
    ],
)
def test_an_impossible_option_is_named(call, options, message):
    with pytest.raises(InputError, match=message):
        get_contract(CONTRACT, options)
    with pytest.raises(InputError, match=message):
        launch(call(), **options)
