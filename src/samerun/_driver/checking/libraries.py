"""Decides whether a finding's cause is inside a library, and if so gives it that line and a fix that the user can make.

A library is only blamed where the user's side cannot be the cause: the code, arguments and settings are the same, and
either the library's version is all that differs, or it runs the loop and the sides only divide the batch otherwise.
Where that is in doubt, the finding says what is known, and keeps its own fix.
"""

import dataclasses
import functools
import itertools
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from samerun._core.findings import Finding, LibraryLine, Location
from samerun._core.record import schema
from samerun._driver import rules
from samerun._driver.evidence.setups import differences, setup_of
from samerun._driver.records.run import Run, Runs
from samerun._driver.rules._kit import Override, in_a_library, main_line, related

# Settings that say how a batch is divided, or that a framework works out from that.
_DIVIDING = re.compile(r"batch_size|accumul|num_steps$|average_tokens|num_processes|num_devices|num_nodes|world_size")
_SIZES = re.compile(r"(per_device_train_batch_size|gradient_accumulation_steps|accumulate_grad_batches)$")
_CHOOSING_AN_ENVIRONMENT = re.compile(r"(PYTHONPATH|PYTHONHOME|PATH|VIRTUAL_ENV|\w+_NUM_THREADS|\w+_VISIBLE_DEVICES)=")
_OF_A_STEP = ("step", "optimizer")
# Like the data, these may come from a file that has changed.
_FROM_FILES = ("init-mismatch",)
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
        theirs, own = (setup_of(run) or schema.Setup("") for run in self.both)
        self.has_same_script = (
            all(own.code.get(name, digest) == digest for name, digest in theirs.code.items())
            and theirs.arguments == own.arguments
            and not any(one.name == "commit" for one in self.differences)
            and len({_variables(command) for command in commands}) < 2
            and reference.device == runs.candidate.device
        )
        stream = runs.candidate.first
        self._backward_at = stream.location(*(event.site for event in stream.all(schema.Backward)))
        self.options = [_options(run) for run in self.both]

    def attributed(self, finding: Finding) -> Finding:
        inside, part = finding.location.inside if finding.location else (), rules.part_of(finding.code)
        is_new = self.packages and finding.code not in self._references_own
        if is_new and self._only_versions_differ:
            changed = tuple(line for line in inside if line[0] in self._upgraded)
            if changed and part != "data" and finding.code not in _FROM_FILES:
                return self._by_version(finding, changed)
            return self._suspecting(finding, [*(line[0] for line in changed), *self.packages])
        if self._only_the_division_differs and (override := self._override(finding)):
            return self._by_division(finding, override)
        if is_new and (involved := [name for name, *_ in (*inside, *self._loop) if name in self.packages]):
            return self._suspecting(finding, involved)
        is_the_loops = part in ("length", "schedule") and self._is_the_loop(finding.location)
        if self._only_the_division_differs and (part in _OF_A_STEP or is_the_loops):
            return _with_evidence(finding, **self._whereabouts(inside))
        return finding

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
        """A fault that the reference has too did not come with another version."""
        codes = {finding.code for finding in rules.judge(Runs(self.both[0], self.both[0]))[0]}
        return codes | ({"loss-weighting"} if self.runs.replay and self.runs.replay.on_both_sides else set())

    @property
    def _upgraded(self) -> set[str]:
        return {name for name, one in self.packages.items() if one.reference and one.candidate}

    @property
    def _only_versions_differ(self) -> bool:
        """Settings that differ under the same script are defaults, which came with the versions."""
        layouts = {(run.world, len(run.streams)) for run in self.both}
        return self.has_same_script and self.options[0] == self.options[1] and len(layouts) == 1

    @functools.cached_property
    def _only_the_division_differs(self) -> bool:
        if not self.has_same_script or not all(_DIVIDING.search(one.name) for one in self.settings):
            return False
        if len({step.batch * run.width for run in self.both for step in run.first.steps[:1]}) > 1:
            return False
        # Any other option than a count of processes, micro-batches or their rows may have changed the model or loss.
        for run, options, others in zip(self.both, self.options, self.options[::-1], strict=True):
            steps = run.first.steps[:1]
            parts = [max(step.micro_batches, 1) for step in steps]
            sizes = {1, run.world, *parts, *(step.batch // count for step, count in zip(steps, parts, strict=True))}
            if not {value for _, value in options - others} <= set(map(str, sizes)):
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
        named = in_a_library(finding, inside, fix + self._by_defaults(), package.reference)
        versions = f"{package.name} {package.candidate} here, and {package.reference} on the reference"
        return _with_evidence(dataclasses.replace(named, tried=not others), versions=f"{versions}; {_SAME_SCRIPT}")

    def _by_defaults(self) -> str:
        defaults = [f"`{one.name}` to {one.reference}" for one in self.settings if one.reference and one.candidate]
        if not 0 < len(defaults) <= _MOST_NAMED:
            return ""
        return f". Defaults have changed too, so it may be enough to set {' and '.join(defaults)}"

    def _by_division(self, finding: Finding, override: Override) -> Finding:
        at = override.at or finding.location
        assert at is not None
        name, version, *_ = main_line(at.inside)
        sizes = {one.name.rpartition(".")[2]: one.reference for one in self.settings if _SIZES.search(one.name)}
        asked = [f"`{setting}={value}`" for setting, value in sizes.items()]
        asked += [self.both[0].describe()] * (self.both[0].world != self.both[1].world)
        ways = [override.fix, f"divide the batch as the reference does{', with ' * bool(asked)}{' and '.join(asked)}"]
        theirs = self.packages[name].reference if name in self.packages else version
        ways.append(f"check again with {'another release of ' + name if theirs == version else f'`{name}=={theirs}`'}")
        moved = related((finding.location, finding.label), besides=at)
        finding = dataclasses.replace(finding, location=at, related=(*moved, *finding.related))
        named = in_a_library(finding, at.inside, "; or ".join(filter(None, ways)), theirs, override.label)
        return dataclasses.replace(named, tried=finding.tried and bool(override.fix))

    def _suspecting(self, finding: Finding, names: list[str]) -> Finding:
        names = list(dict.fromkeys(names))
        own, theirs = self._named(names, "candidate"), self._named(names, "reference")
        if self._only_versions_differ:
            doubt = f"{_SAME_SCRIPT}, so the cause may be there"
            fix = f"install the reference's {theirs}; or {finding.fix}{self._by_defaults()}"
        else:
            doubt = "the script, its arguments or its processes differ too, so either may be the cause"
            fix = f"{finding.fix}; to rule out the versions, check again with {theirs} on both sides"
        whereabouts = self._whereabouts(finding.location.inside if finding.location else ())
        named = _with_evidence(finding, **whereabouts, versions=f"{own} here, and {theirs} on the reference; {doubt}")
        return dataclasses.replace(named, fix=fix, tried=finding.tried and not self._only_versions_differ)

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


def _variables(command: str) -> frozenset[str]:
    try:
        words = shlex.split(command)
    except ValueError:
        words = command.split()
    given = itertools.takewhile(lambda word: word == "env" or re.match(r"\w+=", word), words)
    return frozenset(word for word in given if word != "env" and not _CHOOSING_AN_ENVIRONMENT.match(word))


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
