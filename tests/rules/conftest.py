import pytest
from programs import program


@pytest.fixture
def observe(check_script):
    """Checks the standard program with some parts replaced, without the replay."""
    return lambda n=2, **parts: check_script(program(**parts), n=n, replay=False)


@pytest.fixture
def prove(check_script):
    return lambda n=2, **parts: check_script(program(**parts), n=n)
