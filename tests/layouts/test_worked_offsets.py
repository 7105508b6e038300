"""The table's digits against each library's own way of stating its offsets."""

import numpy as np
import pytest

from bitparity import reference as ref


def position(layout, shape, index):
    """In elements from the start of the buffer."""
    first = ref.locate(layout, shape, index)[0]
    return (8 * first.byte + first.bit) // ref.layout(layout).format.bits


_FT = [(1, 0), (2, 0), (8, 0), (9, 0), (16, 0), (0, 1), (64, 0), (0, 2), (0, 4), (77, 7)]
_WORKED = {
    "scale_128x4": (
        (130, 5),
        [(0, 3), (32, 0), (1, 0), (33, 2), (127, 3), (0, 4), (128, 0), (129, 4)],
        [3, 4, 16, 22, 511, 512, 1024, 1552],
    ),
    "scale_8x4": ((10, 5), [(1, 0), (0, 4), (9, 4)], [4, 32, 100]),
    "scale_cdna4": (
        (64, 16),
        [(16, 0), (0, 4), (1, 0), (0, 1), (0, 8), (49, 13)],
        [1, 2, 4, 64, 256, 839],
    ),
    "ft.sm80.int8": ((128, 64), _FT, [2, 4, 1, 3, 16, 64, 128, 256, 512, 971]),
    "ft.sm80.int4": ((128, 64), _FT, [4, 8, 1, 5, 2, 64, 256, 128, 512, 981]),
    "marlin.int4": (
        (32, 128),
        [(8, 0), (0, 8), (1, 0), (0, 16), (2, 0), (0, 1), (27, 93)],
        [1, 2, 4, 8, 32, 128, 8 * (256 + 213) + 7],
    ),
}


@pytest.mark.parametrize("layout", _WORKED)
def test_worked_offsets(layout):
    shape, indices, positions = _WORKED[layout]
    assert [position(layout, shape, index) for index in indices] == positions


