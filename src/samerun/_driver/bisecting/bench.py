"""Makes a bisection's checks: readies both versions, notes what their runs read, and asks the journal first."""

import dataclasses
import itertools
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from samerun._core.input_log import read_lines
from samerun._core.jobs import Job
from samerun._driver import checking
from samerun._driver.bisecting.journal import Entry, Journal
from samerun._driver.bisecting.versions import Prepared, Source, Version, compare
from samerun._driver.launch import Command, Launcher
from samerun._driver.launch.workspace import Progress
from samerun._driver.settings import Settings
from samerun._driver.trials.dependencies import Observer
from samerun._driver.trials.fingerprints import state
from samerun._driver.trials.folders import RunFolder

_ENVIRONMENT = re.compile(r".*?/(?:site|dist)-packages/")


class Bench:
    def __init__(
        self, source: Source, command: Command, settings: Settings, journal: Journal, launcher: Launcher, scratch: Path
    ) -> None:
        self._source, self._command, self._settings = source, command, settings
        self._journal, self._launcher, self._scratch = journal, launcher, scratch
        self._prepared: dict[Version, Prepared] = {}
        self._numbers = itertools.count()

    def stored(self, reference: Version, candidate: Version) -> Entry | None:
        return self._journal.get((reference.id, candidate.id))

    def check(self, reference: Version, candidate: Version, progress: Progress) -> Entry:
        """Raises SamerunError if a side does not install or run. That is not stored, since it may not last."""
        sides = self._ready(reference, progress), self._ready(candidate, progress)
        folder = self._scratch / f"check-{next(self._numbers)}"
        try:
            entry = self._check(sides, folder, progress)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        self._journal.add((reference.id, candidate.id), entry)
        return entry

    def keep_only(self, versions: Collection[Version]) -> None:
        """A release of torch takes gigabytes."""
        for version in self._prepared.keys() - versions:
            if folder := self._prepared.pop(version).folder:
                self._launcher.forget(folder)
                shutil.rmtree(folder, ignore_errors=True)

    def _ready(self, version: Version, progress: Progress) -> Prepared:
        if version not in self._prepared:
            progress(f"{'installing' if self._source.package else 'checking out'} {version.name}", None)
            self._prepared[version] = self._source.prepare(version, self._scratch / str(next(self._numbers)))
        return self._prepared[version]

    def _check(self, sides: tuple[Prepared, Prepared], folder: Path, progress: Progress) -> Entry:
        commands, observers = [], []
        for number, side in enumerate(sides):
            (logs := folder / f"inputs-{number}").mkdir(parents=True)
            command = side.command(self._command)
            observers.append(Observer(command, command.cwd, RunFolder(logs), folder, in_place=False))
            job = command.venue.job | Job(input_log=observers[-1].input_log(None))
            venue = dataclasses.replace(command.venue, job=job, writable=(*command.venue.writable, str(logs)))
            commands.append(dataclasses.replace(command, venue=venue))
        settings = dataclasses.replace(self._settings, scratch=folder, keep=folder / "records")
        compared = compare(sides, (commands[0], commands[1]), settings, progress, self._launcher)

        # A check also reports a fault that both sides have, and that is no change.
        alone = checking.report([folder / "records" / "reference"] * 2, settings)
        standing = tuple(dict.fromkeys(finding.code for finding in alone.findings if finding.severity != "note"))
        used = True
        inputs: dict[str, str] = {}
        possible: dict[str, str] = {}
        for side, observer in zip(sides, observers, strict=True):
            libraries = {path for path, kind in read_lines(Path(observer.input_log(None).notes)) if kind == "library"}
            used &= side.is_among(libraries)
            surely, perhaps = observer.dependencies({}, is_remote=False)
            # A framework may take up a package that is installed later.
            environments = {f"{found[0]}*" for path in libraries if (found := _ENVIRONMENT.match(path))}
            perhaps |= {key: state(key).digest for key in environments}
            inputs.update(self._of_the_user(side, surely))
            possible.update(self._of_the_user(side, perhaps))
        return Entry(compared, standing, used, inputs, possible)

    def _of_the_user(self, side: Prepared, digests: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        for key, digest in digests.items():
            if (own := side.users_path(key)) and not Path(own).is_relative_to(self._scratch):
                # A folder's digest depends on its path, and a file that a revision lacks may be in the working tree.
                is_portable = own == key or (digest and not key.endswith(("/", "*")))
                yield own, digest if is_portable else state(own).digest
