"""The record as a short Markdown summary."""

import re

from bitparity.reports import text
from bitparity.reports.record import Record


def render_markdown(record: Record) -> str:
    environment = record.environment
    facts = {"target": environment.target, "profile": environment.profile, "seed": environment.seed}
    about = ", ".join(f"{name} {value}" for name, value in (facts | environment.machine).items())
    body = "\n".join(
        [about, *environment.caveats, "", text.summarize(record.results, None, record.complete)]
    )
    # A fence longer than any run of backticks inside keeps users' text from becoming markup.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    verdict = text.verdict_sentence(record.results, record.complete)
    return f"## bitparity\n\n**{verdict}**\n\n{fence}text\n{text.printable(body)}\n{fence}\n"
