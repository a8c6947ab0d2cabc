import math
import re
import shutil
from dataclasses import replace

import pytest
from report.results import different, pictures, same, saying

from samerun._driver.report.html.result import to_html

MARKUP = '</style></svg><script>document.title = 1</script><img src="x.png"> $\\bad$ {{ 7 * 7 }} " \x1b 損'
# What spills out of the page, or out of its picture, and the smallest text in a picture as it is shown.
LAYOUT = """() => {
    const texts = [...document.querySelectorAll("svg text")];
    const outside = (inner, outer) => inner.left < outer.left - 2 || inner.right > outer.right + 2;
    return {
        scrolls: document.documentElement.scrollWidth > innerWidth,
        clipped: texts
            .filter(text => outside(text.getBoundingClientRect(), text.closest("svg").getBoundingClientRect()))
            .map(text => text.textContent),
        smallest: Math.min(...texts.map(text => parseFloat(getComputedStyle(text).fontSize)
            * Math.hypot(text.getScreenCTM().a, text.getScreenCTM().b))),
    };
}"""


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, timeout=300_000)


@pytest.fixture
def open_page(browser, tmp_path):
    """Show a result on an offline phone, and fail if the page asks for anything or logs an error."""
    page = browser.new_page(viewport={"width": 360, "height": 700}, offline=True)
    page.set_default_timeout(300_000)
    file = tmp_path / "report.html"
    problems = []
    page.on("request", lambda request: request.url.startswith((file.as_uri(), "data:")) or problems.append(request.url))
    page.on("console", lambda message: problems.append(message.text))

    def show(result):
        file.write_text(to_html(result), encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield show
    page.close()
    assert problems == []


def with_evidence(result, *evidence):
    return replace(result, findings=tuple(replace(result.findings[0], evidence=item) for item in evidence))


def brightness(page, selector, name):
    colour = page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{name}")
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3


def test_the_page_reads_on_a_phone_in_both_themes(script, open_page):
    page = open_page(replace(different(script), proof=pictures()))
    assert page.inner_text("body").startswith("samerun: different\n\n2 errors, 1 warning, 1 accepted finding")
    assert page.locator("mark").first.inner_text() == "dropout(x)"
    assert page.locator("figcaption strong").all_inner_texts() == [
        "Random numbers by rank.",
        "Samples by rank.",
        "Order of samples.",
        "Learning rate against samples.",
        "Gradient norm against samples.",
        "Error by layer.",
    ]
    assert page.locator(".coverage .unverified th").all_inner_texts() == ["optimizer, evaluation"]
    assert page.locator(".first-steps td").all_inner_texts()[:4] == ["1.0986", "2.1972", "0.50000", "1.0000"]
    assert page.locator(".first-steps").evaluate("figure => figure.scrollWidth <= figure.clientWidth")
    layout = page.evaluate(LAYOUT)
    assert (layout["scrolls"], layout["clipped"]) == (False, [])
    assert layout["smallest"] >= 9.5
    for scheme, sign in (("light", 1), ("dark", -1)):
        page.emulate_media(color_scheme=scheme)
        background = brightness(page, "body", "backgroundColor")
        for selector, name in (("h1", "color"), ("h2", "color"), ("svg text", "fill"), ("svg text >> nth=-1", "fill")):
            assert sign * (background - brightness(page, selector, name)) > 120


def test_users_text_stays_text(script, open_page):
    script.write_text(MARKUP, encoding="utf-8")
    page = open_page(saying(MARKUP + "x" * 200 + "</text><img>", script))
    assert page.title() == "samerun: different"
    assert page.locator("script, img").count() == 0
    assert page.inner_text("mark") == MARKUP.replace("\x1b", "\\x1b")
    assert any(text.endswith("</text><img>") for text in page.locator("svg text").all_text_contents())
    assert not page.evaluate(LAYOUT)["scrolls"]


def test_pictures_say_what_the_evidence_holds(script):
    layers = [{"name": f"block{index}.", "error": 1e-7, "floor": 1e-7, "tolerance": 1e-5} for index in range(100)]
    for index in range(40, 100):
        layers[index]["error"] = index * 1e-4
    layers[70]["error"] = math.nan
    evidence = {"samples_by_rank": {"ranks": [0, 1], "rows": [[0, 0, 1, 2], [2, 3]], "total": 9}, "layers": layers}
    page = to_html(with_evidence(different(script), evidence))
    assert "4 samples, of 9 in all. 1 of them went to more than one rank" in page
    assert "Beyond the tolerance: 60 of 100" in page
    assert re.findall(r">block(\d+)\.", page) == ["40", "70", *map(str, range(88, 100))]
    assert "block70. (not finite)" in page


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
def test_empty_and_degenerate_evidence(script):
    empty = {
        "draws": {"ranks": [0], "rows": [[]]},
        "samples_by_rank": {"ranks": [], "rows": [], "total": 0},
        "orders": {"reference": [], "candidate": [[]]},
        "curves": [{"title": "loss", "x": "samples", "series": {"reference": []}}],
        "layers": [],
    }
    other_meanings = {"draws": 3, "layers": ["fc1"], "orders": "one order"}
    assert "<svg" not in to_html(with_evidence(different(script), empty, other_meanings))
    odd = {
        "draws": {"ranks": [0], "rows": [[math.nan]]},
        "curves": [{"title": "loss", "x": "samples", "series": {"a": [[0, 0]], "_b": [[0, None], [1, math.inf]]}}],
        "layers": [{"name": "fc", "error": 0, "floor": 0, "tolerance": 0}],
    }
    assert to_html(replace(same(), proof=odd)).count("<svg") == 3


def test_a_page_for_64_ranks_is_small(script):
    evidence = pictures(ranks=64)
    noisy = {f"rank {rank}": [[x, math.sin(x * x + rank)] for x in range(2000)] for rank in range(64)}
    evidence["curves"].append({"title": "gradient norm", "x": "samples", "series": noisy})
    page = to_html(with_evidence(different(script), evidence))
    assert page.count("<svg") == 7
    assert len(page.encode()) < 400_000

    crowded = to_html(with_evidence(different(script), *[{"samples_by_rank": evidence["samples_by_rank"]}] * 60))
    assert len(crowded.encode()) < 2_000_000
    assert "Some pictures were left out" in crowded
