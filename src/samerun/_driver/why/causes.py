"""What a check finds, and the setups in which any of those causes are undone."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from samerun._core import remedies
from samerun._core.errors import SamerunError
from samerun._core.findings import Finding, Result
from samerun._core.jobs import Job
from samerun._core.secrets import Secrets
from samerun._driver.checking.checks import examine
from samerun._driver.checking.redaction import errors_without, without_secrets
from samerun._driver.fix.curing import cured
from samerun._driver.launch import Launcher
from samerun._driver.launch import workspace as checked
from samerun._driver.launch.ranks import Port, sampled
from samerun._driver.records.run import Runs
from samerun._driver.settings import Settings
from samerun._driver.text import decode
from samerun._driver.trials.setups import Setup, trial_seeds
from samerun._driver.trials.task import filled

# One remedy undoes all the codes of a group, so their effects cannot be told apart.
_GROUPS = (remedies.SCHEDULE, ("shared-noise", "frozen-noise"))


@dataclass(frozen=True)
class Cause:
    """The findings that one remedy undoes. `obstacle` says why that cannot be done, if so."""

    findings: tuple[Finding, ...]
    obstacle: str = ""

    @property
    def codes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(finding.code for finding in self.findings))

    @property
    def name(self) -> str:
        return " + ".join(self.codes)

    @property
    def is_on_both_sides(self) -> bool:
        sentences = [text for f in self.findings for text in f.evidence.values() if isinstance(text, str)]
        return any(text.endswith("the same fault") for text in sentences)


@dataclass(frozen=True)
class Diagnosis:
    """`causes` can be undone, and `others` cannot."""

    reference: Setup
    candidate: Setup
    result: Result
    runs: Runs
    causes: tuple[Cause, ...] = ()
    others: tuple[Cause, ...] = ()

    def without(self, causes: Collection[Cause]) -> tuple[Setup, Setup]:
        """A fault that the reference has too is undone there as well, or else its cure would pass for a cause."""
        shared = [cause for cause in causes if cause.is_on_both_sides]
        return self._cured(self.reference, shared), self._cured(self.candidate, causes)

    def _cured(self, setup: Setup, causes: Collection[Cause]) -> Setup:
        codes = sorted(code for cause in causes for code in cause.codes)
        if not codes:
            return setup
        job = cured(checked.Setup(setup.name, setup.at(1)), self.runs, codes).job
        # Runs are stored under their options, and a measured factor's last digits change from check to check.
        if job.remedies and (scale := job.remedies.measured.scale):
            rounded = dataclasses.replace(scale, factor=float(f"{scale.factor:.4g}"))
            job |= Job(remedies=job.remedies.measuring(scale=rounded))
        name = f"{setup.name} without {', '.join(codes)}"
        return dataclasses.replace(setup, name=name, job=setup.job | job)


def diagnose(
    reference: Setup, candidate: Setup, settings: Settings, launcher: Launcher, progress: checked.Progress
) -> Diagnosis:
    """Check both sides, and then check them cured: a remedy that does nothing would make its cause look harmless."""
    plain = dataclasses.replace(settings, templates=(), keep=None, repro=None, precision=None, resume_at=None)
    with checked.Workspace(plain, launcher, progress) as workspace:
        found = Diagnosis(reference, candidate, *_check(workspace, (reference, candidate)))
        causes = _grouped(_faults(found.result))
        curable = [cause for cause in causes if cause.codes[0] in remedies.CURABLE]
        obstacles = {cause.name: "there is no remedy for it" for cause in causes if cause not in curable}
        # Only the replay shows the gradient's scale. The other causes that have a remedy show in the records.
        needs_replay = any("gradient-scale" in cause.codes for cause in curable)
        workspace.settings = dataclasses.replace(plain, replay=needs_replay)
        workspace.progress = lambda text, share: progress(f"trying the remedies, {text}", share)
        try:
            after = _faults(_check(workspace, found.without(curable))[0]) if curable else []
        except SamerunError as error:
            fatal = [cause for cause in curable if len(curable) == 1 or _fails(workspace, found.without([cause]))]
            if not fatal:
                raise SamerunError(f"The script runs with each remedy, but not with all of them. {error}") from error
            obstacles.update((cause.name, "the script fails with its remedy") for cause in fatal)
            curable = [cause for cause in curable if cause not in fatal]
            after = _faults(_check(workspace, found.without(curable))[0]) if curable else []
    remaining, known = {finding.code for finding in after}, {code for cause in causes for code in cause.codes}
    obstacles.update((c.name, "its remedy did not remove it") for c in curable if not remaining.isdisjoint(c.codes))
    hidden = _grouped(finding for finding in after if finding.code not in known)
    others = [Cause(cause.findings, obstacles[cause.name]) for cause in causes if cause.name in obstacles]
    others += [Cause(cause.findings, "it only shows once the others are undone") for cause in hidden]
    undoable = tuple(cause for cause in causes if cause.name not in obstacles)
    return dataclasses.replace(found, causes=undoable, others=tuple(others))


def _faults(result: Result) -> list[Finding]:
    """A batch that grew on purpose is only a note, and is still a likely cause of a gap."""
    return [f for f in result.findings if f.severity != "note" or f.code == "global-batch-changed"]


def _grouped(findings: Iterable[Finding]) -> list[Cause]:
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        key = next((group for group in _GROUPS if finding.code in group), finding.code)
        groups.setdefault(key, []).append(finding)
    return [Cause(tuple(group)) for group in groups.values()]


def _fails(workspace: checked.Workspace, setups: Sequence[Setup]) -> bool:
    try:
        _check(workspace, setups)
    except SamerunError:
        return True
    return False


def _check(workspace: checked.Workspace, setups: Sequence[Setup]) -> tuple[Result, Runs]:
    """At the study's first seed."""
    [seed] = trial_seeds(1)
    sides = []
    with contextlib.ExitStack() as stack:
        for name, setup in zip(("reference", "candidate"), setups, strict=True):
            port = Port()
            stack.callback(port.release)
            # Outside the workspace's folder of runs, so that what one run writes there reaches only its overlay.
            out = workspace.folder / "out"
            out.mkdir(exist_ok=True)
            values, given = {"out": str(out), "port": str(port.number)}, setup.at(seed)
            env = {"SAMERUN_OUT": str(out), **{key: filled(value, values) for key, value in given.env.items()}}
            command = dataclasses.replace(given, argv=tuple(filled(word, values) for word in given.argv), env=env)
            command = sampled(command, workspace.settings.max_processes) if name == "candidate" else command
            copies = {}
            for path, content in setup.configuration(seed).items():
                copies[Path(path)] = workspace.new_folder("template") / Path(path).name
                copies[Path(path)].write_bytes(content)
            sides.append(checked.Setup(name, command, setup.job, replaced=copies))
        templates = [decode(content) for setup in setups for content in setup.configuration(seed).values()]
        secrets = Secrets([*(str(side.command) for side in sides), *templates])
        with errors_without(secrets):
            result, runs = examine(workspace, *sides)
        return without_secrets(result, secrets), runs
