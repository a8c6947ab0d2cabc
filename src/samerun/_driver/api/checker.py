"""From Python arguments to a check, and to a report that shows itself in a terminal or a notebook."""

import contextlib
import dataclasses
import html
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun._driver import checking
from samerun._driver.api.cells import Cells
from samerun._driver.api.shipping import function_command
from samerun._driver.bisecting.revisions import check_revisions
from samerun._driver.launch import Command, Launcher, parse_command, script_command
from samerun._driver.report.terminal import to_text
from samerun._driver.report.wording import conclusion
from samerun._driver.settings import Settings, load_settings

# Where a viewer strips the handler, the frame keeps a fixed height, and scrolls.
_FRAME = (
    '<iframe title="samerun report" sandbox="allow-same-origin" srcdoc="{page}" '
    'style="width: 100%; height: 36rem; border: 0; resize: vertical" '
    "onload=\"this.style.height = (this.contentDocument.documentElement.scrollHeight || 576) + 'px'\"></iframe>"
)

Function = Callable[..., object]
File = str | os.PathLike[str]
Target = File | Function


class Report(Result):
    """What `check` found. `verdict` is "same", "different" or "unproven"; `findings` and `coverage` say why."""

    def __repr__(self) -> str:
        return to_text(self).rstrip()

    def to_json(self) -> str:
        """What `--json` writes."""
        from samerun._driver.report.json import to_json

        return to_json(self)

    def to_html(self) -> str:
        """What `--html` writes."""
        from samerun._driver.report.html.result import to_html

        return to_html(self)

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles and the notebook's leave each other alone."""
        # Such a frame resolves links against the notebook's address.
        page = self.to_html().replace('href="#finding-', 'href="about:srcdoc#finding-')
        return _FRAME.format(page=html.escape(page))


class Checker:
    """Checks that share a `launcher` import torch once between them."""

    def __init__(self, launcher: Launcher | None = None, writes_pins: bool = False) -> None:
        self._launcher = launcher
        self._written: set[Path] | None = set() if writes_pins else None

    def check(
        self,
        target: Target | None = None,
        args: Sequence[object] = (),
        *,
        n: int | None = None,
        reference_n: int | None = None,
        reference: str | Function | None = None,
        candidate: str | Function | None = None,
        reference_rev: str | None = None,
        candidate_rev: str | None = None,
        against: File | None = None,
        **settings: Any,
    ) -> Report:
        """Run a script or a function on two setups, and name why they train differently.

        `target` runs with `args` on `n` processes (2 by default) and on `reference_n` (1), as under torchrun.
        In its place, `reference` and `candidate` are each a command or a function, run once.
        A side with a git revision, `reference_rev` or `candidate_rev`, runs in a scratch checkout of it. `n` is then
        for both sides, and 1 by default.
        With `against`, that file from `pin` is the reference, and `n` is 1 by default.
        `settings` are those of the settings file, and override it. Raises SamerunError if it could not run.
        """
        __tracebackhide__ = True
        chosen = load_settings(Path.cwd(), **settings)
        if against is not None:
            if (reference, reference_n, reference_rev, candidate_rev) != (None,) * 4:
                raise SamerunError("With `against`, the pin is the reference, and the candidate is the working tree.")
            return self._against(_path(against), target, args, n, candidate, chosen)
        _require_one_form(target, args, n, reference_n, reference, candidate)
        revisions = reference_rev, candidate_rev
        is_here = revisions == (None, None)
        if not is_here and any(map(callable, (target, reference, candidate))):
            raise SamerunError("A function is sent as it is now, so it has no revisions. Give a script or commands.")
        counts = (reference_n or 1, n or 2) if is_here else (reference_n or n or 1, n or 1)
        run: Callable[..., Result] = checking.check if is_here else partial(check_revisions, revisions)
        with _cells(chosen) as cells:
            if target is not None:
                commands = _on_ranks(target, args, counts, cells, is_here)
            else:
                commands = [_whole(side, cells, is_here) for side in (reference, candidate) if side is not None]
            return Report(**vars(cells.located(run(commands[0], commands[1], chosen, launcher=self._launcher))))

    def pin(
        self,
        file: File,
        target: Target | None = None,
        args: Sequence[object] = (),
        *,
        n: int | None = None,
        reference: str | Function | None = None,
        **settings: Any,
    ) -> Report:
        """Keep how a recipe trains in `file`, for `check(..., against=file)`, and give the report of that check.

        `target` runs with `args` on `n` processes (1 by default). In its place, `reference` is a command or a function.
        """
        __tracebackhide__ = True
        chosen = load_settings(Path.cwd(), **settings)
        with _cells(chosen) as cells:
            command = _one(target, args, n, "reference", reference, cells)
            return Report(**vars(cells.located(checking.pin(command, _path(file), chosen, launcher=self._launcher))))

    def _against(
        self, file: Path, target: Target | None, args: Sequence[object], n: int | None, whole: Any, settings: Settings
    ) -> Report:
        __tracebackhide__ = True
        with _cells(settings) as cells:
            command = _one(target, args, n, "candidate", whole, cells)
            # Several tests may check against one pin, and the first says what it is of.
            if self._written is not None and file.resolve() not in self._written:
                checking.pin(command, file, settings, launcher=self._launcher)
                self._written.add(file.resolve())
            return Report(**vars(cells.located(checking.check(file, command, settings, launcher=self._launcher))))

    def assert_same(
        self, target: Target | None = None, args: Sequence[object] = (), *, require_proof: bool = True, **options: Any
    ) -> Report:
        """As `check`, but raise AssertionError, with the report as its message, unless the verdict is "same".

        With `require_proof=False`, "unproven" passes too.
        """
        __tracebackhide__ = True
        report = self.check(target, args, require_proof=require_proof, **options)
        if report.verdict == "different" or (report.verdict == "unproven" and require_proof):
            codes = dict.fromkeys(finding.code for finding in report.findings if finding.severity != "note")
            raise AssertionError(f"{report.verdict}: {', '.join(codes) or conclusion(report)}\n\n{report}")
        return report


