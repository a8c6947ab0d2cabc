"""Decides whether a finding's cause is inside a library, and if so gives it that line and a fix that the user can make.

A library is only blamed where the user's side cannot be the cause: the code, arguments and settings are the same, and
either the library's version is all that differs, or it runs the loop and the sides only divide the batch otherwise.
Where that is in doubt, the finding says what is known, and keeps its own fix.
"""

import dataclasses
import functools
import itertools
import math
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from samerun._core.findings import Finding, LibraryLine, Location, SetupDifference
from samerun._core.record import schema
from samerun._driver import rules
from samerun._driver.evidence.setups import differences, setup_of
from samerun._driver.records.run import Run, Runs
from samerun._driver.rules._kit import Override, in_a_library, main_line, related

# Settings that say how a batch is divided, or that a framework works out from that.
_DIVIDING = re.compile(r"batch_size|accumul|num_steps$|average_tokens|num_processes|num_devices|num_nodes|world_size")
_SIZES = re.compile(r"(per_device_train_batch_size|gradient_accumulation_steps|accumulate_grad_batches)$")
# They choose the packages, which are compared for themselves, or say where and on what a command runs.
_PLACING = re.compile(r"(PYTHON(PATH|HOME)|PATH|VIRTUAL_ENV|MASTER_(ADDR|PORT)|\w+_NUM_THREADS|\w+_VISIBLE_DEVICES)=")
_OF_A_STEP = ("step", "optimizer")
# Like the data, these may come from a file that has changed.
_FROM_FILES = ("init-mismatch",)
# These compare a side with itself.
_OF_ONE_SIDE = ("resume-mismatch", "compile-mismatch", "low-precision")
_SAME_SCRIPT = "the script and its arguments are the same on both sides"
_MOST_NAMED = 3


def with_libraries_named(findings: Sequence[Finding], runs: Runs, commands: Sequence[str] = ()) -> tuple[Finding, ...]:
    if runs.reference is None or not (setup_of(runs.reference) and setup_of(runs.candidate)):
        return tuple(findings)
    sides = _Sides(runs, runs.reference, commands)
    return tuple(finding if finding.library else sides.attributed(finding) for finding in findings)


