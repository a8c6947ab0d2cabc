"""samerun's side of the parent processes: which one serves a request, and how many stay alive."""

import dataclasses
import itertools
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from samerun._core import jobs
from samerun._core.launch.leading_imports import FRAMEWORKS, library_of
from samerun._core.launch.request import Request, matters_at_import, send
from samerun._driver.launch.process_count import is_launcher

# An expression, so that it leaves no name in the __main__ that scripts then run in.
_SERVE = "__import__('samerun._agent.warm_start.parent', fromlist=['main']).main()"
_MOST_PARENTS = 12


class _Key(NamedTuple):
    python: tuple[Path, Path] | None
    cwd: str = os.sep
    # RANK is among these, so ranks never share a parent, nor therefore a hash seed.
    variables: frozenset[tuple[str, str]] = frozenset()
    frameworks: frozenset[str] = frozenset()
    # Keeps apart those processes of one command that no variable does.
    place: int = 0


class Parent:
    def __init__(self, python: str, env: Mapping[str, str], cwd: str) -> None:
        env = jobs.environment(jobs.Job(), env)
        del env[jobs.VARIABLE]
        self._requests, requests = socket.socketpair()
        self._lifeline, lifeline = socket.socketpair()
        with requests, lifeline:
            passed = (requests.fileno(), lifeline.fileno())
            self.process = subprocess.Popen(
                [python, "-c", _SERVE, *map(str, passed)],
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=passed,
                start_new_session=True,
            )

    def submit(self, request: Request, descriptors: Sequence[int]) -> socket.socket:
        return send(self._requests, request, descriptors)

    def retire(self) -> None:
        """It serves the requests that it has, and leaves when they have ended."""
        self._requests.close()

    def dismiss(self) -> None:
        self.retire()
        self._lifeline.close()

    def wait(self) -> None:
        try:
            self.process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class Pool:
    """Not thread-safe: the launcher holds a lock around it."""

    def __init__(self) -> None:
        self._parents: dict[_Key, Parent] = {}  # least recently used first
        self._retired: list[Parent] = []

    def submit(
        self, request: Request, ranks: int, descriptors: Sequence[int] = (), taken: Collection[Parent] = ()
    ) -> tuple[Parent, socket.socket]:
        """`taken` are the parents of the command's other processes."""
        python = _interpreter(request) if request.preload else None
        if python is None:
            request = dataclasses.replace(request, preload=[])
            key, python, env, cwd = _Key(None), sys.executable, dict(os.environ), os.sep
        else:
            env = request.env_at_import
            cwd = request.cwd if _depends_on_folder(python, env) else os.sep
            frameworks = _frameworks(request)
            key = _Key((Path(python).parent, Path(python).resolve()), cwd, _variables(env, frameworks), frameworks)
            key = self._any_like(key) if is_launcher(request.argv) else key
            keys = (key._replace(place=place) for place in itertools.count())
            key = next(key for key in keys if self._parents.get(key) not in taken)
        parent = self._parents.pop(key, None)
        if parent is not None and parent.process.poll() is not None:
            parent.dismiss()
            parent = None
        self._parents[key] = parent = parent or Parent(python, env, cwd)
        self._trim(max(_MOST_PARENTS, ranks + 2))
        return parent, parent.submit(request, descriptors)

    def _any_like(self, key: _Key) -> _Key:
        """A launcher does not mind further libraries, so the reference's parent will do."""
        alike = (other for other in reversed(self._parents) if other[:3] == key[:3])
        return next((other for other in alike if other.frameworks >= key.frameworks), key)

    def close(self) -> None:
        parents = [*self._parents.values(), *self._retired]
        self._parents, self._retired = {}, []
        for parent in parents:
            parent.dismiss()
        for parent in parents:
            parent.wait()

    def retire_users_of(self, folder: Path) -> None:
        for key in [key for key in self._parents if any(f"{folder}/" in value for _, value in key.variables)]:
            self._retired.append(self._parents.pop(key))
            self._retired[-1].retire()

    def _trim(self, limit: int) -> None:
        while len(self._parents) > limit:
            self._retired.append(self._parents.pop(next(iter(self._parents))))
            self._retired[-1].retire()
        for parent in [parent for parent in self._retired if parent.process.poll() is not None]:
            parent.dismiss()
            self._retired.remove(parent)


def _interpreter(request: Request) -> str | None:
    """Not resolved: a virtual environment's python is a link to another."""
    name = request.argv[0]
    found = shutil.which(str(Path(request.cwd, name)) if os.sep in name else name, path=request.env.get("PATH"))
    return found and str(Path(found).absolute())


def _depends_on_folder(python: str, env: Mapping[str, str]) -> bool:
    if not all(Path(entry).is_absolute() for entry in env["PYTHONPATH"].split(os.pathsep)):
        return True
    # A shim, such as pyenv's, picks the interpreter by the working directory.
    with Path(python).open("rb") as program:
        return program.read(2) == b"#!"


def _variables(env: Mapping[str, str], frameworks: Collection[str]) -> frozenset[tuple[str, str]]:
    """The first rank is like a process with none, except to the frameworks that read the rank as they are imported."""
    unranked = (None,) if "torchmetrics" in frameworks or "lightning_fabric" in frameworks else (None, "0")
    ranks = {(name, env[name]) for name in ("RANK", "LOCAL_RANK") if env.get(name) not in unranked}
    return frozenset({*ranks, *(item for item in env.items() if matters_at_import(item[0]))})


def _frameworks(request: Request) -> frozenset[str]:
    named = FRAMEWORKS.keys() & map(library_of, request.preload)
    return frozenset(named.union(*(FRAMEWORKS[name] for name in named)))