def _require_one_form(target: object, args: object, n: object, reference_n: object, *sides: object) -> None:
    for name, count in (("n", n), ("reference_n", reference_n)):
        if count is not None and (type(count) is not int or count < 1):
            raise SamerunError(f"`{name}` is a number of processes, 1 or more, not {count!r}.")
    if not isinstance(args, list | tuple):
        raise SamerunError(f"`args` is a list or tuple of arguments, not {args!r}.")
    given = [side is not None for side in sides]
    if not (all(given) if target is None else not any(given)):
        raise SamerunError("Give either a script or a function, or both `reference` and `candidate`.")
    if target is None and (args or n or reference_n):
        raise SamerunError("`reference` and `candidate` run as they are, so they take no `args`, `n` or `reference_n`.")


def _one(target: Target | None, args: Sequence[object], n: int | None, name: str, whole: Any, cells: Cells) -> Command:
    """Of a pin, or the one side that is checked against it."""
    if (target is None) == (whole is None):
        raise SamerunError(f"Give either a script or a function, or `{name}`.")
    if target is None and (args or n):
        raise SamerunError(f"`{name}` runs as it is, so it takes no `args` or `n`.")
    if target is None:
        return _whole(whole, cells, True)
    _require_one_form(target, args, n, None)
    return _on_ranks(target, args, [n or 1], cells, True)[0]


def _path(file: object) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise SamerunError(f"A pin is named by its file's path, not by a {type(file).__name__}.")
    return Path(file)


@contextlib.contextmanager
def _cells(settings: Settings) -> Iterator[Cells]:
    __tracebackhide__ = True
    with _scratch(settings) as name:
        cells = Cells(Path(name))
        try:
            yield cells
        except SamerunError as error:
            raise SamerunError(cells.renamed(str(error))) from None


def _scratch(settings: Settings) -> "tempfile.TemporaryDirectory[str]":
    try:
        return tempfile.TemporaryDirectory(prefix="samerun-", dir=settings.scratch)
    except OSError as error:
        raise SamerunError(
            f"Cannot make a scratch folder in {Path(error.filename).parent}: {error.strerror}."
        ) from None


def _on_ranks(
    target: Target, args: Sequence[object], counts: Sequence[int], cells: Cells, is_here: bool
) -> list[Command]:
    if callable(target):
        command = function_command(target, args, cells)
        return [dataclasses.replace(command, processes=count) for count in counts]
    if not isinstance(target, str | os.PathLike):
        raise SamerunError(
            f"Expected a script's path or a function, not a {type(target).__name__}. Pass `train`, not `train()`."
        )
    words = target.split(maxsplit=1) if isinstance(target, str) and target.startswith("-m ") else [os.fspath(target)]
    return [script_command([*words, *map(str, args)], count, is_here=is_here) for count in counts]


def _whole(side: str | Function, cells: Cells, is_here: bool) -> Command:
    if callable(side):
        return function_command(side, (), cells)
    if not isinstance(side, str):
        raise SamerunError(f'`reference` and `candidate` are commands, such as "python a.py", or functions: {side!r}.')
    return parse_command(side, is_here=is_here)
