"""The arguments that say what to run as the reference and as the candidate."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter

from samerun._core.errors import SamerunError

if TYPE_CHECKING:
    from samerun._driver.launch import Command

# The script or command, with its own arguments: annotate a command's `*words` with this.
Words = Annotated[str, Parameter(show=False)]


WHAT_TO_RUN = Group("What to run", sort_key=0)


@Parameter(name="*", group=WHAT_TO_RUN)
@dataclass(frozen=True)
class Revisions:
    reference_rev: Annotated[
        str | None,
        Parameter(help="Run the reference at this git revision, in a scratch checkout. -n is then for both."),
    ] = None
    candidate_rev: Annotated[
        str | None, Parameter(help="And the candidate at this one. A side with none runs in the working tree.")
    ] = None

    @property
    def are_given(self) -> bool:
        return self.reference_rev is not None or self.candidate_rev is not None


@Parameter(name="*", group=WHAT_TO_RUN)
@dataclass(frozen=True)
class Sides:
    n: Annotated[
        int | None,
        Parameter(
            name="-n",
            help="Run the script on this many processes, against 1. "
            "In its arguments, {n} is the number of processes, as in {32/n} or {8*n}.",
        ),
    ] = None
    reference_n: Annotated[int | None, Parameter(help="Run the reference on this many processes, not 1.")] = None
    reference: Annotated[str | None, Parameter(help="The command that you trust, in quotes. No shell runs it.")] = None
    candidate: Annotated[str | None, Parameter(help="The command under test, in quotes.")] = None

    def commands(
        self, words: Sequence[str], seed: int | None = None, *, is_here: bool = True
    ) -> tuple["Command", "Command"]:
        """The reference and the candidate, from whichever of the two forms was given."""
        self._validate(words)
        from samerun._driver.launch import parse_command, script_command

        if self.reference is not None and self.candidate is not None:
            reference_n = self.reference_n or (1 if self.n else None)
            return (
                parse_command(self.reference, n=reference_n, seed=seed, is_here=is_here),
                parse_command(self.candidate, n=self.n, seed=seed, is_here=is_here),
            )
        assert self.n is not None
        return script_command(words, self.reference_n or 1, seed=seed), script_command(words, self.n, seed=seed)

    def at_revisions(self, words: Sequence[str]) -> tuple["Command", "Command"]:
        """Where the revisions are what differs, one script or command serves both sides, on as many processes."""
        if self.reference is not None or self.candidate is not None:
            return self.commands(words, is_here=False)
        example = "samerun check --reference-rev main train.py"
        processes = self.n if self.reference_n is None else self.reference_n
        return (
            one_command(words, processes, example, is_here=False),
            one_command(words, self.n, example, is_here=False),
        )

    def against_a_pin(self, words: Sequence[str]) -> "Command":
        if self.reference is not None or self.reference_n is not None:
            flag = "--reference-n" if self.reference is None else "--reference"
            raise SamerunError(f"the pin is the reference, so --against does not go with {flag}.")
        if self.candidate is None:
            return one_command(words, self.n, "samerun check --against recipe.pin train.py")
        if words:
            raise SamerunError(f"{words[0]!r} is left over. Put the whole command in quotes, or drop --candidate.")
        if self.n and "{n}" not in self.candidate:
            raise _starts_nothing("-n", "--candidate")
        from samerun._driver.launch import parse_command

        return parse_command(self.candidate, n=self.n)

    def _validate(self, words: Sequence[str]) -> None:
        for flag, processes in (("-n", self.n), ("--reference-n", self.reference_n)):
            if processes is not None and processes < 1:
                raise SamerunError(f"{flag} is a number of processes, 1 or more, not {processes}.")
        if self.reference is None and self.candidate is None:
            if not words:
                raise SamerunError("nothing to run. Give `-n N SCRIPT`, or `--reference CMD --candidate CMD`.")
            if self.n is None:
                raise SamerunError(
                    f"on how many processes? Put `-n N` before {words[0]!r}: all that follows the script is its own."
                )
        elif words:
            raise SamerunError(
                f"{words[0]!r} is left over. Put each command in quotes, as in "
                '`--reference "python train.py"`, or use `-n N SCRIPT` without --reference and --candidate.'
            )
        elif self.reference is None or self.candidate is None:
            missing = "--reference" if self.reference is None else "--candidate"
            raise SamerunError(f"{missing} is missing: --reference and --candidate go together.")
        elif self.reference_n and "{n}" not in self.reference:
            raise _starts_nothing("--reference-n", "--reference")
        elif self.n and "{n}" not in self.candidate:
            raise _starts_nothing("-n", "--candidate")


def one_command(words: Sequence[str], n: int | None, example: str, *, is_here: bool = True) -> "Command":
    """A script or `-m module` on `n` processes (1 if None), or a whole command, in words or in one pair of quotes."""
    if not words:
        raise SamerunError(f"nothing to run. Give a script or a command, as in `{example}`.")
    if n is not None and n < 1:
        raise SamerunError(f"-n is a number of processes, 1 or more, not {n}.")
    from samerun._driver.launch import parse_command, script_command

    if len(words) == 1 and " " in words[0] and not Path(words[0]).exists():
        if n is not None and "{n}" not in words[0]:
            raise _starts_nothing("-n", "a whole command")
        return parse_command(words[0], n=n, is_here=is_here)
    if n is not None or words[0].startswith("-m") or (words[0].endswith(".py") and "=" not in words[0]):
        return script_command(words, n or 1, is_here=is_here)
    return given_command(words, example, is_here=is_here)


def given_command(words: Sequence[str], example: str, *, is_here: bool = True) -> "Command":
    """The command after `--`. The user's shell has split it already, and its braces are its own."""
    if not words:
        raise SamerunError(f"nothing to run. Give the command after `--`, as in `{example}`.")
    from samerun._driver.launch import expand, parse_command

    def escaped(braces: re.Match[str]) -> str:
        doubled = "{" + braces[0] + "}"
        return doubled if expand(doubled) == braces[0] else braces[0]

    return parse_command(re.sub(r"(?<!\$)\{[^{}]*\}", escaped, shlex.join(words)), is_here=is_here)


def _starts_nothing(flag: str, side: str) -> SamerunError:
    return SamerunError(
        f"with {side}, {flag} starts no processes: it only gives {{n}} its value. Drop it, or put a launcher in the "
        'command, as in "torchrun --nproc-per-node {n} train.py".'
    )
