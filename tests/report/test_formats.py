import io
import json
import math
import re
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from report.results import different, same, saying, table, unproven
from rich.cells import cell_len

from samerun._core.findings import PARTS, Coverage, Finding, FirstStep, Location
from samerun._driver.report import wording
from samerun._driver.report.explanations import explained, listed
from samerun._driver.report.github import to_github
from samerun._driver.report.json import to_json
from samerun._driver.report.markdown import to_markdown
from samerun._driver.report.source import places
from samerun._driver.report.terminal import to_terminal, to_text
from samerun._driver.report.text import wrap

PIECES = [
    *"`*_[]()<>&|~#$\\\n\r\t%,: -a1損\x07\x9b\u202e\udcff",
    *("```", "\x1b[2J", "[red]", "<b>x</b>", "![a](b)", "::error::", "@name", "#12", "&amp;", "\n# ", "%0A"),
]
texts = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
quick = settings(
    derandomize=True, deadline=None, max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("name", "render"), [("terminal.txt", to_text), ("markdown.md", to_markdown), ("github.txt", to_github)]
)
def test_snapshots(script, snapshot, name, render):
    snapshot(name, "\n\n".join(render(result) for result in (different(script), same(), unproven())))


def test_json_snapshot(script, snapshot):
    result = different(script)
    snapshot("result.json", to_json(replace(result, findings=result.findings[:1], checks=result.checks[-2:])))


def test_json_is_strict_whatever_the_evidence():
    proof = {"error": math.nan, "rows": np.array([[1.0, np.inf]]), 3: (np.int64(4), np.float32("nan"), "\udcff")}
    document = json.loads(to_json(replace(same(), proof=proof)).encode(), parse_constant=pytest.fail)
    assert document["proof"] == {"error": None, "rows": [[1.0, None]], "3": [4, None, "\udcff"]}


