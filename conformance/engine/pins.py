"""The pin of a failure, by which a known-failures file tells it from every other.

A pin has a part for each thing that went wrong, joined by "+". A part is a cause's id. Where the
cause does not fix what the kernel did, as a pattern or an exception does not, "#" and a digest of
what it did follow.
"""

import hashlib
from collections.abc import Sequence

from bitparity.conformance.calling.examination import Ended, Examination
from bitparity.conformance.diagnosis.diagnose import Diagnosis

_DIGEST_LENGTH = 12


def of_unexplained(examination: Examination) -> str:
    return f"bits-{examination.wrong_bits.hexdigest()[:_DIGEST_LENGTH]}"


def of_mismatches(examination: Examination, diagnosis: Diagnosis) -> str:
    cause = diagnosis.cause
    if cause.kind == "unexplained" or cause.explained < cause.examined:
        return of_unexplained(examination)
    digest = examination.failing_bits.hexdigest()[:_DIGEST_LENGTH]
    return "+".join(
        part
        if examination.has_every_failure and part not in diagnosis.loose
        else f"{part}#{digest}"
        for part in cause.id.split("+")
    )


def of_incidents(incidents: Sequence[Ended]) -> list[str]:
    """Errors without a cause have a part for each dtype, with which their details begin."""
    details: dict[tuple[str, str], list[str]] = {}
    for each in incidents:
        key = (each.cause, "") if each.cause else (each.status, each.detail.partition(" ")[0])
        details.setdefault(key, []).append(each.detail)
    return [of_details(name, listed) for (name, _), listed in details.items()]


def of_details(name: str, details: Sequence[str]) -> str:
    text = "\n".join(sorted(details)).encode(errors="backslashreplace")
    return f"{name}#{hashlib.sha256(text).hexdigest()[:_DIGEST_LENGTH]}"
