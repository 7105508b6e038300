"""Choosing what the pictures of a failure show."""

from collections.abc import Sequence

from bitparity.conformance.calling.examination import Examination, Observation
from bitparity.conformance.diagnosis.diagnose import Diagnosis
from bitparity.conformance.diagnosis.figures.distances import distances, number_line
from bitparity.conformance.diagnosis.figures.maps import mismatch_map
from bitparity.conformance.diagnosis.figures.moves import moves
from bitparity.reference.base.arrays import first_index
from bitparity.reports.model.figures import Figures
from bitparity.reports.model.record import Line


def illustrate(
    examination: Examination, diagnosis: Diagnosis, smallest: Observation, lines: Sequence[Line]
) -> Figures:
    """`lines` lead to the first wrong element of `smallest`."""
    first = next(each for each in smallest.comparisons if each.mismatches)
    with_output = {
        observation: each
        for observation in examination.failing
        for each in observation.comparisons
        if each.output == first.output and each.mismatches
    } or {smallest: first}

    def contrast(observation: Observation) -> tuple[bool, int]:
        # Where crafted values fail says only where they were put, and a map needs a right part.
        comparison = with_output[observation]
        return observation.case.is_ordinary, comparison.wrong.size - comparison.mismatches

    clearest = max(with_output, key=contrast)
    return Figures(
        number_line=number_line(first, first_index(first.wrong), lines),
        map=mismatch_map(examination.contract, clearest, with_output[clearest]),
        distances=distances(list(with_output.values())),
        moves=moves(examination, diagnosis, clearest, first.output.removeprefix("padding of ")),
    )