def test_colour_only_on_a_terminal_that_wants_it(script, monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    for result in (different(script), saying("[red]a[/red] :smile:", script)):
        plain, coloured = to_text(result), to_terminal(result, Terminal())
        assert "\x1b[1;31merror[" in coloured
        assert re.sub("\x1b\\[[0-9;]*m", "", coloured) == plain == to_terminal(result, io.StringIO())
    assert "[red]a[/red] :smile:" in plain
    monkeypatch.setenv("NO_COLOR", "1")
    assert to_terminal(result, Terminal()) == plain


@pytest.mark.parametrize("width", [60, 80, 110])
def test_lines_fit(script, width):
    assert max(map(cell_len, to_text(different(script), width).splitlines())) <= width


@quick
@given(st.lists(st.text("ab 損é\t", min_size=1, max_size=90), min_size=2, max_size=2), st.integers(1, 90))
def test_carets_stand_under_the_marked_source(tmp_path_factory, around, length):
    before, after = around
    file = tmp_path_factory.mktemp("source") / "train.py"
    file.write_text(before + "X" * length + after, encoding="utf-8")
    start = len(before.encode())
    finding = Finding("code", "message", "fix", Location(str(file), 1, start, start + length))
    lines = to_text(replace(same(), findings=(finding,))).splitlines()
    marks = next(line for line in lines if "^" in line)
    source = lines[lines.index(marks) - 1]
    assert cell_len(source) <= 80
    assert cell_len(source[: source.index("X")]) == marks.index("^")
    assert marks.count("^") in (length, source.count("X") + len("..."))


def test_a_location_that_no_longer_fits_the_source(script):
    def shown(*position):
        return places(Finding("code", "message", "fix", Location(str(script), *position)))[0].excerpt

    assert shown(6, 200, 210).marked == "for x, y in loader:"
    assert shown(6, 16, None).marked == "loader:"
    assert shown(600) is None


ERROR = Finding("shared-noise", "message", "fix")
ACCEPTED = replace(ERROR, severity="note", accepted=True)
NOTE = Finding("low-precision", "message", "fix", severity="note")
NOISE = Coverage("noise", "different", codes=("shared-noise",))


@pytest.mark.parametrize(
    ("findings", "rows", "expected"),
    [
        ((NOTE,), (), "same: every part was compared, and none differs (1 note)"),
        ((ERROR,), (NOISE,), "different: 1 error; this cause, and nothing else"),
        ((ERROR, ERROR), (NOISE,), "different: 2 errors; these causes, and nothing else"),
        ((ERROR,), (NOISE, Coverage("data")), "different: 1 error; not verified: data"),
        ((ERROR,), (replace(NOISE, masked=True),), "different: 1 error; another cause may hide in noise"),
        ((), (Coverage("data"), Coverage("step")), "unproven: no error or warning; not verified: data, step"),
        (
            (ACCEPTED, NOTE),
            (NOISE,),
            "unproven: the runs differ in noise only by 1 accepted finding, and in nothing else",
        ),
        (
            (ACCEPTED,),
            (NOISE, replace(NOISE, part="step", masked=True), Coverage("length")),
            "unproven: the runs differ in noise and step only by 1 accepted finding; not verified: length; "
            "another cause may hide in step",
        ),
    ],
)
def test_the_conclusion_claims_no_more_than_the_table(findings, rows, expected):
    result = replace(same(), findings=findings, coverage=table(*rows))
    assert f"{result.verdict}: {wording.conclusion(result)}" == expected


def test_json_has_a_row_for_each_part_where_the_text_joins_them():
    document = json.loads(to_json(unproven()))
    assert [row["part"] for row in document["coverage"]] == list(PARTS)
    assert (document["exhaustive"], document["first_steps"]) == (False, [])
    assert to_text(unproven()).count("there is no reference") == 1


def test_steps_of_which_nothing_is_known_are_left_out():
    assert "First steps" not in to_text(replace(same(), first_steps=(FirstStep(1, None, None, None, None),)))


def test_the_table_fits_a_narrow_terminal():
    assert max(map(cell_len, to_text(replace(same(), first_steps=()), 40).splitlines())) <= 40


@quick
@given(texts)
@example("`a` @name`b`")
def test_users_text_stays_text(script, text):
    script.write_text(f"f({text})", encoding="utf-8", errors="replace")
    result = saying(text, script)
    log = to_github(result)
    for output in (to_text(result), to_markdown(result), log):
        assert output.replace("\n", "").isprintable()

    annotation, stop, *_, resume = log.splitlines()
    assert re.fullmatch(r"::error file=train\.py,line=1,title=samerun%3A step-mismatch::.*", annotation)
    assert resume == f"::{stop.removeprefix('::stop-commands::')}::"

    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(to_markdown(result))
    assert [block.tag for block in blocks if block.type == "heading_open"] == ["h2", "h3", "h3", "h3"]
    assert not {block.type for block in blocks} & {"html_block", "blockquote_open", "hr"}
    assert [block.type for block in blocks].count("table_open") == 2
    inline = [child for block in blocks for child in block.children or ()]
    assert {child.type for child in inline} <= {"text", "code_inline", "strong_open", "strong_close"}
    assert not any(re.search(r"(?<!\w)@name", child.content) for child in inline if child.type == "text")


@pytest.mark.parametrize("reason", ["a | b", "`a | b` c", "a \\| b", "`a \\| b` \\"])
def test_a_bar_stays_in_its_markdown_cell(reason):
    result = replace(same(), coverage=table(Coverage("data", reason=reason)))
    page = MarkdownIt("commonmark").enable("table").render(to_markdown(result))
    assert f"<td>{reason}</td>" in re.sub("</?code>", "`", page)


def test_annotations_are_placed_from_the_repository_root(script, monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(script.parents[1]))
    finding = Finding("code", "100%\nsure", "", Location(str(script.with_name("a,b:c.py")), 3), "warning")
    assert to_github(replace(same(), findings=(finding,))).splitlines()[0] == (
        f"::warning file={script.parent.name}/a%2Cb%3Ac.py,line=3,title=samerun%3A code::100%25%0Asure"
    )


@pytest.mark.parametrize("number", [9, 10, 11, 300])
def test_annotations_keep_within_what_github_shows(number):
    note = Finding("code", "message", "do this", severity="note", evidence={"long": "🙂%" * 5000})
    log = to_github(replace(unproven(), findings=(note,) * number))
    messages = [unquote(line.split("::", 2)[2]) for line in log.splitlines() if line.startswith("::notice")]
    assert len(messages) == 10
    assert all(len(message.encode("utf-16-le")) <= 2 * 4096 for message in messages)
    assert messages[0].endswith("...\nfix: (untested) do this")
    assert (f"{number - 8} more" in log) == (number > 9)
    assert "::error title=samerun%3A unproven::" in to_github(unproven(), fails=True)


def test_explanations_are_fitted_to_the_terminal():
    text = (
        "Every epoch has one order, and more.\n\nWhy it matters: a\nb.\nUsual cause: c.\n\n    sampler.set_epoch(e)\n"
    )
    assert explained("order", text, 40) == (
        "order: Every epoch has one order, and\n  more.\n\n"
        "Why it matters: a b.\nUsual cause: c.\n\n    sampler.set_epoch(e)\n"
    )
    assert listed({"order": text, "a": "Short."}, 40).startswith(
        "order  Every epoch has one order, and\n       more.\na      Short.\n"
    )


def test_a_long_code_span_does_not_tie_the_words_behind_it():
    text = f"call `{'long, ' * 10}`, and then a few more words in `short code` too"
    assert wrap(text, 24)[-3:] == ["long, long, long, `, and", "then a few more words in", "`short code` too"]
