"""driver.py ARGV PROCESSES JOB LOGS: be samerun's own process for one run, and print how each process ended."""

import json
import sys
import time
from pathlib import Path

from samerun import sandbox
from samerun.launch import Command, Launcher

argv, processes, job = map(json.loads, sys.argv[1:4])
with Launcher() as launcher:
    running = launcher.start(Command(tuple(argv), {}, processes), job, logs=Path(sys.argv[4]))
    while not running.done():
        time.sleep(0.02)
    print(json.dumps([(code, running.output(index)) for index, code in enumerate(running.exit_codes())]))
sandbox.settle(Path(job["samerun.sandbox"]["overlay"]))
