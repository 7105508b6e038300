"""Records as JUnit XML."""

from collections.abc import Mapping
from xml.etree import ElementTree

from bitparity.reports.model.record import Record
from bitparity.reports.views import summary, text

_TAGS = {
    "fail": "failure",
    **dict.fromkeys(("error", "crash", "timeout"), "error"),
    **dict.fromkeys(("skip", "unsupported", "xfail"), "skipped"),
}


def render_junit(record: Record) -> str:
    return render_suites({f"bitparity on {record.environment.target}": record})


def render_suites(records: Mapping[str, Record]) -> str:
    """A test suite for each record, by name."""
    root = ElementTree.Element("testsuites")
    for name, record in records.items():
        _fill(_add(root, "testsuite", name=name), record)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _add(parent: ElementTree.Element, tag: str, **attributes: str) -> ElementTree.Element:
    return ElementTree.SubElement(
        parent, tag, {name: text.printable(value) for name, value in attributes.items()}
    )


def _fill(suite: ElementTree.Element, record: Record) -> None:
    results = record.results
    properties = _add(suite, "properties")
    for name, value in summary.facts(record.environment).items():
        _add(properties, "property", name=name, value=value)
    for warning in summary.warnings(record):
        _add(properties, "property", name="caveat", value=warning)
    for result in results:
        case = _add(
            suite,
            "testcase",
            classname=result.contract,
            name=result.id,
            time=f"{result.seconds:.3f}",
        )
        if tag := _TAGS.get(result.status):
            why = text.why_sentence(result) if result.status == "fail" else result.reason
            _add(case, tag, message=f"{result.status}: {why}").text = text.describe(result)
        else:
            _add(case, "system-out").text = text.printable(text.brief(result))
    if not record.complete or not (record.passed or any(result.failed for result in results)):
        # Without this, a run that stopped early or compared nothing would read as green.
        case = _add(suite, "testcase", classname="bitparity", name="the run")
        said = [summary.verdict_sentence(results, record.complete), *summary.warnings(record)]
        _add(case, "error", message=" ".join(said))
    suite.set("tests", str(len(suite.findall("testcase"))))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    suite.set("time", f"{sum(result.seconds for result in results):.3f}")
