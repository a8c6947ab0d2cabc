"""The `samerun` fixture. pytest loads this in every project that has samerun installed, so it imports little."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from samerun._driver.api import Checker


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("samerun").addoption(
        "--samerun-pin",
        action="store_true",
        help="write each pin that the `samerun` fixture is asked to check against, from the code as it is now",
    )


@pytest.fixture(scope="session")
def samerun(pytestconfig: pytest.Config) -> Iterator["Checker"]:
    """`check`, `assert_same` and `pin`, as in the samerun module, but importing torch once for the whole session."""
    from samerun._driver.api import Checker
    from samerun._driver.launch import Launcher

    with Launcher() as launcher:
        yield Checker(launcher, writes_pins=pytestconfig.getoption("--samerun-pin"))
