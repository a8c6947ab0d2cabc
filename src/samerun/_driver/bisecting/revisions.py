"""Git revisions as versions: a check between two, and the history that lies between them."""

import dataclasses
import threading
from collections.abc import Callable
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun._driver.bisecting.checkouts import CheckedOut
from samerun._driver.bisecting.git import Repository
from samerun._driver.bisecting.versions import Prepared, Version, compare, scratch_folder
from samerun._driver.launch import Command, Launcher
from samerun._driver.launch.workspace import Progress
from samerun._driver.settings import Settings

WORKING_TREE = Version("working tree", "the working tree")


class Revisions:
    """Of the repository around the working folder. The working tree counts as a child of HEAD."""

    noun = "commit"
    package: str | None = None

    def __init__(self) -> None:
        self._repository = Repository.around(Path.cwd())
        self._known = {WORKING_TREE.id: WORKING_TREE}

    def named(self, revision: str) -> Version:
        return self._version(self._repository.commit(revision))

    def current(self) -> Version:
        return WORKING_TREE if self._repository.has_uncommitted_changes() else self.named("HEAD")

    def identity(self) -> object:
        return str(self._repository.tree)

    def prepare(self, version: Version, folder: Path) -> Prepared:
        return Prepared(version) if version == WORKING_TREE else CheckedOut(self._repository, version, folder)

    def notices(self, *ends: Version) -> list[str]:
        if WORKING_TREE in ends or not self._repository.has_uncommitted_changes():
            return []
        return ["Your uncommitted changes to tracked files were on neither side."]

    def ancestor(self, one: Version, other: Version) -> Version | None:
        if base := self._repository.merge_base(self._commit(one), self._commit(other)):
            return self._version(base)
        return None

    def parents(self, version: Version) -> list[Version]:
        if version == WORKING_TREE:
            return [self.named("HEAD")]
        return list(map(self._version, self._repository.ask("rev-parse", f"{version.id}^@").split()))

    def history(self, old: Version, new: Version) -> dict[Version, list[Version]]:
        """Only commits that descend from `old`. A branch that began earlier lacks some of it, and differs for that."""
        span = f"{old.id}..{self._commit(new)}"
        listing = self._log("--ancestry-path", "--topo-order", "--reverse", span)
        inside = {old.id, *listing}
        history = {self._known[id]: [self._known[p] for p in parents if p in inside] for id, parents in listing.items()}
        return history | ({new: self.parents(new)} if new == WORKING_TREE else {})

    def _commit(self, version: Version) -> str:
        return self._repository.commit("HEAD") if version == WORKING_TREE else version.id

    def _version(self, commit: str) -> Version:
        if commit not in self._known:
            self._log("--max-count=1", commit)
        return self._known[commit]

    def _log(self, *words: str) -> dict[str, list[str]]:
        """Each commit's parents."""
        parents = {}
        for entry in self._repository.paths("log", "--format=%H%n%h%n%P%n%s", *words, "--"):
            commit, short, listed, subject = entry.split("\n", 3)
            self._known.setdefault(commit, Version(commit, short, subject))
            parents[commit] = listed.split()
        return parents


def check_revisions(
    names: tuple[str | None, str | None],
    reference: Command,
    candidate: Command,
    settings: Settings,
    progress: Progress | None = None,
    launcher: Launcher | None = None,
    *,
    interrupted: threading.Event | None = None,
    show_early: Callable[[Result], None] | None = None,
) -> Result:
    """As `checking.check`, with each side at its revision. One with None runs in the working tree."""
    if settings.diff and names[1] is not None:
        raise SamerunError("--diff patches the working tree, so it does not go with --candidate-rev.")
    revisions = Revisions()
    versions = [WORKING_TREE if name is None else revisions.named(str(name)) for name in names]
    with scratch_folder(settings) as scratch:
        sides = []
        for role, version in zip(("reference", "candidate"), versions, strict=True):
            if progress and version != WORKING_TREE:
                progress(f"checking out {version}", None)
            sides.append(revisions.prepare(version, scratch / role))
        commands = sides[0].command(reference), sides[1].command(candidate)
        settings = dataclasses.replace(settings, scratch=scratch)
        result = compare((sides[0], sides[1]), commands, settings, progress, launcher, interrupted, show_early).shown()
    return dataclasses.replace(result, notices=(*result.notices, *revisions.notices(*versions)))
