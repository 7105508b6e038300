"""The record as a Markdown summary that fits in a pull request's comment.

Whatever a user may have written goes into code, where it is neither markup nor a mention.
"""

import re
from collections.abc import Iterable, Sequence

from bitparity.reports.model.record import Record, Result
from bitparity.reports.views import summary, text

# With these limits a summary stays under the 65,536 characters that GitHub takes in a comment.
_MOST_LISTED, _MOST_IN_FULL = 25, 5
_LONGEST_SPAN, _LONGEST_BLOCK = 250, 2500


def _ticks(content: str, least: int) -> str:
    """A longer run of backticks than any inside."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])


def _bounded(content: str, most: int) -> str:
    # A long run of backticks would come back twice as its fence.
    return text.shortened(re.sub("`{17,}", "`" * 16 + "...", text.printable(content)), most)


def span(content: str) -> str:
    line = _bounded(" ".join(content.split("\n")), _LONGEST_SPAN).strip()
    ticks = _ticks(line, 1)
    return f"{ticks} {line} {ticks}" if "`" in line else f"`{line}`" if line else ""


def prose(content: str) -> str:
    """Sentences that should read as such, and still be no markup."""
    line = " ".join(text.printable(content).split())
    return re.sub(r"[\\`*\[\]<>&|~#$]|\b_|_\b|^[-+=]", _entity, line)


def _entity(found: re.Match[str]) -> str:
    return f"&#{ord(found[0])};"


def block(content: str, most: int = _LONGEST_BLOCK) -> str:
    body = _bounded(content, most)
    return f"{_ticks(body, 3)}text\n{body}\n{_ticks(body, 3)}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def bullets(lines: Sequence[str], most: int = 10) -> str:
    more = [f"- and {len(lines) - most:,} more"] if lines[most:] else []
    return "\n".join([*(f"- {span(line)}" for line in lines[:most]), *more])


def heading(is_good: bool, rest: str) -> str:
    return f"## {'✅' if is_good else '❌'} bitparity{rest}"


def folded(label: str, body: str) -> str:
    return f"<details><summary>{label}</summary>\n\n{body}\n\n</details>"


def render_markdown(record: Record) -> str:
    results, environment = record.results, record.environment
    facts = [f"{name}: {value}" for name, value in summary.facts(environment).items()]
    fixed = [result.id for result in results if result.status == "xpass"]
    ran_on = environment.machine.get("gpu", environment.target)
    untested = summary.untested(record)
    parts = [
        heading(record.passed, f" on {span(ran_on)}"),
        f"**{summary.verdict_sentence(results, record.complete)}** "
        f"{summary.decided_sentence(results)}".strip(),
        bullets(summary.warnings(record)),
        *_failures(summary.distinct_failures(results)),
        *(["### Known failures that now pass", bullets(fixed)] if fixed else []),
        *(["### Not tested", bullets(untested)] if untested else []),
        folded("What it ran on", block("\n".join(facts))),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _failures(groups: Sequence[Sequence[Result]]) -> list[str]:
    if not groups:
        return []
    rows = [
        [
            span(group[0].kernel_id),
            span(", ".join(result.check for result in group)),
            group[0].status,
            span(text.why_sentence(group[0])),
        ]
        for group in groups[:_MOST_LISTED]
    ]
    more = len(groups) - _MOST_LISTED
    in_full = [block(text.describe(group[0])) for group in groups[:_MOST_IN_FULL]]
    return [
        "### Failures",
        table(["Contract and kernel", "Checks", "Status", "Cause"], rows),
        f"And {more:,} more, in index.html." if more > 0 else "",
        folded("Smallest failing inputs", "\n\n".join(in_full)),
    ]
