"""A scratch checkout of one revision, with the user's untracked files and the project's neighbours around it."""

import contextlib
import dataclasses
import filecmp
import itertools
import json
import os
import re
import shutil
from pathlib import Path

from samerun._core.checkout import COMPILED, READ, counterpart
from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun._core.input_log import read_lines
from samerun._core.jobs import Checkout, Job
from samerun._driver.bisecting.git import LOCATING_VARIABLES, GitFailure, Repository, git
from samerun._driver.bisecting.versions import Prepared, Version
from samerun._driver.checking.coverage import doubted
from samerun._driver.launch import Command
from samerun._driver.launch.command import Venue, script_of

# Copied, since a script finds the project from its own real path.
_SCRIPTS = (".py", ".sh", ".bash")
_NATIVE = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".hip", ".pyx", ".pxd", ".rs", ".f90")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
# A larger untracked folder is one link. A smaller one is made again, as `os.walk` and `shutil.rmtree` refuse links.
_MOST_MIRRORED = 5000
# Imports are redirected inside the script's processes. With these as they are, revisions share a warm interpreter.
_LEFT_ALONE = ("PYTHONPATH", "PWD", "OLDPWD", "HOME", "TMPDIR", "_")
_SUBMODULE, _LINK = "160000", "120000"


class CheckedOut(Prepared):
    """It lies at the working tree's own path below `folder`/root, so that a path such as ../data leads on."""

    def __init__(self, repository: Repository, version: Version, folder: Path) -> None:
        super().__init__(version, folder)
        self._tree, self._root, self._scratch = repository.tree, folder / "root", folder.parent
        self._copy = self._root / self._tree.relative_to("/")
        self._notes = folder / "notes" / "notes.jsonl"
        # With the suffix .json, the paths in `changed` would be taken for files that the script may read.
        self._job = Checkout(str(self._tree), str(self._copy), str(folder / "changed"), str(self._notes))
        # Real paths in the working tree: of the revision's files, and of those that are not as in the revision.
        self._tracked: set[str] = set()
        self._changed: set[str] = set()
        try:
            self._notes.parent.mkdir(parents=True)
            self._fill(repository, version.id)
            self._link_neighbours()
            Path(self._job.changed).write_text(json.dumps([*self._changed, *(Path(p).name for p in self._changed)]))
        except OSError as error:
            raise SamerunError(f"Cannot check out {version.name} in {self._scratch}: {error}.") from None

    def command(self, given: Command) -> Command:
        cwd = self._in_copy(Path.cwd())
        program, *words = map(self._led_here, given.argv)
        if os.sep in program and (cwd / program).parent.resolve() == Path(program).parent.resolve():
            # Such as .venv/bin/python, which should not take its environment for a new one.
            program = os.path.abspath(program)  # noqa: PTH100
        if (script := script_of([program, *words])) and not (cwd / script).exists():
            raise SamerunError(
                f"{self.version.name} has no {self.lasting(script)}. A script that git does not track runs at every "
                "revision."
            )
        self._notes.unlink(missing_ok=True)
        variables = {name: value for name, value in {**os.environ, **given.env}.items() if name not in _LEFT_ALONE}
        env = {name: moved for name, value in variables.items() if (moved := self._led_here(value)) != value}
        env = {name: value for name, value in env.items() if name not in LOCATING_VARIABLES}
        venue = Venue(cwd, env, Job(checkout=self._job), (str(self._notes.parent),))
        return dataclasses.replace(given, argv=(program, *words), venue=venue)

    def lasting(self, text: str) -> str:
        return text.replace(str(self._root), "")

    def label(self, file: str) -> str:
        """The working tree's file where that is the same, and else as `git show` names it."""
        if not Path(file).is_relative_to(self._copy):
            return self.lasting(file)
        path = os.path.normpath(self.lasting(file))
        return f"{self.version.name}:{Path(path).relative_to(self._tree)}" if path in self._changed else path

    def users_path(self, path: str) -> str | None:
        own = self.lasting(path)
        return None if own != path and own in self._tracked else own

    def vouched(self, result: Result) -> Result:
        notes = dict(read_lines(self._notes))
        if read := next((path for path, kind in notes.items() if kind == READ), None):
            raise SamerunError(
                f"The run of {self.version.name} read {read} from your working tree, where it is not as in that "
                "revision. Name it by a relative path, by one from `__file__`, or in the command."
            )
        compiled = [path for path, kind in notes.items() if kind == COMPILED]
        sources = sorted(path for path in self._changed if path.endswith(_NATIVE))
        if not (compiled and sources):
            return result
        reason = (
            f"{Path(compiled[0]).name} was compiled in the working tree, and {self.version.name} has another "
            f"{Path(sources[0]).name}"
        )
        rows = (doubted(row, reason) if row.status != "absent" else row for row in result.coverage)
        return dataclasses.replace(result, coverage=tuple(rows))

    def _in_copy(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def _is_inside(self, path: Path) -> bool:
        """What is made through a link of the revision's could land among the user's files."""
        return os.path.realpath(path) == str(path)

    def _led_here(self, text: str) -> str:
        """With each absolute path into the working tree, also inside an option or `sh -c '...'`, led to the copy."""
        tops = {str(self._tree), *_spellings(self._tree)}
        pattern = rf"(?<![\w./~-])(?:{'|'.join(map(re.escape, tops))})(?![\w.-])(?:/[^\s'\":;,]*)?"
        return re.sub(pattern, lambda path: _keeping_the_slash(path[0], counterpart(self._job, path[0])), text)

    def _fill(self, repository: Repository, commit: str) -> None:
        copy = self._in_copy(repository.tree)
        copy.mkdir(parents=True, exist_ok=True)
        # Through the user's repository, whose filters (LFS) and promised objects a clone would not have.
        _start_repository(repository, commit, copy)
        repository.ask("read-tree", commit, tree=copy, index=copy / ".git" / "index")
        repository.ask("checkout-index", "--all", "--index", tree=copy, index=copy / ".git" / "index")
        listing = repository.ask("ls-tree", "-r", "-z", commit, tree=copy).split("\0")
        entries = {path: about.split() for about, _, path in (line.partition("\t") for line in listing if line)}
        self._tracked.update(str(repository.tree / path) for path in entries)
        for path, (mode, _, pinned) in entries.items():
            if mode == _LINK and (link := copy / path).is_symlink() and link.readlink().is_relative_to(self._tree):
                aim = self._in_copy(link.readlink())
                link.unlink()
                link.symlink_to(aim)
            elif mode == _SUBMODULE and (inner := _submodule(repository, path)):
                try:
                    self._fill(inner, pinned)
                except GitFailure:
                    raise SamerunError(
                        f"{self.version.name} needs commit {pinned[:10]} of the submodule {path}, which is not here. "
                        "Run `git fetch` in that submodule."
                    ) from None
        if not (repository.tree / ".git").exists():
            self._changed.update(str(repository.tree / path) for path in entries)
            return
        suspects = repository.paths("diff-index", "--name-only", "--no-renames", "--ignore-submodules=all", commit)
        self._changed.update(str(repository.tree / p) for p in suspects if not _alike(repository.tree / p, copy / p))
        if Path.cwd().is_relative_to(repository.tree) and self._is_inside(self._in_copy(Path.cwd())):
            self._in_copy(Path.cwd()).mkdir(parents=True, exist_ok=True)
        for path in repository.paths("ls-files", "--others", "--directory"):
            self._share(repository.tree / path, _is_small(repository.tree / path))

    def _share(self, source: Path, is_small: bool) -> None:
        """What the revision has itself comes first."""
        target = self._in_copy(source)
        if source.name in ("__pycache__", ".samerun"):
            return
        is_folder = source.is_dir() and not source.is_symlink()
        is_whole = source == self._scratch or any(os.path.lexists(source / mark) for mark in _ENVIRONMENT_MARKS)
        # A folder may be unreadable, or a file in the revision.
        with contextlib.suppress(PermissionError, FileExistsError, NotADirectoryError, FileNotFoundError):
            if not self._is_inside(target):
                return
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_symlink() and (aim := Path(os.path.realpath(source))).is_relative_to(self._tree):
                target.symlink_to(self._in_copy(aim))
            elif is_folder and (target.is_dir() or (is_small and not is_whole)):
                children = list(source.iterdir())
                target.mkdir(exist_ok=True)
                for child in children:
                    self._share(child, is_small or _is_small(child))
            elif source.suffix in _SCRIPTS and source.is_file() and not target.exists():
                shutil.copy2(source, target)
            else:
                target.symlink_to(source)

    def _link_neighbours(self) -> None:
        for folder in self._tree.parents:
            with contextlib.suppress(PermissionError):
                for neighbour in folder.iterdir():
                    if not self._tree.is_relative_to(neighbour):
                        self._in_copy(neighbour).symlink_to(neighbour)


def _start_repository(repository: Repository, commit: str, copy: Path) -> None:
    """So that a script which asks git for its commit hears this one."""

    def place_of(name: str) -> Path:
        return copy / repository.ask("rev-parse", "--git-path", name, tree=copy)

    hashing = repository.ask("rev-parse", "--show-object-format", tree=copy)
    git(copy, "init", "--quiet", "--template=", f"--object-format={hashing}")
    (copy / ".git/objects/info/alternates").write_bytes(os.fsencode(f"{place_of('objects')}\n"))
    if (shallow := place_of("shallow")).exists():
        shutil.copyfile(shallow, copy / ".git/shallow")
    git(copy, "update-ref", "--no-deref", "HEAD", commit)
    if tags := repository.ask("for-each-ref", "--format=%(objectname) %(refname)", "refs/tags", tree=copy):
        (copy / ".git/packed-refs").write_bytes(os.fsencode(f"{tags}\n"))


def _submodule(repository: Repository, path: str) -> Repository | None:
    """None for one that the user has never fetched, which stays empty here too."""
    if (repository.tree / path / ".git").exists():
        return Repository.around(repository.tree / path)
    # Git keeps one that has since been removed.
    kept = repository.git_dir / "modules" / path
    return Repository(repository.tree / path, kept) if (kept / "HEAD").exists() else None


def _spellings(tree: Path) -> list[str]:
    """The tree's path as the user's shell has it, if that goes through a link."""
    shell = Path(os.environ.get("PWD", tree))
    return [str(path) for path in (shell, *shell.parents) if path.is_absolute() and path.resolve() == tree]


def _keeping_the_slash(path: str, moved: str | None) -> str:
    return path if moved is None else moved + "/" * path.endswith("/")


def _alike(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


def _is_small(folder: Path) -> bool:
    counts = itertools.accumulate(len(folders) + len(files) for _, folders, files in os.walk(folder))
    return folder.is_symlink() or all(count <= _MOST_MIRRORED for count in counts)
