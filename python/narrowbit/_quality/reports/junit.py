"""The report as JUnit XML, with a test for each case."""

from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from narrowbit._quality.reports import terminal, wording
from narrowbit._quality.reports.environment import Environment
from narrowbit._quality.reports.wording import visible
from narrowbit._quality.results import Case

_SUITE = "narrowbit.gate"


def render(cases: Sequence[Case], environment: Environment) -> str:
    outcomes = [wording.outcome(case) for case in cases]
    totals = {
        "name": _SUITE,
        "tests": str(len(cases)),
        "failures": str(outcomes.count("FAIL")),
        "errors": str(outcomes.count("ERROR")),
        "time": _seconds(cases),
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, skipped="0")
    properties = SubElement(suite, "properties")
    for key, value in environment.facts():
        SubElement(properties, "property", name=visible(key), value=visible(value))
    suite.extend(_test(case) for case in cases)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}'


def _test(case: Case) -> Element:
    test = Element("testcase", classname=_SUITE, name=visible(case.id), time=_seconds([case]))
    details = terminal.render_case(case).plain
    if not case.passed:
        tag = "failure" if case.error is None else "error"
        # Some CI systems show only this element's text, and others only its message.
        SubElement(test, tag, message=visible("; ".join(wording.reasons(case)))).text = details
    SubElement(test, "system-out").text = details
    return test


def _seconds(cases: Sequence[Case]) -> str:
    costs = (cost for case in cases for cost in (case.reference_cost, case.candidate_cost))
    return f"{sum(cost.seconds for cost in costs if cost):.3f}"
