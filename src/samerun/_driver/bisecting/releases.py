"""One package's releases as versions. Each is installed into a scratch folder that goes before the environment."""

import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from importlib.metadata import distributions
from itertools import pairwise
from pathlib import Path
from typing import Any

from packaging import version as numbers
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidName, canonicalize_name

from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun._driver.bisecting.versions import Prepared, Version
from samerun._driver.launch import Command
from samerun._driver.launch.command import Venue
from samerun._driver.launch.launcher import python_of

# Each of their releases is compiled for one release of torch.
_BUILT_FOR_TORCH = ("torchvision", "torchaudio", "torch-xla")
# Of pip's own settings, those hold that say where packages come from, and not what to do with the environment.
_SWITCHED_OFF = ("USER", "REQUIRE_VIRTUALENV", "UPGRADE", "IGNORE_INSTALLED", "FORCE_REINSTALL", "QUIET")
_PIP_SETTINGS = {f"PIP_{name}": "0" for name in _SWITCHED_OFF}
_NEAREST = 3


class Installed(Prepared):
    def __init__(self, version: Version, folder: Path, others: Mapping[str, str]) -> None:
        super().__init__(version, folder)
        # By this name, the script's processes know it for a library and not for the user's code.
        self.packages = folder / "site-packages"
        self._others = others

    def command(self, given: Command) -> Command:
        earlier = {**os.environ, **given.env}.get("PYTHONPATH")
        path = os.pathsep.join(filter(None, [str(self.packages), earlier]))
        return dataclasses.replace(given, venue=Venue(env={"PYTHONPATH": path}))

    def lasting(self, text: str) -> str:
        return text.replace(f"{self.packages}/", f"{self.version.name.replace(' ', '-')}/")

    def label(self, file: str) -> str:
        return self.lasting(file)

    def users_path(self, path: str) -> str | None:
        return None if Path(path).is_relative_to(self.packages) else path

    def is_among(self, imported: Collection[str]) -> bool:
        own = (one for one in distributions(path=[str(self.packages)]) if one.name not in self._others)
        tops = {str(self.packages / file.parts[0]) for one in own for file in one.files or ()}
        return any(f"{path}/".startswith(f"{top}/") for top in tops for path in imported)

    def vouched(self, result: Result) -> Result:
        if not self._others:
            return result
        listed = ", ".join(f"{name} {number}" for name, number in sorted(self._others.items()))
        notice = f"{self.version.name} ran with {listed}, which it needs and your environment does not have."
        return dataclasses.replace(result, notices=(*result.notices, notice))


