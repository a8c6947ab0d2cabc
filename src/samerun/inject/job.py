"""What a launched process is asked to do, passed on to all its descendants through the environment."""

import importlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

VARIABLE = "SAMERUN_JOB"
SITE_FOLDER = str(Path(__file__).with_name("site"))
_SANDBOX = "samerun.sandbox"

# Module name -> JSON options for that module's `install(options)`, which run in this order.
Job = Mapping[str, Mapping[str, Any]]

_started = False


def environment(job: Job, base: Mapping[str, str]) -> dict[str, str]:
    """`base`, with what makes every Python process under it start `job`."""
    return {**base, "PYTHONPATH": python_path(base), VARIABLE: json.dumps(job)}


def python_path(env: Mapping[str, str]) -> str:
    paths = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path and path != SITE_FOLDER]
    return os.pathsep.join([SITE_FOLDER, *paths])


def import_ahead(env: Mapping[str, str]) -> None:
    """In a parent, which then spares each of its forks the import."""
    if _SANDBOX in json.loads(env.get(VARIABLE, "{}")):
        importlib.import_module(_SANDBOX)


def prepare(argv: Sequence[str], env: dict[str, str]) -> None:
    """Before this process becomes `argv`, which may not be Python, and would then never start its job."""
    if options := json.loads(env.get(VARIABLE, "{}")).get(_SANDBOX):
        importlib.import_module(_SANDBOX).prepare(options, argv, env)


def start() -> None:
    """Install the job that the environment holds, if there is one. Safe to call twice."""
    global _started
    if _started or VARIABLE not in os.environ:
        return
    _started = True
    for module, options in json.loads(os.environ[VARIABLE]).items():
        importlib.import_module(module).install(options)