class _Sides:
    def __init__(self, runs: Runs, reference: Run, commands: Sequence[str]) -> None:
        self.runs, self.both = runs, (reference, runs.candidate)
        self.differences = differences(*self.both)
        self.packages = {one.name: one for one in self.differences if one.kind == "package"}
        self.settings = [one for one in self.differences if one.kind in ("setting", "switch")]
        self.options = [_options(run) for run in self.both]
        self._backward_at, backward_there = (_backward_at(run) for run in self.both[::-1])
        theirs, own = (setup_of(run) or schema.Setup("") for run in self.both)
        changes = {
            "code": any(own.code.get(name, digest) != digest for name, digest in theirs.code.items()),
            "arguments": theirs.arguments != own.arguments,
            "commit": any(one.kind == "commit" and not self._is_a_librarys(one) for one in self.differences),
            "variables": len(set(map(_variables, commands))) > 1,
            "device": reference.device != runs.candidate.device,
        }
        self.has_same_script = not any(changes.values())
        # Settings that differ are defaults that came with the versions, unless a file that holds them may have changed.
        is_one_script = self._backward_at and backward_there and self._backward_at.file == backward_there.file
        is_one_tree = (commands and is_one_script) or not own.commits.get("", schema.DIRTY).endswith(schema.DIRTY)
        changes["settings"] = bool(self.settings) and not (is_one_tree and self.has_same_script)
        changes["arguments"] |= self.options[0] != self.options[1]
        changes["processes"] = len({(run.world, len(run.streams)) for run in self.both}) > 1
        # All that the user may have changed besides the versions.
        self.changes = [name for name, has_changed in changes.items() if has_changed]

    def _is_a_librarys(self, commit: SetupDifference) -> bool:
        """A framework may be imported from a checkout."""
        setup = setup_of(self.runs.candidate)
        return setup is not None and commit.name != "commit" and commit.name.rpartition(" ")[2] not in setup.code

    def attributed(self, finding: Finding) -> Finding:
        inside, part = finding.location.inside if finding.location else (), rules.part_of(finding.code)
        is_new = self.packages and finding.code not in self._references_own
        if is_new and not self.changes:
            changed = tuple(line for line in inside if line[0] in self._upgraded)
            if changed and part != "data" and finding.code not in _FROM_FILES:
                return self._by_version(finding, changed)
            return self._suspecting(finding, [*(line[0] for line in changed), *self.packages])
        if self._only_the_division_differs and (override := self._override(finding)):
            return self._by_division(finding, override)
        running = (*inside, *self._loop, *sorted(self.runs.candidate.first.library_lines()))
        if is_new and (involved := [name for name, *_ in running if name in self.packages]):
            return self._suspecting(finding, involved)
        is_the_loops = part in ("length", "schedule") and self._is_the_loop(finding.location)
        if self._only_the_division_differs and (part in _OF_A_STEP or is_the_loops):
            if part == "length":
                finding = dataclasses.replace(finding, fix=self._for_the_length())
            return _with_evidence(finding, **self._whereabouts(inside))
        return finding

    def _for_the_length(self) -> str:
        """The usual advice, to give both sides the same length, has been followed already."""
        name, version, *_ = self._loop[0]
        return (
            "both sides ask for the same length, so look for a limit or callback of yours that counts micro-batches or "
            f"processes; if there is none, {name} {version} miscounts: make an epoch's batches a multiple of the "
            "accumulation steps, or check again with another release"
        )

    def _override(self, finding: Finding) -> Override | None:
        """None unless the library that runs the loop answers for the finding."""
        override, replay = rules.override(self.runs, finding), self.runs.replay
        if override and override.at:
            return override if self._is_the_loop(override.at) else None
        if not (replay and replay.loss_at and self._is_the_loop(finding.location)):
            return None
        if any(
            found.handled_by_the_user or not self._is_the_loop(found.loss_at or replay.loss_at)
            for found in replay.rounds
        ):
            return None
        # On other processes the same script may do other things, so there it takes a rule that knows the fault's kind.
        is_same_run = self.both[0].world == self.both[1].world and rules.part_of(finding.code) in _OF_A_STEP
        return override or (Override() if is_same_run else None)

    @functools.cached_property
    def _references_own(self) -> set[str]:
        """The faults that the reference has too, or was not tried for, need not have come with another version."""
        codes = {*_OF_ONE_SIDE, *(finding.code for finding in rules.judge(Runs(self.both[0], self.both[0]))[0])}
        return codes | ({"loss-weighting"} if self.runs.replay and self.runs.replay.on_both_sides else set())

    @property
    def _upgraded(self) -> set[str]:
        return {name for name, one in self.packages.items() if one.reference and one.candidate}

    @functools.cached_property
    def _only_the_division_differs(self) -> bool:
        if not self.has_same_script or not all(_DIVIDING.search(one.name) for one in self.settings):
            return False
        theirs, own = map(_division, self.both)
        if math.prod(theirs) != math.prod(own):
            return False
        # Each option that differs must be one of those counts. Any other may have changed the model or the loss.
        for options, others, counts in zip(self.options, self.options[::-1], (theirs, own), strict=True):
            changed = Counter(
                str(count) for count, *pair in zip(counts, theirs, own, strict=True) if len(set(pair)) > 1
            )
            if (
                Counter(value for name, value in options - others if not ("batch" in name and value.isdigit()))
                - changed
            ):
                return False
        return True

    @functools.cached_property
    def _loop(self) -> tuple[LibraryLine, ...]:
        """Where a library calls `backward`, if one line of the user's leads both there and to the optimizer's step."""
        stream, backward = self.runs.candidate.first, self._backward_at
        stepped = stream.location(*(optimizer.step_site for optimizer in stream.optimizers.values()))
        if backward is None or backward != stepped:
            return ()
        return tuple(line for line in backward.inside if line[0] == backward.inside[-1][0])

    def _is_the_loop(self, location: Location | None) -> bool:
        return bool(self._loop and location and location.inside and location == self._backward_at)

    def _by_version(self, finding: Finding, inside: tuple[LibraryLine, ...]) -> Finding:
        package = self.packages[main_line(inside)[0]]
        others = [name for name in self.packages if name != package.name]
        fix = f"install `{package.name}=={package.reference}`, the reference's version"
        if others:
            fix += f"; if that is not enough, also the reference's {self._named(others, 'reference')}"
        named = in_a_library(finding, inside, fix + self._by_defaults(finding), package.reference)
        versions = f"{package.name} {package.candidate} here, and {package.reference} on the reference"
        # The reference's run was then the trial of this very fix.
        is_tried = not others and not any(one.kind in ("python", "commit") for one in self.differences)
        return _with_evidence(dataclasses.replace(named, tried=is_tried), versions=f"{versions}; {_SAME_SCRIPT}")

    def _by_defaults(self, finding: Finding) -> str:
        defaults = [f"`{one.name}` to {one.reference}" for one in self.settings if one.reference and one.candidate]
        if not 0 < len(defaults) <= _MOST_NAMED or rules.part_of(finding.code) not in _OF_A_STEP:
            return ""
        return f". Settings differ too, so it may be enough to set {' and '.join(defaults)}"

    def _by_division(self, finding: Finding, override: Override) -> Finding:
        at = override.at or finding.location
        assert at is not None
        name, version, *_ = main_line(at.inside)
        sizes = {one.name.rpartition(".")[2]: one.reference for one in self.settings if _SIZES.search(one.name)}
        asked = [f"`{setting}={value}`" for setting, value in sizes.items()]
        asked += [self.both[0].describe()] * (self.both[0].world != self.both[1].world)
        ways = [override.fix, f"divide the batch as the reference does{', with ' * bool(asked)}{' and '.join(asked)}"]
        if _division(self.both[0]) == _division(self.both[1]) or (self.runs.replay and self.runs.replay.on_both_sides):
            ways[1] = "keep each step's batch whole, on one process"
        theirs = self.packages[name].reference if name in self.packages else version
        ways.append(f"check again with {'another release of ' + name if theirs == version else f'`{name}=={theirs}`'}")
        moved = related((finding.location, finding.label), besides=at)
        finding = dataclasses.replace(finding, location=at, related=(*moved, *finding.related))
        named = in_a_library(finding, at.inside, "; or ".join(filter(None, ways)), theirs, override.label)
        return dataclasses.replace(named, tried=finding.tried and bool(override.fix))

    def _suspecting(self, finding: Finding, names: list[str]) -> Finding:
        names = list(dict.fromkeys(names))
        own, theirs = self._named(names, "candidate"), self._named(names, "reference")
        doubt = f"the sides differ in their {' and '.join(self.changes)} too, so either may be the cause"
        fix = f"{finding.fix}; to rule out the versions, check again with {theirs} on both sides"
        # Where the code that ran is the same, a version is the likelier cause.
        is_likely = set(self.changes) <= {"commit", "settings"}
        if is_likely:
            fix = f"install the reference's {theirs}; or {finding.fix}{self._by_defaults(finding)}"
        if not self.changes:
            doubt = f"{_SAME_SCRIPT}, so the cause may be there"
        whereabouts = self._whereabouts(finding.location.inside if finding.location else ())
        named = _with_evidence(finding, **whereabouts, versions=f"{own} here, and {theirs} on the reference; {doubt}")
        return dataclasses.replace(named, fix=fix, tried=finding.tried and not is_likely)

    def _named(self, names: list[str], side: str) -> str:
        versions = [(name, getattr(self.packages[name], side)) for name in names[:_MOST_NAMED]]
        shown = ", ".join(f"{name} {version}" if version else f"no {name}" for name, version in versions)
        return shown + (f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else "")

    def _whereabouts(self, inside: tuple[LibraryLine, ...]) -> dict[str, str]:
        """Facts, which blame nobody."""
        found = {}
        if inside:
            found["runs in"] = _place(main_line(inside))
        if self._loop and self._loop[0][0] not in (line[0] for line in inside[:1]):
            found["loop"] = f"run by {_place(self._loop[0])}"
        return found


