"""A Python child gets the overlay even when the script gives it an environment, or a PYTHONPATH, of its own."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from samerun._agent.hooks.intercept import Call, Layer, intercept, original
from samerun._agent.sandbox.confinement import MARK
from samerun._core import jobs
from samerun._core.jobs import Sandbox
from samerun._core.overlay import Layout, Plan

# Where each takes the environment.
_STARTERS = {"subprocess:Popen.__init__": 11, "os:execve": 2, "os:posix_spawn": 2, "os:posix_spawnp": 2}
_NEEDED = ("PYTHONPATH", jobs.VARIABLE, MARK, "TMPDIR")


def install(job: Sandbox, layout: Layout, plan: Plan) -> None:
    only_sandbox = jobs.encode(jobs.Job(sandbox=job))

    def completed(given: Mapping[Any, Any]) -> dict[str, str]:
        env = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        if env.get("TMPDIR") == plan.users_temporary and "TMPDIR" in plan.variables:
            env.pop("TMPDIR", None)
        env = {**plan.variables, jobs.VARIABLE: only_sandbox, MARK: str(layout.folder), **env}
        return {**env, "PYTHONPATH": jobs.python_path(env)}

    def start(position: int, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > position and args[position] is not None:
            args = (*args[:position], completed(args[position]), *args[position + 1 :])
        elif kwargs.get("env") is not None:
            kwargs["env"] = completed(kwargs["env"])
        return call(*args, **kwargs)

    def change(call: Call, name: Any, *value: Any) -> None:
        """Children that are given no environment inherit this one, and not `os.environ`."""
        call(name, *value)
        if (name := os.fsdecode(name)) in _NEEDED and name in (env := completed({name: value[0]} if value else {})):
            original(os.putenv)(name, env[name])

    for target, position in _STARTERS.items():
        intercept(target, Layer.SANDBOX, functools.partial(start, position))
    intercept("os:putenv", Layer.SANDBOX, change)
    intercept("os:unsetenv", Layer.SANDBOX, change)