class Releases:
    """As pip sees them, with its own settings, for the Python that runs `command`."""

    noun = "release"

    def __init__(self, package: str, command: Command, progress: Callable[[str, None], None]) -> None:
        try:
            self._key = canonicalize_name(package, validate=True)
        except InvalidName:
            raise SamerunError(f"--package takes a name as pip knows it, such as transformers: {package!r}.") from None
        self.package: str | None = package
        self._python, self._env = python_of(command), {**os.environ, **command.env, **_PIP_SETTINGS}
        progress(f"listing the releases of {package}", None)
        listed = json.loads(self._pip("list", "--format=json"))
        self._installed = {canonicalize_name(one["name"]): one for one in listed}
        self._releases = self._listed()

    def named(self, release: str) -> Version:
        try:
            wanted = numbers.Version(release)
        except numbers.InvalidVersion:
            raise self._unknown(release, self._releases[-2 * _NEAREST :]) from None
        if wanted not in self._releases and not self._is_installed(wanted):
            try:
                # The list leaves out a release that was yanked, which can still be had by its number.
                self._pip("install", "--dry-run", "--no-deps", "--report", os.devnull, f"{self._key}=={wanted}")
            except _PipFailure:
                below = [one for one in self._releases if one < wanted][-_NEAREST:]
                above = [one for one in self._releases if one > wanted][:_NEAREST]
                raise self._unknown(release, below + above) from None
        return self._version(next((one for one in self._releases if one == wanted), wanted))

    def current(self) -> Version:
        if self._key not in self._installed:
            raise SamerunError(f"{self.package} is not installed for {self._python}, so give --bad a release.")
        return self.named(numbers.Version(self._installed[self._key]["version"]).public)

    def identity(self) -> object:
        return self._key, self._python

    def notices(self, *ends: Version) -> list[str]:
        return []

    def ancestor(self, one: Version, other: Version) -> Version | None:
        return min(one, other, key=lambda version: numbers.Version(version.id))

    def parents(self, version: Version) -> list[Version]:
        """Releases form one line, with no branch to look into."""
        return []

    def history(self, old: Version, new: Version) -> dict[Version, list[Version]]:
        first, last = numbers.Version(old.id), numbers.Version(new.id)
        with_previews = first.is_prerelease or last.is_prerelease
        between = [one for one in self._releases if first < one < last and (with_previews or not one.is_prerelease)]
        line = [old, *map(self._version, between), new]
        return {version: [parent] for parent, version in pairwise(line)}

    def prepare(self, version: Version, folder: Path) -> Prepared:
        if self._is_installed(numbers.Version(version.id)) and self._key == "torch":
            return Prepared(version)
        folder.mkdir(parents=True)
        try:
            others = self._needs(version, folder)
            installed = Installed(
                version, folder, {one["metadata"]["name"]: one["metadata"]["version"] for one in others}
            )
            wanted = [f"{self._key}=={version.id}", *map(_requirement, others)]
            self._pip(
                "install", "--no-deps", "--no-compile", "--target", str(installed.packages), *wanted, temporary=folder
            )
        except _PipFailure as failure:
            shutil.rmtree(folder, ignore_errors=True)
            raise SamerunError(f"{version.name} does not install: {failure}") from None
        return installed

    def _needs(self, version: Version, folder: Path) -> list[dict[str, Any]]:
        """The other packages that the environment lacks for it, or has in a release that will not do."""
        wanted = [f"{self._key}=={version.id}"]
        torch = self._installed.get(canonicalize_name("torch"))
        if self._key == "torch":
            wanted += [name for name in _BUILT_FOR_TORCH if name in self._installed]
        else:
            # With none installed, no release at all will do.
            (folder / "torch.txt").write_text(f"torch=={torch['version']}\n" if torch else "torch<0\n")
            wanted += ["--constraint", str(folder / "torch.txt")]
        try:
            self._pip("install", "--dry-run", "--report", str(folder / "report.json"), *wanted, temporary=folder)
        except _PipFailure as failure:
            if self._key != "torch" and (needs := re.search(r"\S+ \S+ depends on torch\b(?!-).*", failure.output)):
                have = f"torch {torch['version']}" if torch else "no torch"
                raise _PipFailure(f"{needs[0]}, and you have {have}. samerun installs no second one.") from None
            raise
        report: dict[str, Any] = json.loads((folder / "report.json").read_bytes())
        return [
            one for one in report["install"] if canonicalize_name(one["metadata"]["name"]) not in (self._key, "torch")
        ]

    def _is_installed(self, release: numbers.Version) -> bool:
        own = self._installed.get(self._key, {})
        is_release = bool(own) and "editable_project_location" not in own
        return is_release and SpecifierSet(f"=={release}").contains(own["version"], prereleases=True)

    def _version(self, release: numbers.Version) -> Version:
        return Version(str(release), f"{self.package} {release}")

    def _listed(self) -> list[numbers.Version]:
        try:
            said = self._pip("index", "versions", "--pre", self._key)
        except _PipFailure as failure:
            raise SamerunError(f"pip finds no release of {self.package!r} for {self._python}: {failure}") from None
        found = set()
        for text in said.partition("Available versions:")[2].partition("\n")[0].split(","):
            # Old projects have numbers from before there were rules for them.
            if re.fullmatch(numbers.VERSION_PATTERN, text.strip(), re.VERBOSE | re.IGNORECASE):
                found.add(numbers.Version(numbers.Version(text).public))
        return sorted(found)

    def _unknown(self, release: str, nearest: list[numbers.Version]) -> SamerunError:
        return SamerunError(
            f"{self.package} has no release {release!r} for this Python. "
            f"The nearest are {', '.join(map(str, nearest))}."
        )

    def _pip(self, *words: str, temporary: Path | None = None) -> str:
        """It is samerun's own pip, so the other environment needs none."""
        pip = [sys.executable, "-m", "pip", "--python", self._python, "--disable-pip-version-check", "--no-input"]
        with subprocess.Popen(
            [*pip, *words],
            env=self._env | ({"TMPDIR": str(temporary)} if temporary else {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                output, errors = process.communicate()
            except KeyboardInterrupt:
                # It starts another Python, which would go on filling the folder that is about to be removed.
                os.killpg(process.pid, signal.SIGKILL)
                raise
        if process.returncode:
            lines = errors.strip().splitlines() or [f"pip exited with {process.returncode}"]
            said = next((line for line in lines if line.lower().startswith("error:")), lines[-1])
            raise _PipFailure(re.sub(r"(?i)^error: | \(from versions: .*\)", "", said), output)
        return output


def _requirement(entry: Mapping[str, Any]) -> str:
    """One that was asked for by its address must not be looked up by its name."""
    name, source = entry["metadata"]["name"], entry["download_info"]
    if not entry["is_direct"]:
        return f"{name}=={entry['metadata']['version']}"
    url = f"{vcs['vcs']}+{source['url']}@{vcs['commit_id']}" if (vcs := source.get("vcs_info")) else source["url"]
    return f"{name} @ {url}" + (f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else "")


class _PipFailure(SamerunError):
    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output
