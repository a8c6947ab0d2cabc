"""driver.py ARGV PROCESSES JOB LOGS: be samerun's own process for one run, and print how each process ended."""

import json
import sys
import time
from pathlib import Path

from samerun._core.jobs import VARIABLE, job_in
from samerun._driver.launch import Command, Launcher, overlays

argv, processes = map(json.loads, sys.argv[1:3])
job = job_in({VARIABLE: sys.argv[3]})
with Launcher() as launcher:
    running = launcher.start(Command(tuple(argv), {}, processes), job, logs=Path(sys.argv[4]))
    while not running.done():
        time.sleep(0.02)
    print(json.dumps([(code, running.output(index)) for index, code in enumerate(running.exit_codes())]))
overlays.settle(Path(job.sandbox.overlay))
