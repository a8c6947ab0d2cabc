import textwrap
import time

import psutil
import pytest

from samerun._core.jobs import Job
from samerun._driver.launch import Launcher


@pytest.fixture(scope="package")
def launcher():
    with Launcher() as launcher:
        yield launcher


@pytest.fixture
def write(tmp_path):
    def write(name, source):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return str(path)

    return write


@pytest.fixture
def until():
    def until(condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return until


@pytest.fixture
def alive():
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return alive


@pytest.fixture
def run(launcher, until, tmp_path_factory):
    def run(command, job=None, through=launcher, **options):
        running = through.start(command, job or Job(), logs=tmp_path_factory.mktemp("logs"), **options)
        until(running.done)
        return running

    return run
