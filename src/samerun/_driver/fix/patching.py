"""`check --diff`: try edits on copies of the user's files, and keep those that a check shows to work."""

import dataclasses
import difflib
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.findings import Finding, Result
from samerun._core.jobs import Job
from samerun._core.launch.python_target import python_target
from samerun._driver.accepting import apply_accepted
from samerun._driver.fix.patches import proposals
from samerun._driver.fix.patches.source import NoEdit
from samerun._driver.fix.patches.syntax import Project, Proposal
from samerun._driver.launch.workspace import Setup, Workspace

Compare = Callable[[Workspace, Setup, Setup], Result]

_NEEDS_QUOTES = re.compile(rb'[\x00-\x1f"\\\x7f]')


def with_patch(workspace: Workspace, setups: Sequence[Setup], result: Result, compare: Compare) -> Result:
    """`result`, which `compare` gave for `setups`, with its patch, and a notice for each finding that is not in it."""
    faults = [f for f in apply_accepted(result, workspace.settings.accept).findings if f.severity != "note"]
    if not faults:
        return _noticed(result, ["No patch: there is no error or warning to fix."])
    trial = _Trial(workspace, setups, result, compare)
    offers: dict[int, list[Proposal]] = {}
    reasons: dict[int, str] = {}
    for number, finding in enumerate(faults):
        try:
            offers[number] = proposals(finding, trial.project)
        except NoEdit as reason:
            reasons[number] = str(reason)

    def objection(chosen: Mapping[int, Proposal]) -> str | None:
        return trial.objection([faults[number].code for number in chosen], chosen.values())

    # Usually every first choice works, and one more check is all that it takes.
    kept = {number: offered[0] for number, offered in offers.items()}
    if kept and objection(kept):
        kept = {}
        for number, offered in offers.items():
            for proposal in offered:
                if not (found := objection({**kept, number: proposal})):
                    kept[number] = proposal
                    break
                reasons.setdefault(number, found)
    patch, after = trial.outcome(kept.values()) if kept else (None, result)
    # One edit may remove a second finding, as the reference's batch brings back its warm-up.
    passed = {check.name for check in after.checks if check.status == "passed"}
    removed = [number for number, fault in enumerate(faults) if number in kept or (kept and fault.code in passed)]
    notices = [f"No patch for {_named(faults[n])}: {reasons[n]}." for n in sorted(reasons) if n not in removed]
    if not kept:
        return _noticed(result, notices)
    fixed = ", ".join(dict.fromkeys(faults[number].code for number in removed))
    summary = f"The patch removes {fixed}. A check of the patched copy found nothing new, and ended `{after.verdict}`."
    return dataclasses.replace(_noticed(result, [summary, *notices]), patch=patch)


class _Trial:
    """Checks patched copies, each set of edits once."""

    def __init__(self, workspace: Workspace, setups: Sequence[Setup], before: Result, compare: Compare) -> None:
        self._workspace, self._setups, self._before, self._compare = workspace, setups, before, compare
        self._results: dict[bytes, Result | SamerunError] = {}
        places = [place for f in before.findings for place in (f.location, *(r.location for r in f.related)) if place]
        self.project = Project(Path.cwd(), [*_scripts(setups), *(place.file for place in places)])

    def objection(self, codes: Collection[str], chosen: Collection[Proposal]) -> str | None:
        """Why the edits, meant to remove one finding for each of `codes`, cannot be trusted."""
        try:
            _, after = self.outcome(chosen)
        except NoEdit as reason:
            return str(reason)
        except SamerunError as error:
            lines = str(error).strip().splitlines()
            return f"an edit was tried, and the patched copy did not run ({lines[-1].strip().rstrip('.')})"
        had, has = _faults(self._before), _faults(after)
        if new := has - had:
            return f"an edit was tried, and the patched copy has a new finding, {', '.join(new)}"
        if Counter(codes) - (had - has):
            return "an edit was tried, and the finding stayed"
        # A finding also vanishes when its rule can no longer see.
        judged = {check.name for check in self._before.checks if check.status != "skipped"}
        for check in after.checks:
            is_needed = check.blocks_proof or check.name in (*codes, "replay")
            if check.status == "skipped" and check.name in judged and is_needed:
                return f"an edit was tried, and then {check.name} could not be checked, since {check.reason}"
        return None

    def outcome(self, chosen: Collection[Proposal]) -> tuple[str, Result]:
        """The patch, and the check of the files with it."""
        edits = [edit for proposal in chosen for edit in proposal]
        sources = [self.project.source(path) for path in sorted({edit.path for edit in edits})]
        files = {source: source.edited(edit for edit in edits if edit.path == source.path) for source in sources}
        patch = b"".join(unified(s.path.relative_to(self.project.folder), s.content, new) for s, new in files.items())
        if patch not in self._results:
            try:
                self._results[patch] = self._check({source.path: new for source, new in files.items()})
            except SamerunError as error:
                self._results[patch] = error
        if isinstance(after := self._results[patch], SamerunError):
            raise after
        return patch.decode(errors="surrogateescape"), after

    def _check(self, files: Mapping[Path, bytes]) -> Result:
        workspace = self._workspace
        folder = workspace.new_folder("patched")
        copies = {path: folder / f"{number}.py" for number, path in enumerate(files)}
        for path, copy in copies.items():
            copy.write_bytes(files[path])
            copy.chmod(path.stat().st_mode & 0o777)
        serving = Job(patched_sources=tuple(map(str, files)))
        reference, candidate = (
            dataclasses.replace(setup, replaced={**setup.replaced, **copies}, job=setup.job | serving)
            for setup in self._setups
        )
        settings, progress = workspace.settings, workspace.progress
        # What the user asked to keep is of their own script.
        workspace.settings = dataclasses.replace(settings, keep=None, repro=None)
        workspace.progress = lambda text, share: progress(f"trying a patch, {text}", share)
        try:
            return self._compare(workspace, reference, candidate)
        finally:
            workspace.settings, workspace.progress = settings, progress


def _scripts(setups: Sequence[Setup]) -> list[str]:
    scripts = [word for setup in setups for word in setup.command.argv if word.endswith(".py")]
    for target in filter(None, (python_target(setup.command.argv) for setup in setups)):
        stem = target.name.replace(".", "/")
        scripts += [f"{stem}.py", f"{stem}/__main__.py"] if target.is_module else [target.name]
    return scripts


def _faults(result: Result) -> Counter[str]:
    return Counter(finding.code for finding in result.findings if finding.severity != "note")


def _named(finding: Finding) -> str:
    place = finding.location
    return f"{finding.code} at {Path(place.file).name}:{place.line}" if place else finding.code


def _noticed(result: Result, notices: Sequence[str]) -> Result:
    return dataclasses.replace(result, notices=(*result.notices, *notices))


def unified(name: Path, before: bytes, after: bytes) -> bytes:
    """It has no `diff --git` line, with which git would skip the file when run from a folder below the top."""
    # Git ends a line at a line feed alone.
    old, new = (io.BytesIO(content).readlines() for content in (before, after))
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, _header("a", name), _header("b", name))
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _header(side: str, name: Path) -> bytes:
    path = os.fsencode(f"{side}/{name.as_posix()}")
    if _NEEDS_QUOTES.search(path):
        return b'"' + _NEEDS_QUOTES.sub(lambda match: b"\\%03o" % match[0][0], path) + b'"'
    return path + b"\t" * (b" " in path)
