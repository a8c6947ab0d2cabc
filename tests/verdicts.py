"""Reading a check's result in tests."""

from pathlib import Path

from samerun._driver.report.terminal import to_text


def alarms(result):
    return [finding.code for finding in result.findings if finding.severity != "note"]


def marked_line(finding):
    return Path(finding.location.file).read_text().splitlines()[finding.location.line - 1]


def assert_names(result, code, at):
    """Exactly this one cause, with a fix, at a line that contains `at`."""
    assert alarms(result) == [code], to_text(result)
    finding = next(finding for finding in result.findings if finding.code == code)
    assert at in marked_line(finding), to_text(result)
    assert finding.fix
    return finding


def assert_clean(result):
    assert alarms(result) == [], to_text(result)


def assert_same(result):
    assert result.verdict == "same", to_text(result)


def part(result, name):
    return next(row for row in result.coverage if row.part == name)
