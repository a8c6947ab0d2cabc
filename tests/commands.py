"""The shell commands that the manual and the examples show."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


def commands_in(file):
    text = file.read_text().replace("\\\n", " ")
    if file.suffix == ".py":
        return re.findall(r"^    (samerun .*)", text, flags=re.MULTILINE)
    blocks = re.findall(r"^```sh\n(.*?)^```", text, flags=re.MULTILINE | re.DOTALL)
    return [line for block in blocks for line in block.splitlines()]
