"""`check` for Python code, tests and notebooks. `samerun` exports what is public."""

from samerun._driver.api.checker import Checker, Report

__all__ = ["Checker", "Report", "assert_same", "check", "pin"]

check = Checker().check
assert_same = Checker().assert_same
pin = Checker().pin
