import itertools
import time

import pytest

from samerun._core.jobs import Job, Recording
from samerun._driver.launch import script_command


@pytest.fixture
def run_script(warm_launcher, tmp_path):
    """Runs to the end, recording into `record` if it is given, and returns the first rank's output."""
    numbers = itertools.count()

    def run(*args, n=1, record=None):
        job = Job(recording=Recording(str(record))) if record else Job()
        command = script_command(list(map(str, args)), n)
        running = warm_launcher.start(command, job, logs=tmp_path / f"logs-{next(numbers)}", cwd=tmp_path)
        while not running.done():
            time.sleep(0.05)
        assert running.exit_codes() == [0] * n, running.output(0)
        return running.output(0, 1000)

    return run
