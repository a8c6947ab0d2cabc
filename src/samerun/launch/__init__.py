"""Start, bound and stop the user's commands. This never imports torch into samerun's own process.

Warm parents import this package in the user's interpreter, so importing it needs only the standard library.
"""

from samerun.launch.attached import run_attached
from samerun.launch.command import Command, parse_command, script_command
from samerun.launch.launcher import Launcher
from samerun.launch.placeholders import expand
from samerun.launch.running import Running

__all__ = ["Command", "Launcher", "Running", "expand", "parse_command", "run_attached", "script_command"]