def _with_evidence(finding: Finding, **sentences: str) -> Finding:
    return dataclasses.replace(finding, evidence={**finding.evidence, **sentences})


def _place(line: LibraryLine) -> str:
    name, version, file, number, function = line
    return f"{name} {version}, at {Path(file).name}:{number} in `{function}`"


def _backward_at(run: Run) -> Location | None:
    return run.first.location(*(event.site for event in run.first.all(schema.Backward)))


def _division(run: Run) -> tuple[int, int, int]:
    """Of the first step: the replicas, each one's micro-batches, and their rows."""
    step = next(iter(run.first.steps), None)
    parts = max(step.micro_batches, 1) if step else 1
    return run.width, parts, step.batch // parts if step else 0


def _variables(command: str) -> frozenset[str]:
    try:
        words = shlex.split(command)
    except ValueError:
        words = command.split()
    given = itertools.takewhile(lambda word: word == "env" or re.match(r"\w+=", word), words)
    return frozenset(word for word in given if word != "env" and not _PLACING.match(word))


def _options(run: Run) -> set[tuple[str, str]]:
    """Each option's name and value, as far as a record keeps them. A flag's value is empty."""
    found, name = set(), ""
    for word in run.first.process.command.replace("=", " ").split()[1:]:
        if re.match(r"-{0,2}[A-Za-z+~]", word):
            found.add((name := word, ""))
        else:
            found.discard((name, ""))
            found.add((name, word))
    return {(name, value) for name, value in found if not re.search(r"port|local.rank", name)}
