"""Every rule, on a bug and on its innocent twin."""

import pytest
from support import read_cases

BUGS = read_cases("bugs.txt")


@pytest.mark.parametrize("case", BUGS)
def test_the_first_finding_names_the_cause(shell, case):
    shell.run(case.setup)
    report = shell.report("%%tensor", case.cell)
    kind, severity, *names = case.words
    assert report.findings, report
    first = report.findings[0]
    assert (first.kind, first.severity, [first.line]) == (kind, severity, case.causes), report
    assert all(name in first.message + first.fix * (name == "inplace") for name in names), first.message
    assert shell.last.result.success == (severity != "error")
    assert first.fix
    assert f"line {first.line}" in first.location or "In[" in first.location


@pytest.mark.parametrize("case", [*BUGS, *read_cases("correct.txt")])
def test_correct_code_gets_no_warning(shell, case):
    shell.run(case.setup)
    report = shell.report("%%tensor", case.fixed)
    assert shell.last.error is None
    assert [finding for finding in report.findings if finding.severity != "note"] == [], report
