"""The record as JUnit XML."""

from xml.etree import ElementTree

from bitparity.reports import text
from bitparity.reports.record import Record, conforms

_TAGS = {
    "fail": "failure",
    **dict.fromkeys(("error", "crash", "timeout"), "error"),
    **dict.fromkeys(("skip", "unsupported", "xfail"), "skipped"),
}


def render_junit(record: Record) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", name=f"bitparity on {record.environment.target}"
    )
    for result in record.results:
        case = ElementTree.SubElement(
            suite,
            "testcase",
            classname=text.printable(result.contract),
            name=text.printable(result.id),
            time=f"{result.seconds:.3f}",
        )
        if tag := _TAGS.get(result.status):
            message = text.printable(
                f"{result.status}: {result.reason or text.counts_sentence(result)}"
            )
            ElementTree.SubElement(case, tag, message=message).text = text.describe(result)
    if not record.complete or not (
        conforms(record.results) or any(r.failed for r in record.results)
    ):
        # Without this, a run that stopped early or compared nothing would read as green.
        case = ElementTree.SubElement(suite, "testcase", classname="bitparity", name="the run")
        ElementTree.SubElement(
            case, "error", message=text.verdict_sentence(record.results, record.complete)
        )
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
