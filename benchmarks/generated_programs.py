"""Checks generated training programs, half of them with one injected fault. Usage: generated_programs.py [COUNT]"""

import collections
import contextlib
import os
import sys
import tempfile
from pathlib import Path

import common  # noqa: F401  (puts the tests' helpers on the path)
from replay.generated import generate
from verdicts import alarms

from samerun._driver import checking
from samerun._driver.launch import Launcher, script_command
from samerun._driver.settings import Settings

tally: collections.Counter[str] = collections.Counter()
with Launcher() as launcher, tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
    stack.callback(os.chdir, Path.cwd())
    os.chdir(folder)
    for seed in range(int(sys.argv[1]) if len(sys.argv) > 1 else 200):
        made = generate(seed, faulty=bool(seed % 2))
        Path("train.py").write_text(made.source)
        commands = [script_command(["train.py"], n) for n in (1, made.processes)]
        result = checking.check(*commands, Settings(), launcher=launcher)
        if made.code is None:
            outcome = f"correct: {'ACCUSED' if alarms(result) else result.verdict}"
        elif alarms(result):
            outcome = f"faulty: {'named' if alarms(result) == [made.code] else 'misnamed'}"
        else:
            outcome = f"faulty: {result.verdict}"
        tally[outcome] += 1
        if outcome not in ("correct: same", "faulty: named"):
            print(f"seed {seed}: {outcome}, {alarms(result)} for {made.code}; {result.checks[0].reason}", flush=True)
print(dict(sorted(tally.items())))
sys.exit(bool(tally["correct: ACCUSED"] or tally["faulty: same"]))
