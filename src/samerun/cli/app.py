"""The table of commands, and where samerun's arguments end and the user's command begins."""

import difflib
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import get_args

from cyclopts import App, CycloptsError, Parameter

import samerun
from samerun._core.errors import SamerunError
from samerun.cli.bisect import bisect
from samerun.cli.check import check
from samerun.cli.demo import demo
from samerun.cli.pin import pin
from samerun.cli.record import record
from samerun.cli.report import report
from samerun.cli.report_files import discard_earlier
from samerun.cli.rule import rule
from samerun.cli.run import run
from samerun.cli.trials import trials
from samerun.cli.why import why

# In the order that --help lists them. A command that takes `*words` gets the rest of the line untouched.
COMMANDS: tuple[Callable[..., int], ...] = (check, pin, bisect, record, report, run, trials, why, rule, demo)

_HELP = ("-h", "--help")


def dispatch(arguments: Sequence[str]) -> int:
    ours, _ = _split(_build_app(), list(arguments))
    if not set(_HELP).intersection(ours):
        discard_earlier(ours)
    return parse(arguments)() or 0


def parse(arguments: Sequence[str]) -> "partial[int | None]":
    """The command to call, with its arguments."""
    app = _build_app()
    name = arguments[0] if arguments and not arguments[0].startswith("-") else None
    names = [command.__name__ for command in COMMANDS]
    if name is not None and name not in names:
        close = difflib.get_close_matches(name, names, n=1)
        advice = f"Did you mean `{close[0]}`?" if close else f"The commands are: {', '.join(names)}."
        raise SamerunError(f"{name!r} is not a command. {advice}")
    if name is None and arguments and arguments[0] not in (*_HELP, "--version"):
        raise SamerunError(f"a command comes first, before {arguments[0]}. The commands are: {', '.join(names)}.")
    ours, theirs = _split(app, list(arguments))
    try:
        command, bound, _ = app.parse_args(ours, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        raise SamerunError(f"{str(error).rstrip()} See `samerun {name} --help`.") from None
    if command not in COMMANDS:
        return partial(command, *bound.args, **bound.kwargs)
    bound.apply_defaults()
    return partial(command, *bound.args, *theirs, **bound.kwargs)


def _build_app() -> App:
    app = App(
        name="samerun",
        help=samerun.__doc__,
        version=samerun.__version__,
        help_format="plaintext",
        default_parameter=Parameter(negative=(), show_default=False),
    )
    for position, command in enumerate(COMMANDS):
        usage = f"Usage: samerun {command.__name__} [OPTIONS] [--] PROGRAM [ARGS...]" if _takes_words(command) else None
        app.command(command, sort_key=position, usage=usage)
    return app


def _split(app: App, words: list[str]) -> tuple[list[str], list[str]]:
    """samerun's words, and the user's. The parser never sees theirs, so it cannot act on their `--help` or `-n`."""
    command = next((command for command in COMMANDS if words[:1] == [command.__name__]), None)
    if command is None or not _takes_words(command):
        return words, []
    with_value = {
        name
        for argument in app[words[0]].assemble_argument_collection()
        if not argument.children and bool not in (argument.hint, *get_args(argument.hint))
        for name in argument.names
    }
    position = 1
    while position < len(words):
        word = words[position]
        if word == "--":
            return words[:position], words[position + 1 :]
        if not word.startswith("-") or word.startswith("-m"):
            break
        position += 2 if word in with_value else 1
    return words[:position], words[position:]


def _takes_words(command: Callable[..., int]) -> bool:
    return inspect.getfullargspec(command).varargs is not None
