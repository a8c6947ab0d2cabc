"""The commands' work: launch, record, rules and replay, in that order."""

from samerun._driver.checking.checks import check
from samerun._driver.checking.pinning import pin
from samerun._driver.checking.records import record, report
from samerun._driver.fix.curing import run_fixed

__all__ = ["check", "pin", "record", "report", "run_fixed"]
