import re

import pytest
from command import ROOT

from bitparity.conformance.calling.caller import Misbehaviour
from bitparity.conformance.calling.examination import _misbehaved
from bitparity.conformance.calling.modes import PLAIN
from bitparity.conformance.engine import pins
from bitparity.reference.base.counting import counted
from bitparity.reports.model.record import Cause, OutputCount, Result
from bitparity.reports.views import text


def result_with(name, mismatches, elements):
    names = dict.fromkeys(("id", "contract", "kernel", "target", "check"), "x")
    output = OutputCount(name=name, mismatches=mismatches, elements=elements)
    return Result(**names, options={}, status="fail", outputs=[output], mismatches=mismatches)


def test_a_noun_agrees_with_its_count():
    assert [counted(n, "row") for n in (0, 1, 1024)] == ["0 rows", "1 row", "1,024 rows"]
    assert [counted(n, "entry", "entries") for n in (1, 2)] == ["1 entry", "2 entries"]


@pytest.mark.parametrize(
    ("output", "sentence"),
    [
        (("buffer", 93_627, 95_293), "93,627 of 95,293 elements of buffer differ."),
        (("codes", 1, 32), "1 of 32 codes differs."),
        (("scales", 0, 4), "All 4 scales match."),
        (("amax", 0, 1), "The one element of amax matches."),
        (("padding of scales", 2, 9), "2 of 9 elements of the padding of scales differ."),
    ],
)
def test_an_output_of_any_name_is_counted(output, sentence):
    assert text.counts_sentence(result_with(*output)) == sentence


def test_a_single_mismatch_is_not_all_of_them():
    cause = Cause(id="x", kind="fault", text="it errs", explained=1, examined=1)
    (sentence,) = text.cause_sentences(cause, result_with("codes", 1, 32))
    assert sentence == "Likely cause: it errs. That explains the mismatch."


def test_a_pin_does_not_depend_on_how_far_a_stray_write_goes():
    said = (f"it writes up to {counted(n, 'byte')} past the end" for n in (1, 4096))
    ended = (_misbehaved(Misbehaviour("out-of-bounds-write", s), None, PLAIN) for s in said)
    near, far = (pins.of_incidents([each]) for each in ended)
    assert near == far


def test_no_message_leaves_its_plural_to_the_reader():
    folders = ("reference", "device", "reports", "conformance")
    sources = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    assert [path for path in sources if re.search(r"\} [a-z ]+\(e?s\)", path.read_text())] == []
