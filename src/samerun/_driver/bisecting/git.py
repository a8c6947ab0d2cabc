"""Questions to the user's git repository. None writes to its work tree, index or refs."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from samerun._core.errors import SamerunError

# A hook or a monitor would act for the user's work tree, and a split or sparse index would be written beside theirs.
_OPTIONS = (
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=false",
    "core.splitIndex=false",
    "core.sparseCheckout=false",
    "index.sparse=false",
    "log.showSignature=false",
)
# In a git hook these are set, and would lead every command to the user's repository.
LOCATING_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


class GitFailure(SamerunError):
    pass


def git(folder: Path, *words: str, env: Mapping[str, str] | None = None) -> str:
    options = [word for option in _OPTIONS for word in ("-c", option)]
    variables = {name: value for name, value in os.environ.items() if name not in LOCATING_VARIABLES}
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *options, *words],
            cwd=folder,
            env={**variables, **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except FileNotFoundError:
        raise SamerunError("Revisions need git, which is not on PATH.") from None
    if done.returncode:
        raise GitFailure(f"git {words[0]} failed in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


@dataclass(frozen=True)
class Repository:
    tree: Path
    git_dir: Path

    @classmethod
    def around(cls, folder: Path) -> "Repository":
        try:
            tree, git_dir = (git(folder, "rev-parse", flag) for flag in ("--show-toplevel", "--absolute-git-dir"))
        except GitFailure as error:
            said = str(error).partition("fatal: ")[2].partition("\n")[0]
            raise SamerunError(f"Revisions need a git repository, and git finds none for {folder}: {said}") from None
        return cls(Path(tree).resolve(), Path(git_dir))

    def ask(self, *words: str, tree: Path | None = None, index: Path | None = None) -> str:
        """With `tree` and `index` in the place of the user's, if given."""
        env = {"GIT_DIR": str(self.git_dir), "GIT_WORK_TREE": str(tree or self.tree)}
        return git(tree or self.tree, *words, env=env | ({"GIT_INDEX_FILE": str(index)} if index else {}))

    def paths(self, *words: str) -> list[str]:
        return [path for path in self.ask(words[0], "-z", *words[1:]).split("\0") if path]

    def commit(self, revision: str) -> str:
        try:
            # In two steps, since a suffix would become part of a search such as ":/fix".
            found = self.ask("rev-parse", "--verify", "--end-of-options", revision)
            commit = self.ask("rev-parse", "--verify", "--end-of-options", f"{found}^{{commit}}")
        except GitFailure:
            commit = ""
        if not commit.isalnum():
            is_shallow = self.ask("rev-parse", "--is-shallow-repository") == "true"
            advice = "This clone is shallow: run `git fetch --unshallow`." if is_shallow else "See `git log --all`."
            raise SamerunError(f"{revision!r} is not a revision of the repository in {self.tree}. {advice}")
        return commit

    def has_uncommitted_changes(self) -> bool:
        return bool(self.ask("status", "--porcelain", "--untracked-files=no", "--ignore-submodules=untracked"))

    def merge_base(self, one: str, other: str) -> str | None:
        try:
            return self.ask("merge-base", one, other)
        except GitFailure:
            return None
