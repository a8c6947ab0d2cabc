"""`samerun rule`."""

import shutil
import sys
from typing import Annotated

from cyclopts import Parameter

from samerun._driver.settings import require_known_code
from samerun.cli.streams import write


def rule(code: Annotated[str | None, Parameter(help="A finding's code. Without one, list all.")] = None, /) -> int:
    """Say what a finding means, and how to fix it."""
    from samerun._driver.report.explanations import explained, listed
    from samerun._driver.rules import explanations

    width = shutil.get_terminal_size().columns
    if code is None:
        write(sys.stdout, listed(explanations(), width))
    else:
        require_known_code(code)
        write(sys.stdout, explained(code, explanations()[code], width))
    return 0
