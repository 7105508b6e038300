from contextlib import suppress

import numpy as np
import pytest
from sample_results import MXFP4, results_of

from bitparity import reference as ref
from bitparity.conformance import check
from bitparity.conformance.calling.examination import Observation
from bitparity.conformance.calling.modes import PLAIN
from bitparity.conformance.core.allowed import Allowed
from bitparity.conformance.core.plan import Case
from bitparity.conformance.diagnosis.figures.distances import distances, number_line
from bitparity.conformance.diagnosis.figures.maps import mismatch_map
from bitparity.conformance.judging.display import code_line, place_on_grid, value_line
from bitparity.conformance.judging.judge import Comparison, correct_outputs, judge
from bitparity.conformance.ops.catalogue import contract_names, get_contract
from bitparity.reference.formats.table import FORMATS, get_format
from bitparity.reports.views import drawing
from zoo import parts

E4M3 = get_format("e4m3fn")


def exact(output, format, expected, actual):
    return Comparison.of(Allowed(output, format, expected), actual)


def figures_of(name):
    return results_of(name)[0].failure.figures


def bars(histogram):
    return {bar.label: bar.count for bar in histogram.bars if bar.count}


def codes(*numbers):
    return np.array(numbers, np.uint8)


def test_a_wrong_tie_lies_halfway_and_one_code_out():
    figures = figures_of("ties")
    ticks = figures.number_line.ticks
    assert [(t.value, t.accepted, t.actual) for t in ticks] == [
        ("-6.0", False, True),
        ("-4.0", True, False),
        ("-3.0", False, False),
    ]
    assert (figures.number_line.exact, figures.number_line.exact_at) == ("-5.0", ticks[0].at + 0.5)
    assert bars(figures.distances) == {"+1": results_of("ties")[0].mismatches}
    assert [(edge.kind, edge.every) for edge in figures.map.edges] == [("block", (1, 32))]
    assert figures.moves is None


