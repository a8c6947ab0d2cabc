"""`bisect`: check the ends, halve the history between them, and check the last pair."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun._driver import rules
from samerun._driver.accepting import apply_accepted
from samerun._driver.bisecting.bench import Bench
from samerun._driver.bisecting.journal import Changed, Entry, Journal
from samerun._driver.bisecting.outcome import Bisection, Step
from samerun._driver.bisecting.releases import Releases
from samerun._driver.bisecting.revisions import Revisions
from samerun._driver.bisecting.search import Search
from samerun._driver.bisecting.versions import Source, Version, scratch_folder
from samerun._driver.launch import Command, Launcher
from samerun._driver.launch.workspace import Progress
from samerun._driver.settings import Settings
from samerun._driver.text import count
from samerun._driver.trials.fingerprints import state

_EXCEPTION = re.compile(r"^(?:\[\w+\]: ?)*([\w.]*(?:Error|Exception)\b.*)", re.MULTILINE)
_LONGEST_REASON = 400


@dataclass(frozen=True)
class Listener:
    progress: Progress = lambda text, share: None
    # Each check as it ends, with its number; and a sentence on resuming.
    checked: Callable[[int, Step], None] = lambda number, step: None
    say: Callable[[str], None] = lambda text: None


def bisect(
    command: Command,
    good: str,
    bad: str | None,
    settings: Settings,
    listener: Listener | None = None,
    launcher: Launcher | None = None,
    *,
    package: str | None = None,
) -> Bisection:
    """Over the releases of `package`, or else over git revisions. With no `bad`, up to what the user has now."""
    listener = listener or Listener()
    source: Source = Revisions() if package is None else Releases(package, command, listener.progress)
    ends = source.named(good), source.current() if bad is None else source.named(bad)
    if ends[0] == ends[1]:
        raise SamerunError(f"The two ends do not differ: both are {ends[0]}.")
    if (base := source.ancestor(*ends)) is None:
        raise SamerunError(
            f"{ends[0].name} and {ends[1].name} have no history in common. `samerun check` compares them."
        )
    settings = dataclasses.replace(settings, fix=False, diff=False, try_fixes=False, repro=None, keep=None)
    templates = [state(str(template)).digest for template in settings.templates]
    asked = str(command), command.processes, command.n, str(Path.cwd()), [end.id for end in ends], source.identity()
    journal = Journal([asked, dataclasses.replace(settings, scratch=None), templates])
    is_finished = False
    try:
        if journal.dropped_for:
            listener.say(f"starting again, since {journal.dropped_for} has changed after the earlier attempt")
        elif len(journal):
            listener.say(f"resuming, with {count(len(journal), 'check')} already made")
        with scratch_folder(settings) as scratch, contextlib.ExitStack() as stack:
            journal.note_scratch(scratch)
            bench = Bench(source, command, settings, journal, launcher or stack.enter_context(Launcher()), scratch)
            found = _Hunt(source, bench, listener, *ends).run(base)
        is_finished = True
    except KeyboardInterrupt:
        if len(journal):
            listener.say(f"{count(len(journal), 'check')} kept. The same command goes on from there")
        raise
    except SamerunError:
        is_finished = True
        raise
    finally:
        journal.close(is_finished=is_finished)
    return found


@dataclass(frozen=True)
class _Span:
    """The change lies after `old`, up to `new`. `reference` trains as the good end does, and `other` does not."""

    old: Version
    new: Version
    is_repair: bool
    reference: Version
    other: Version


class _Hunt:
    def __init__(self, source: Source, bench: Bench, listener: Listener, good: Version, bad: Version) -> None:
        self._source, self._bench, self._listener, self._good, self._bad = source, bench, listener, good, bad
        self._steps: dict[tuple[Version, Version], Step] = {}
        self._entries: dict[tuple[Version, Version], Entry] = {}
        self._notices = source.notices(good, bad)
        # The codes by which the two ends differ.
        self._sought: list[str] = []

    def run(self, base: Version) -> Bisection:
        self._require_a_difference()
        span = self._span_from(base)
        while True:
            suspects, before, nearest = self._narrow(span)
            if len(suspects) > 1 or not (inner := self._branch_behind(suspects[0], span)):
                break
            self._notices.append(f"The change was made on a branch, which {suspects[0]} merged.")
            span = inner
        pair = self._last_pair(span, before, suspects[-1], nearest)
        self._require_repeatable(span.reference)
        result = self._result(*pair)
        if further := [code for code in self._sought if code not in _alarms(result)]:
            self._notices.append(
                f"The two ends also differ by {', '.join(further)}, which this pair does not show. Another change may "
                f"lie between this one and {self._bad.name}."
            )
        if standing := self._entries[pair].standing:
            self._notices.append(f"{pair[0].name} has {', '.join(standing)} by itself, so that was taken as accepted.")
        ends, steps = (self._good, self._bad), tuple(self._steps.values())
        about = self._source.noun, self._source.package
        return Bisection(*about, *ends, tuple(suspects), span.is_repair, pair, result, steps, tuple(self._notices))

    def _require_a_difference(self) -> None:
        ends = self._good, self._bad
        step = self._ask(*ends, may_skip=False)
        entry, names = self._entries[ends], f"{self._good.name} and {self._bad.name}"
        if step.differs:
            self._sought = _alarms(self._result(*ends))
        elif not entry.used_the_versions:
            raise SamerunError(
                f"The command does not import {self._source.package}, or takes it from a folder of its own, so "
                f"{names} cannot be told apart by it."
            )
        elif step.answer == "same":
            raise SamerunError(f"The two ends do not differ: {names} were proved to train the same.")
        else:
            standing = f" {self._good.name} has {', '.join(entry.standing)} by itself." * bool(entry.standing)
            raise SamerunError(
                f"The two ends do not differ in what could be compared: {names} are unproven ({step.detail}).{standing}"
            )

    def _span_from(self, base: Version) -> _Span:
        good, bad = self._good, self._bad
        if base in (good, bad):
            return _Span(base, bad if base == good else good, base == bad, good, bad)
        step = self._ask(good, base)
        if step.differs is None:
            raise SamerunError(
                f"{good.name} and {bad.name} are on two branches, and {base.name}, where they part, gives no answer: "
                f"{step.detail}. Give two ends on one branch."
            )
        if step.differs:
            self._notices.append(
                f"The ends are on two branches, which part at {base.name}. That already trains differently from "
                f"{good.name}, so the change was sought on {good.name}'s branch."
            )
        return _Span(base, good, True, good, base) if step.differs else _Span(base, bad, False, good, bad)

    def _narrow(self, span: _Span) -> tuple[list[Version], Version, Version]:
        """The suspects, the version before them, and the nearest that was seen to differ from the reference."""
        history = self._source.history(span.old, span.new)
        search = Search(history)
        latest = {False: span.reference, True: span.other}
        while (version := search.next()) is not None:
            self._bench.keep_only({span.reference, *latest.values()})
            left = count(len(search.suspects), self._source.noun)
            differs = self._ask(span.reference, version, f", {left} left").differs
            search.tell(version, None if differs is None else differs != span.is_repair)
            if differs is not None:
                latest[differs] = version
        suspects = search.suspects
        return suspects, history[suspects[0]][0], latest[True]

    def _branch_behind(self, merge: Version, span: _Span) -> _Span | None:
        """A branch that began before `span` is compared with its own start."""
        for tip in self._source.parents(merge):
            start = self._source.ancestor(span.old, tip)
            if start is not None and start not in (span.old, tip):
                pair = (tip, start) if span.is_repair else (start, tip)
                differs = self._ask(*pair).differs
                if differs and set(_alarms(self._result(*pair))) & set(self._sought):
                    return _Span(start, tip, span.is_repair, *pair)
                if differs is None:
                    self._notices.append(f"The branch that ends in {tip.name} gave no answer, so it was not searched.")
        return None

    def _last_pair(self, span: _Span, before: Version, after: Version, nearest: Version) -> tuple[Version, Version]:
        pair = (after, before) if span.is_repair else (before, after)
        step = self._ask(*pair)
        if step.differs:
            return pair
        why = "are too near to tell apart, so the gap may have grown in several steps"
        self._notices.append(
            f"{before.name} and {after.name} {'gave no answer' if step.differs is None else why}. The report is of "
            f"{span.reference.name} against {nearest.name}."
        )
        return span.reference, nearest

    def _require_repeatable(self, reference: Version) -> None:
        """If all that was tried has differed, then perhaps any run would, and the nearest version gets the blame."""
        if any(step.differs is False for step in self._steps.values() if step.reference == reference):
            return
        step = self._ask(reference, reference)
        if step.differs and set(_alarms(self._result(reference, reference))) & set(self._sought):
            raise SamerunError(
                f"{reference.name} trains differently from itself ({step.detail}), so no {self._source.noun} can be "
                "blamed. Remove that cause, or look past it with --accept."
            )

    def _ask(self, reference: Version, candidate: Version, left: str = "", *, may_skip: bool = True) -> Step:
        pair, number = (reference, candidate), len(self._steps) + 1
        if pair in self._steps:
            return self._steps[pair]

        def progress(text: str, share: float | None) -> None:
            self._listener.progress(f"check {number}, {candidate.name}{left}: {text}", share)

        try:
            stored = self._bench.stored(*pair)
            self._entries[pair] = stored or self._bench.check(*pair, progress)
            step = dataclasses.replace(_step(*pair, self._result(*pair), self._sought), is_resumed=bool(stored))
        except SamerunError as error:
            if isinstance(error, Changed) or not may_skip:
                raise
            step = Step(*pair, "skipped", _in_brief(str(error)))
        self._steps[pair] = step
        self._listener.checked(number, step)
        return step

    def _result(self, reference: Version, candidate: Version) -> Result:
        entry = self._entries[reference, candidate]
        return apply_accepted(entry.compared.shown(), entry.standing)


def _alarms(result: Result) -> list[str]:
    return list(dict.fromkeys(finding.code for finding in result.findings if finding.severity != "note"))


def _step(reference: Version, candidate: Version, result: Result, sought: Collection[str]) -> Step:
    if result.verdict != "unproven":
        return Step(reference, candidate, result.verdict, ", ".join(_alarms(result)))
    unsure = {row.part: row for row in result.coverage if row.status == "unverified" or row.masked}
    passed = {check.name for check in result.checks if check.status == "passed"}
    hiding = [unsure[part] for code in sought if code not in passed and (part := rules.part_of(code)) in unsure]
    if rows := hiding or list(unsure.values()):
        parts = ", ".join(dict.fromkeys(row.part for row in rows if row.reason == rows[0].reason))
        detail = f"{parts} not verified" + f": {rows[0].reason}" * bool(rows[0].reason)
    else:
        detail = "it differs only by " + ", ".join(dict.fromkeys(code for row in result.coverage for code in row.codes))
    return Step(reference, candidate, "undecided" if hiding else "alike", detail)


def _in_brief(message: str) -> str:
    """Its first line, and the exception that a traceback below it ends in."""
    first, _, rest = message.partition("\n")
    said = " ".join([first, *_EXCEPTION.findall(rest)[-1:]])
    return said[:_LONGEST_REASON].rstrip(".") + "..." * (len(said) > _LONGEST_REASON)
