"""Start, bound and stop the user's commands."""

from samerun._driver.launch.attached import run_attached
from samerun._driver.launch.command import Command, parse_command, script_command
from samerun._driver.launch.launcher import Launcher
from samerun._driver.launch.placeholders import expand
from samerun._driver.launch.running import Running

__all__ = ["Command", "Launcher", "Running", "expand", "parse_command", "run_attached", "script_command"]