@pytest.mark.parametrize(
    "format", [f for f in FORMATS.values() if f.bits <= 8], ids=lambda f: f.name
)
def test_a_number_line_shows_true_neighbours_in_every_format(format):
    every = np.arange(format.code_range[0], format.code_range[1] + 1).astype(format.code_dtype)
    values = ref.decode(every, format)
    every, values = every[~np.isnan(values)], values[~np.isnan(values)]
    ladder = np.sort(values)
    for code, value in list(zip(every, values, strict=True))[:: len(every) // 16 or 1]:
        comparison = exact("codes", format, np.array([code]), np.array([code]))
        shown = [np.float32(tick.value) for tick in number_line(comparison, (0,), []).ticks]
        assert value in shown
        assert any(list(ladder[at : at + len(shown)]) == shown for at in range(len(ladder)))


def test_an_interval_marks_both_ends_and_a_saturated_value_lies_beyond_the_last_code():
    interval = Comparison(
        "codes", E4M3, codes(0x38), codes(0x50), np.ones(1, bool), 1, (codes(0x38), codes(0x3A))
    )
    marks = [(t.code, t.accepted) for t in number_line(interval, (0,), []).ticks]
    assert [code for code, accepted in marks if accepted] == ["0x38", "0x39", "0x3a"]
    assert marks[-2:] == [("0x3b", False), ("0x50", False)]

    x = np.float32(500)
    trace = [value_line("input", x, place_on_grid(x, E4M3))]
    line = number_line(exact("codes", E4M3, codes(0x7E), codes(0x7D)), (0,), trace)
    assert (line.ticks[-1].value, line.exact_at > line.ticks[-1].at) == ("448.0", True)


def test_distances_keep_signs_nan_and_stray_bits_apart():
    floats = exact(
        "codes", E4M3, codes(0x10, 0x90, 0x10, 0x10, 0x10), codes(0x0F, 0x95, 0x90, 0x7F, 0x10)
    )
    assert bars(distances([floats])) == {"-1": 1, "+3 to +8": 1, "other sign": 1, "NaN": 1}
    stray = exact("codes", get_format("e2m1"), codes(1), codes(0x41))
    assert bars(distances([stray])) == {"no code": 1}


def test_each_call_is_counted_in_its_own_format():
    one = {"fp32": np.uint32(0x3F800000), "fp16": np.uint16(0x3C00), "bf16": np.uint16(0x3F80)}
    calls = [exact("y", get_format(name), code[None], code[None] + 1) for name, code in one.items()]
    assert bars(distances(calls)) == bars(distances(calls[::-1])) == {"+1": 3}


def test_a_lost_value_is_no_change_of_sign():
    lost = exact("codes", E4M3, codes(0x38, 0xB8, 0x01, 0x80), codes(0, 0, 0, 0))
    assert bars(distances([lost])) == {"became 0": 2, "-1": 1, "other sign": 1}


def test_a_wide_interval_shows_the_expected_code_and_the_value_before_rounding():
    interval = Comparison(
        "codes", E4M3, codes(0x3C), codes(0x50), np.ones(1, bool), 1, (codes(0x38), codes(0x40))
    )
    trace = [
        value_line("y", np.float32(1.51), "may be 1.0 to 2.0"),
        code_line("expected", E4M3, np.asarray(0x3C)),
    ]
    rungs = drawing.rungs(number_line(interval, (0,), trace), trace)
    assert [(rung.value, rung.words) for rung in rungs] == [
        ("8.0", "actual"),
        ("", "14 codes"),
        ("2.25", ""),
        ("2.0", "accepted"),
        ("", "3 accepted codes"),
        ("1.51", "before rounding"),
        ("1.5", "expected"),
        ("", "3 accepted codes"),
        ("1.0", "accepted"),
        ("0.9375", ""),
    ]


def test_a_number_of_another_step_is_not_drawn_as_the_value_before_rounding():
    trace = [value_line("score", np.float32(4), "may be 3.9 to 4.1")]
    line = number_line(exact("weights", E4M3, codes(0x38), codes(0x50)), (0,), trace)
    assert (line.exact, line.exact_at) == ("", None)


def test_the_map_shows_a_tail_and_dirty_padding_where_they_are():
    tail = figures_of("tail").map
    first_wrong_row = next(n for n, row in enumerate(tail.whole.rows) if set(row) != {"0"})
    assert first_wrong_row * tail.whole.cell[0] == tail.shape[0] // 128 * 128 > 0

    padding = figures_of("padding").map
    assert (padding.shape, padding.padded, padding.edges[0].every) == (
        (257, 9),
        (384, 12),
        (128, 4),
    )
    assert (padding.whole.rows[0], padding.whole.rows[-1]) == ("000000000333", "3" * 12)


def kinds_of_contract():
    """One of each class and signature, also with experts where it has that option."""
    kinds = {}
    for name in contract_names():
        for experts in (None, True, "padded", "contiguous"):
            with suppress(ref.InputError):
                contract = get_contract(name, {"experts": experts} if experts else {})
                outputs = tuple(port.axes for port in contract.signature.outputs)
                kinds.setdefault((type(contract), outputs), contract)
    return kinds.values()


def test_a_map_of_any_output_of_any_contract_says_where_its_mismatch_is():
    for contract in kinds_of_contract():
        signature = contract.signature
        shape = tuple(3 * unit for unit in signature.dims.values())
        inputs = contract.ordinary(shape, np.dtype(signature.dtypes[0]))
        right = judge(contract, inputs, correct_outputs(contract, inputs))
        for each in (each for each in right if each.wrong.size > 1):
            wrong = np.zeros(each.wrong.shape, bool)
            wrong.flat[-1] = True
            comparison = Comparison(each.output, each.format, each.expected, each.actual, wrong)
            others = [other for other in right if other is not each]
            observation = Observation(Case("", inputs), PLAIN, {}, [*others, comparison])
            found = mismatch_map(contract, observation, comparison)
            axes = [*found.down, *found.across]
            assert found.mismatches == 1, (contract.name, each.output)
            for axis, size in zip(axes[::-1], wrong.shape[::-1], strict=False):
                assert axis.wrong == ([(size - 1, size - 1)] if size > 1 else []), contract.name
            assert all(axis.name[0].isalpha() and axis.name != "None" for axis in axes)
            assert drawing.draw(found, found.whole).shades


def test_moves_follow_a_known_layout():
    moves = figures_of("layout").moves
    assert moves.expected[1] == ["16", "17", "18", "19", "528", "529", "530", "531"]
    assert moves.actual[1] == [str(byte) for byte in range(8, 16)]


@pytest.mark.slow
def test_moves_follow_a_layout_that_nobody_knows():
    def rotated(codes):
        return (
            parts.nibbles(codes.unflatten(-1, (-1, 8)).roll(3, -1).flatten(-2))
            if codes.numel()
            else codes
        )

    (result,) = check(
        parts.Mx(store_codes=rotated), MXFP4, only="values", dtypes="bfloat16"
    ).results
    moves = result.failure.figures.moves
    assert result.failure.cause.id == "unknown-layout"
    assert moves.expected[0] == ["0:0", "0:4", "1:0", "1:4", "2:0", "2:4", "3:0", "3:4"]
    assert moves.actual[0] == moves.expected[0][3:] + moves.expected[0][:3]


def test_a_hundred_million_mismatches_are_drawn_from_a_few_kilobytes():
    shape = (10_000, 10_000)
    expected, actual = np.full(shape, 1, np.uint8), np.full(shape, 2, np.uint8)
    comparison = Comparison("codes", E4M3, expected, actual, np.ones(shape, bool))
    case = Case("huge", {"x": np.broadcast_to(np.float32(0), shape)})
    drawn = mismatch_map(
        get_contract("cast/e4m3fn"), Observation(case, PLAIN, {}, [comparison]), comparison
    )
    histogram = distances([comparison])
    assert (drawn.mismatches, histogram.sampled, list(bars(histogram))) == (10**8, True, ["+1"])
    assert len(drawn.model_dump_json() + histogram.model_dump_json()) < 5000


def test_a_scalar_output_has_no_map():
    def doubles_the_amax(*arguments):
        codes, amax, scale_inv = parts.fused_cast(*arguments)
        return codes, 2 * amax, scale_inv

    (result,) = check(doubles_the_amax, "fused/cast", only="values", dtypes="float32").results
    assert (result.failure.output, result.failure.figures.map) == ("amax", None)
    assert result.failure.figures.number_line.ticks
