import dataclasses
import itertools
import json
import textwrap
import time

import pytest

from samerun._core.jobs import Job, Remedies
from samerun._core.remedies import read_notes
from samerun._driver.fix import remedy_plans
from samerun._driver.launch import script_command


@pytest.fixture
def train(warm_launcher, tmp_path, monkeypatch):
    """Runs a script to its end under the job of `run --fix`. Returns what each rank reports, and the notes."""
    monkeypatch.chdir(tmp_path)
    numbers = itertools.count()

    def run(source, *args, n=2, cured=True, job=None, like=None, plan=None):
        plan = remedy_plans.load(like / "remedies.json") if like else plan or Remedies()
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        logs = tmp_path / f"logs-{next(numbers)}"
        (logs / "notes").mkdir(parents=True)
        remedies = Job(remedies=dataclasses.replace(plan, notes=str(logs / "notes")) if cured else None)
        running = warm_launcher.start(script_command(["train.py", *args], n), remedies | (job or Job()), logs=logs)
        deadline = time.monotonic() + 600
        while not running.done() and not any(running.exit_codes()) and time.monotonic() < deadline:
            time.sleep(0.02)
        outputs = [running.output(rank) for rank in range(n)]
        codes = running.exit_codes()
        running.stop()
        assert codes == [0] * n, "\n".join(outputs)
        results = [next(line for line in text.splitlines() if line.startswith("RESULT ")) for text in outputs]
        return [json.loads(line.removeprefix("RESULT ")) for line in results], "\n".join(read_notes(logs / "notes"))

    return run
