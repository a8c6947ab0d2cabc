import codecs
import os

import pytest

from samerun._core.findings import PARTS, Check, Coverage, Finding, Location, Related, Result, Side
from samerun._driver.accepting import apply_accepted

SIDE = Side("python train.py", 2, 1, 8, "cpu", "finished")


def found(*findings):
    checks = (*(Check(finding.code, "failed") for finding in findings), Check("replay", "passed"))
    codes = tuple(finding.code for finding in findings)
    rows = (Coverage(part, "different", codes=codes) if part == "noise" else Coverage(part, "equal") for part in PARTS)
    return Result(findings, checks, SIDE, SIDE, coverage=tuple(rows))


def finding(code="shared-noise", location=None, related=()):
    return Finding(code, "message", "fix", location, related=related)


def test_an_accepted_finding_is_a_note_that_still_rules_out_same():
    both = found(finding(), finding("repeated-order"))
    one = apply_accepted(both, ["shared-noise"])
    assert [(item.severity, item.accepted) for item in one.findings] == [("note", True), ("error", False)]
    assert (one.verdict, one.checks) == ("different", both.checks)
    assert apply_accepted(both, ["shared-noise", "repeated-order"]).verdict == "unproven"
    assert apply_accepted(both, []) == both

    without_its_check = Result((finding(),), (Check("replay", "passed"),), SIDE, SIDE)
    assert apply_accepted(without_its_check, ["shared-noise"]).verdict == "unproven"


@pytest.mark.parametrize(
    ("source", "line", "accepted"),
    [
        (b"f()  # samerun: accept[shared-noise]", 1, True),
        (b"f()  # noqa: E501  #samerun:accept[ repeated-order,shared-noise ] on purpose\n", 1, True),
        (codecs.BOM_UTF8 + b"x = 1\r\nf()  # samerun: accept[shared-noise]\r\n", 2, True),
        (b"# coding: latin-1\nf('\xe9')  # samerun: accept[shared-noise]\n", 2, True),
        (b"f(\n    x,\n)  # samerun: accept[shared-noise]\n", 1, True),
        (b"f()  # samerun: accept[shared-noise]\nbroken = (\n", 1, True),
        (b"f()  # samerun: accept[repeated-order]\n", 1, False),
        (b"f()  # samerun: accept[shared-noise-2]\n", 1, False),
        (b"f()  # samerun: accept\n", 1, False),
        (b"f('# samerun: accept[shared-noise]')\n", 1, False),
        (b"f('''\n# samerun: accept[shared-noise]\n''')\n", 2, False),
        (b"# samerun: accept[shared-noise]\nf()\n", 2, False),
        (b"for x in y:  # samerun: accept[shared-noise]\n    f()\n", 2, False),
        (b"f()\ng()  # samerun: accept[shared-noise]\n", 1, False),
        (b"\xff\xfe\x00 not Python", 1, False),
    ],
)
def test_comments(tmp_path, source, line, accepted):
    (tmp_path / "train.py").write_bytes(source)
    place = Location(str(tmp_path / "train.py"), line)
    own, related = finding(location=place), finding(related=(Related(place, "here"),))
    assert [item.accepted for item in apply_accepted(found(own, related), []).findings] == [accepted, accepted]


def test_source_that_cannot_be_read_accepts_nothing(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    result = found(*(finding(location=Location(str(tmp_path / name), 1)) for name in ("missing.py", "pipe", ".")))
    assert apply_accepted(result, []) == result
