"""Prints the rule reference, docs/reference/rules.md, from the rules' own docstrings."""

import re

from samerun._driver.rules import explanations

_HEAD = """# Finding codes

Generated from the rules by `make docs`; `samerun rule CODE` prints the same text. Root causes come first, as they do
in a report. A released code keeps its meaning.
"""


def reference() -> str:
    sections = [_HEAD]
    for code, text in explanations().items():
        summary, _, rest = text.partition("\n\n")
        points = re.sub(r"^([A-Z][a-z ]+):", r"- **\1:**", rest, flags=re.MULTILINE)
        sections.append(f"## {code}\n\n{summary}\n\n{points}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(reference(), end="")
