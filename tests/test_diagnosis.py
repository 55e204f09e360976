"""Every rule, on a bug and on its innocent twin."""

import re

import pytest
from support import NO_SAVED_TENSORS, read_cases

BUGS = read_cases("bugs.txt")


@pytest.mark.parametrize("case", BUGS)
def test_the_first_finding_names_the_cause(shell, case):
    shell.run(case.setup)
    report = shell.report("%%tensor", case.cell)
    kind, severity, *names = case.words
    if NO_SAVED_TENSORS and kind in ("saved_tensor_overwritten", "backward_twice"):
        assert NO_SAVED_TENSORS in repr(report)
        return
    assert report.findings, report
    first = report.findings[0]
    assert (first.kind, first.severity, [first.line]) == (kind, severity, case.causes), report
    assert all(name in first.message + first.fix * (name == "inplace") for name in names), first.message
    assert shell.last.result.success == (severity != "error")
    assert first.fix
    assert re.match(r"In\[\d+\] line \d+: \S", first.location)


@pytest.mark.parametrize("case", [*BUGS, *read_cases("correct.txt")])
def test_correct_code_gets_no_warning(shell, case):
    shell.run(case.setup)
    report = shell.report("%%tensor", case.fixed)
    assert shell.last.error is None
    assert [finding for finding in report.findings if finding.severity != "note"] == [], report
