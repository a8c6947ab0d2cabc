import io
import json
import shutil

import pytest

from samerun._driver.report.study import to_json, to_markdown, to_terminal
from samerun._driver.report.study_page import to_html
from samerun._driver.trials.curves import align
from samerun._driver.trials.judge import judge
from samerun._driver.trials.metrics import Point
from samerun._driver.trials.outcome import Outcome
from samerun._driver.trials.study import Study

HOSTILE = "<img src=x onerror=alert(1)> [red]$x^$ | \x1b[2J"


def study(shift, seeds=7, margin=0.02, name="accuracy"):
    def run(seed, value):
        return Outcome(seed, "ok", value, curve=tuple(Point(value * e / 3, epoch=e) for e in (1, 2, 3)))

    pairs = [(run(i, 0.8 + i / 100), run(i, 0.8 + i / 100 + shift + i % 3 / 1000)) for i in range(seeds)]
    pairs.append((Outcome(name, "nan"), Outcome(name, "crashed", detail=f"it exited with 1:\n{name}")))
    return Study(name, (f"python {name}", "b"), tuple(pairs), judge(pairs, margin))


@pytest.mark.parametrize(
    ("result", "verdict"),
    [(study(-0.1), "different"), (study(0), "equivalent"), (study(0, 1), "undecided"), (study(0, 0), "undecided")],
)
def test_every_format_gives_the_verdict(result, verdict):
    assert f"\n{verdict}: " in to_terminal(result, io.StringIO())
    assert to_markdown(result).startswith(f"## samerun: {verdict}\n")
    assert json.loads(to_json(result), parse_constant=pytest.fail)["verdict"] == verdict


def test_users_text_stays_text():
    result = study(-0.1, name=HOSTILE)
    printed = to_terminal(result, io.StringIO())
    assert ("\x1b" in printed, "[red]" in printed) == (False, True)
    row = next(line for line in to_markdown(result).splitlines() if line.endswith("| crashed |  |"))
    assert r"\<img" in row
    assert row.replace(r"\|", "").count("|") == 5


def test_the_page_in_a_browser(tmp_path):
    if (program := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    result = study(-0.1, name=HOSTILE)
    (tmp_path / "a.html").write_text(to_html(result, align(result.pairs)))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, timeout=300_000)
        page = browser.new_page(viewport={"width": 360, "height": 700}, offline=True)
        page.set_default_timeout(300_000)
        page.goto((tmp_path / "a.html").as_uri())
        assert [page.locator(part).count() for part in ("svg", "img", "tr")] == [3, 0, 10]
        assert "<img src=x" in page.inner_text(".conclusion")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
