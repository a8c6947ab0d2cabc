"""Every piece of code that a fix prints is in a script beside this file, which runs it and checks its effect."""

import ast
import re
import time
from pathlib import Path

import pytest

from samerun._core.jobs import Job
from samerun._driver import rules
from samerun._driver.launch import script_command

HERE = Path(__file__).parent
# `advice` takes each framework's words under its name. XLA's are run by tests/xla.
SCRIPTS = {name: HERE / f"on_{name}.py" for name in ("torch", "accelerate", "trainer", "lightning", "xla")}


def printed_code():
    for file in sorted(Path(rules.__file__).parent.glob("*.py")):
        tree = ast.parse(file.read_text())
        skipped = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        skipped |= {id(part) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
        keywords = (node for node in ast.walk(tree) if isinstance(node, ast.keyword) and node.arg in SCRIPTS)
        framework = {id(node): keyword.arg for keyword in keywords for node in ast.walk(keyword)}
        for node in ast.walk(tree):
            if id(node) not in skipped and isinstance(node, ast.Constant | ast.JoinedStr):
                parts = node.values if isinstance(node, ast.JoinedStr) else [node]
                text = "".join(str(part.value) if isinstance(part, ast.Constant) else "…" for part in parts)
                for code in re.findall(r"`([^`]+)`", text):
                    if re.search(r"[(=\[]", code) and not code.startswith("#"):
                        yield code, framework.get(id(node))


def is_in(code, script):
    pattern = ".*".join(re.escape("".join(piece.split())) for piece in re.split(r"…|\.{3}", code))
    return bool(re.search(pattern, "".join(script.read_text().split())))


def test_every_snippet_is_run_on_the_framework_that_it_names():
    snippets = set(printed_code())
    assert len(snippets) > 40
    scripts = {code: [SCRIPTS[framework]] if framework else SCRIPTS.values() for code, framework in snippets}
    assert not [code for code, files in scripts.items() if not any(is_in(code, file) for file in files)]


@pytest.mark.parametrize("framework", ["torch", "accelerate", "trainer", "lightning"])
def test_the_snippets_do_what_they_claim(framework, warm_launcher, tmp_path):
    command = script_command([str(SCRIPTS[framework])], 2)
    running = warm_launcher.start(command, Job(keeps_process_groups=True), logs=tmp_path, cwd=tmp_path)
    deadline = time.monotonic() + 300
    while not (running.done() or any(running.exit_codes())) and time.monotonic() < deadline:
        time.sleep(0.05)
    codes = running.exit_codes()
    running.stop()
    assert codes == [0, 0], running.output(0) + running.output(1)
