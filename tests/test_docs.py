import re
import shlex

import pytest
from commands import EXAMPLES, PAGES, ROOT, commands_in

from samerun._driver.rules import explanations
from samerun._driver.rules.__main__ import reference
from samerun.cli.app import COMMANDS, parse


def test_the_rule_reference_is_up_to_date():
    assert (ROOT / "docs/reference/rules.md").read_text() == reference(), "run `make docs`"


@pytest.mark.parametrize("code", explanations())
def test_each_rule_explains_itself_and_its_look_alikes(code):
    assert "Why it matters:" in explanations()[code]
    assert "Not reported:" in explanations()[code]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("line", [c for page in PAGES + EXAMPLES for c in commands_in(page) if c.startswith("samerun")])
def test_a_command_that_is_shown_parses(line):
    """`make test-manual` runs them, which takes minutes."""
    assert parse(shlex.split(line.partition(" > ")[0], comments=True)[1:]).func in COMMANDS
