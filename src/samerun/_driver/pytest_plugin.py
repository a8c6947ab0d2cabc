"""The `samerun` fixture. pytest loads this in every project that has samerun installed, so it imports little."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from samerun._driver.api import Checker


@pytest.fixture(scope="session")
def samerun() -> Iterator["Checker"]:
    """`check` and `assert_same`, as in the samerun module, but importing torch once for the whole session."""
    from samerun._driver.api import Checker
    from samerun._driver.launch import Launcher

    with Launcher() as launcher:
        yield Checker(launcher)
