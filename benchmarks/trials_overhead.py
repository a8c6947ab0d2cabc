"""The wall time of a study, against that of making the same runs by hand.

The runs sleep, so that a busy machine affects only samerun's share. Each logs 1,000 lines and writes a CSV file.
Usage: python benchmarks/trials_overhead.py [--seconds 10]
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import random, sys, time
random.seed(0)
seconds, shift = map(float, sys.argv[1:])
level = random.random()
with open("log.csv", "w") as log:
    log.write("step,loss\\n")
    for step in range(1000):
        print(f"step {step} loss {random.random():.4f} lr 0.001")
        log.write(f"{step},{random.random()}\\n")
time.sleep(seconds)
print("accuracy:", level + shift + random.Random(level + shift).gauss(0, 0.1))
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    seconds = parser.parse_args().seconds
    sides = [[sys.executable, "train.py", str(seconds), shift] for shift in ("0", "1")]
    study = [sys.executable, "-m", "samerun", "trials", "--metric", "accuracy", "--jobs", "1", "--json", "study.json"]
    study += ["--reference", shlex.join(sides[0]), "--candidate", shlex.join(sides[1])]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)

        def timed(command: list[str]) -> float:
            started = time.monotonic()
            subprocess.run(command, cwd=folder, capture_output=True, check=False)
            return time.monotonic() - started

        whole = timed(study)
        seeds = json.loads(Path(folder, "study.json").read_text())["runs"]
        by_hand = sum(map(timed, sides * seeds))
    share = 1 - by_hand / whole
    print(f"{2 * seeds} runs of {seconds:g} s: {whole:.1f} s as a study, {by_hand:.1f} s by hand; own cost {share:.1%}")
    return 0 if share < 0.05 else 1


if __name__ == "__main__":
    sys.exit(main())
