"""Starts samerun's job in each Python process that has this folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

_HERE = Path(__file__).parent


def _execute(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    # Loaded by path: this interpreter may have another samerun installed, or none.
    _execute(importlib.machinery.PathFinder.find_spec("samerun", [str(_HERE.parents[2])]))
    from samerun._agent.warm_start import handover

    handover.offer()

    from samerun._agent.start import start

    start()


try:
    _execute(importlib.machinery.PathFinder.find_spec("sitecustomize", [p for p in sys.path if Path(p) != _HERE]))
finally:
    if sys.version_info[:2] >= (3, 10):  # noqa: UP036  (the job may start any Python on the machine)
        try:
            _start()
        except Exception as error:
            # Python would carry on after any other exception here, with no overlay protecting the user's files.
            raise SystemExit(f"samerun could not start inside this process: {error!r}") from error