def _hopper(k, n, bits):
    per_word = 32 // bits
    t = k % (4 * per_word)
    p = 128 * n + k - t + per_word * (t % 8 // 2) + 2 * (t // 8) + t % 2
    j = p % per_word
    return p - j + j // 2 + per_word // 2 * (j % 2)


def _marlin_int8(k, n):
    word = 128 * (n // 64) + 4 * (4 * (n % 8) + k % 8 // 2) + n % 64 // 16
    return 4 * (k // 16 * 512 + 2 * word + n % 16 // 8) + 2 * (k % 2) + k % 16 // 8


def _marlin_zeros(g, n, fields):
    j = n - n % 64 + 8 * (n % 8) + n % 64 // 8
    return 128 * g + j - j % len(fields) + fields.index(j % len(fields))


def _tinygemm(k, n, tiles):
    lane = (n // 8 * (256 // (16 * tiles)) + k // (16 * tiles)) * 32 + 4 * (n % 8) + k % 8 // 2
    return 8 * (lane * tiles // 2 + k % (16 * tiles) // 32) + 4 * (k % 2) + k % 32 // 8


def _shuffled(row, block):
    i, h = row % block, block // 8
    return row - i + 8 * (i % h) + i // h


def _swizzled(r, c):
    return 512 * (r // 128 * 2 + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4


_CLOSED_FORMS = {
    "trtllm.sm90.int4": ((128, 64), lambda k, n: _hopper(k, n, 4)),
    "trtllm.sm90.int8": ((128, 32), lambda k, n: _hopper(k, n, 8)),
    "marlin.int8": ((32, 128), _marlin_int8),
    "marlin.int4.zeros": ((2, 128), lambda g, n: _marlin_zeros(g, n, [0, 2, 4, 6, 1, 3, 5, 7])),
    "marlin.int8.zeros": ((2, 128), lambda g, n: _marlin_zeros(g, n, [0, 2, 1, 3])),
    "tinygemm.int4.k2": ((256, 11), lambda k, n: _tinygemm(k, n, 2)),
    "tinygemm.int4.k4": ((256, 11), lambda k, n: _tinygemm(k, n, 4)),
    "tinygemm.int4.k8": ((256, 11), lambda k, n: _tinygemm(k, n, 8)),
    "trtllm_gen.rows16": ((64, 3), lambda r, c: 3 * _shuffled(r, 16) + c),
    "trtllm_gen.rows32": ((64, 3), lambda r, c: 3 * _shuffled(r, 32) + c),
    "trtllm_gen.scales16": ((256, 5), lambda r, c: _swizzled(_shuffled(r, 16), c)),
    "trtllm_gen.scales32": ((256, 5), lambda r, c: _swizzled(_shuffled(r, 32), c)),
    "deepgemm.mn_major": ((7, 5), lambda i, j: 8 * j + i),
    "deepgemm.ue8m0": ((7, 5), lambda i, j: 4 * (j // 4 * 8 + i) + j % 4),
    "gpt_oss.blocks": ((3, 64), lambda r, k: 64 * r + k),
}


@pytest.mark.parametrize("layout", _CLOSED_FORMS)
def test_closed_forms(layout):
    shape, formula = _CLOSED_FORMS[layout]
    indices = list(np.ndindex(shape))[::3]
    assert [position(layout, shape, at) for at in indices] == [formula(*at) for at in indices]


@pytest.mark.parametrize(
    ("layout", "shape", "stored"),
    [
        ("te.rowwise", (130, 5), (256, 8)),
        ("te.columnwise", (5, 130), (8, 256)),
        ("te.transposed", (5, 130), (256, 8)),
        ("te.blockwise", (3, 5), (3, 8)),
        ("deepgemm.mn_major", (2, 7, 5), (2, 5, 8)),
        ("deepgemm.ue8m0", (7, 5), (2, 8)),
        ("gpt_oss.blocks", (2, 3, 64), (2, 3, 2, 16)),
        ("tinygemm.int4.k4", (128, 11), (2, 2, 32, 2)),
        ("compressed_tensors.int3", (2, 43), (2, 5)),
    ],
)
def test_buffer_shapes(layout, shape, stored):
    assert ref.pack(np.zeros(shape, np.uint8), layout).shape == stored


@pytest.mark.parametrize(
    ("layout", "codes", "stored"),
    [
        ("stream_6bit", [1, 2, 3, 0x3F], "8130fc"),
        ("awq.int4", range(8), "20643175"),
        ("gptq.int4.zeros_v1", [8] * 8, "77777777"),
        ("gptq.int4.zeros_v2", range(8), "10325476"),
    ],
)
def test_worked_bytes(layout, codes, stored):
    assert ref.pack([list(codes)], layout).tobytes().hex() == stored


def test_marlin_channel_scales():
    stored = ref.pack(np.arange(64)[None], "marlin.channel_scales")[0]
    assert stored.tolist() == [
        j - j % 32 + 2 * (j % 32 // 8) + 8 * (j % 8 // 2) + j % 2 for j in range(64)
    ]


@pytest.mark.parametrize("bits", [4, 8])
def test_faster_transformers_steps_one_by_one(bits):
    half, per_word, together = 1 << (bits - 1), 32 // bits, 16 // bits
    codes = np.random.default_rng(0).integers(-half, half, (128, 64), np.int8)
    t = np.arange(4 * per_word)
    old_rows = 8 * (t % per_word // 2) + 2 * (t // per_word) + t % 2
    permuted = codes.reshape(-1, len(t), 64)[:, old_rows].reshape(128, 64)
    interleaved = permuted.T.reshape(-1, together, 2, 64).swapaxes(1, 2)
    biased = interleaved.reshape(-1, per_word // 2, 2).swapaxes(1, 2).astype(int) + half
    steps = ref.layout(f"ft.sm80.int{bits}").steps
    for step, expected in zip(steps, (permuted, permuted.T, interleaved, biased), strict=True):
        flat = expected.reshape(-1)
        stored = ref.pack(flat, "nibbles") if bits == 4 else flat.astype(np.uint8)
        np.testing.assert_array_equal(ref.pack(codes, step), stored, step.summary)
