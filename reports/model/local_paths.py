"""Keeping this machine's paths out of saved files, which get passed around."""

import os
import re

from bitparity.reports.model.record import Record

_NAME = r"""[^\s/\\'"`:,;()<>\[\]{}]+"""
_ABSOLUTE = re.compile(rf"(?<![\w./)\]~*-])(/{_NAME})(/{_NAME})+")


def portable(path: str) -> str:
    """From the current folder, or as `.../NAME` if the way there would spell out the whole path."""
    if not os.path.isabs(path):
        return path
    here = os.getcwd()
    if os.path.commonpath([path, here]) == "/" != here:
        return f".../{os.path.basename(path.rstrip('/'))}"
    return os.path.relpath(path, here)


def portable_text(text: str) -> str:
    """Only what starts in a folder that exists is taken for a path."""
    return _ABSOLUTE.sub(
        lambda found: portable(found[0]) if os.path.isdir(found[1]) else found[0], text
    )


def portable_record(record: Record) -> Record:
    """A copy, in which what kernels and compilers said holds no absolute path."""
    results = []
    for result in record.results:
        failure = result.failure and result.failure.model_copy(deep=True)
        if failure and failure.cause:
            failure.cause.text = portable_text(failure.cause.text)
        said = {
            "reason": portable_text(result.reason),
            "notes": list(map(portable_text, result.notes)),
            "failure": failure,
        }
        results.append(result.model_copy(update=said))
    return record.model_copy(update={"results": results})
