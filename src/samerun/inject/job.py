"""What a launched process is asked to do, passed on to all its descendants through the environment."""

import importlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

VARIABLE = "SAMERUN_JOB"
SITE_FOLDER = str(Path(__file__).with_name("site"))

# Module name -> JSON options for that module's `install(options)`, which run in this order.
Job = Mapping[str, Mapping[str, Any]]

_started = False


def environment(job: Job, base: Mapping[str, str]) -> dict[str, str]:
    """`base`, with what makes every Python process under it start `job`."""
    paths = [path for path in base.get("PYTHONPATH", "").split(os.pathsep) if path and path != SITE_FOLDER]
    return {**base, "PYTHONPATH": os.pathsep.join([SITE_FOLDER, *paths]), VARIABLE: json.dumps(job)}


def start() -> None:
    """Install the job that the environment holds, if there is one. Safe to call twice."""
    global _started
    if _started or VARIABLE not in os.environ:
        return
    _started = True
    for module, options in json.loads(os.environ[VARIABLE]).items():
        importlib.import_module(module).install(options)
