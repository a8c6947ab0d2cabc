"""Whether a mutant matters, from plain runs on two processes. None of samerun's checking takes part.

A mutant counts if it runs to its end, and saves other weights or reports other evaluation values than the original,
both as it stands and with its draws pinned.

Pinning rules out "merely other random draws". Seeds are never mutated, but a change may still shift a generator: one
more draw for a picture, a shuffled evaluation, another number of workers. In a pinned run every place that draws from
a torch generator has a stream of its own, and loaders have no workers, so a shift reaches no other place. What is left
is one place that draws the same amount in other portions, as when smaller micro-batches make up the same batch. Such
a mutant is left out too, if it takes as many steps. Where in doubt, a mutant does not count.

A script must keep to these conventions:
- It ends by saving its weights and moving averages, in dictionaries, with `torch.save(..., "final.pt")`.
- It names evaluation values `val_...`, `valid_...`, `eval_...` or `test_...`, in its output or in a .jsonl or .csv
  file. No other text is compared, so a training log's wording and frequency do not count.
- It passes a seed to its own functions as `seed=`. Python's and numpy's generators are not pinned, so each of those
  serves one purpose.
"""

import ast
import csv
import hashlib
import importlib.metadata
import itertools
import json
import math
import os
import re
import tempfile
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np

from samerun._core.jobs import Job
from samerun._driver.launch import Launcher, Running, script_command

PROCESSES = 2
COUNTING = ("other weights", "other reported values")
# Raise it with any change to the method, to void cached answers.
_METHOD_VERSION = 2
# Relative. Summing in another order moves these scripts' results by far less.
_ROUNDING = 2e-5
_MOST_CPU_SECONDS = 90
_MOST_IDLE_SECONDS = 30
_REPORTED = re.compile(r"\b((?:val|valid|eval|test)[_/]\w+)['\":= ]+(-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))")
# A table that has lost its header may hold the same numbers.
_UNLABELLED = [("", "")]
_TIMES = re.compile(r"runtime|per_second")


class RunFailed(Exception):
    pass


@dataclass(frozen=True)
class Outcome:
    weights: dict[str, np.ndarray]
    # For each kind of file that holds any: each value's name and text.
    reported: dict[str, list[tuple[str, str]]]
    # For each rank of a pinned run: its steps, and each place's calls and numbers.
    draws: list[dict]


class Truth:
    """Thread-safe. Answers are kept in `cache`, under the two sources, so that editing a script voids only its own."""

    def __init__(self, launcher: Launcher, cache: Path) -> None:
        self._launcher = launcher
        self._cache = cache
        self._answers: dict[str, str] = json.loads(cache.read_text()) if cache.exists() else {}
        self._originals: dict[str, tuple[Outcome, Outcome]] = {}
        self._original_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._lock = threading.Lock()

    def effect(self, original: str, mutant: str) -> str:
        """One of COUNTING, or the reason why the mutant does not count."""
        subject = json.dumps([_METHOD_VERSION, importlib.metadata.version("torch"), original, mutant])
        key = hashlib.sha256(subject.encode()).hexdigest()[:20]
        if key not in self._answers:
            answer = self._measure(original, mutant)
            with self._lock:
                self._answers[key] = answer
                self._cache.parent.mkdir(parents=True, exist_ok=True)
                draft = self._cache.with_suffix(f".{os.getpid()}")
                draft.write_text(json.dumps(self._answers, indent=0))
                draft.replace(self._cache)
        return self._answers[key]

    def _measure(self, original: str, mutant: str) -> str:
        plain, pinned = self._outcomes_of_original(original)
        try:
            if not difference(plain, run(self._launcher, mutant, pinned=False)):
                return "no effect"
            pinned_mutant = run(self._launcher, mutant, pinned=True)
        except RunFailed:
            return "does not finish"
        found = difference(pinned, pinned_mutant)
        return found if found and not _draws_in_other_portions(pinned, pinned_mutant) else "only other draws"

    def _outcomes_of_original(self, source: str) -> tuple[Outcome, Outcome]:
        with self._lock:
            lock = self._original_locks[source]
        with lock:
            if source not in self._originals:
                plain, pinned, again = (run(self._launcher, source, pinned=pin) for pin in (False, True, True))
                title = source.partition("\n")[0]
                if difference(pinned, again):
                    raise ValueError(f"This script does not repeat itself, so every mutant would count: {title}")
                if not plain.reported:
                    raise ValueError(f"This script reports no evaluation value under a known name: {title}")
                self._originals[source] = plain, pinned
            return self._originals[source]


def run(launcher: Launcher, source: str, *, pinned: bool) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="samerun-truth-") as name:
        folder = Path(name)
        script = folder / "train.py"
        script.write_text(_witnessed(source, name, pinned))
        job = Job(keeps_process_groups=True)
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        command = script_command([str(script)], PROCESSES)
        running = launcher.start(command, job, logs=folder, cwd=folder, env={"PYTHONPATH": path})
        try:
            finished = _finishes(running)
        finally:
            running.stop()
        if not finished or not (folder / "weights.npz").exists():
            raise RunFailed("\n".join(running.output(rank) for rank in range(PROCESSES)))
        with np.load(folder / "weights.npz") as arrays:
            weights = dict(arrays)
        draws = [json.loads((folder / f"draws-{rank}.json").read_text()) for rank in range(PROCESSES) if pinned]
        return Outcome(weights, reported_values(folder), draws)


def _witnessed(source: str, folder: str, pinned: bool) -> str:
    """After the imports, so that a warm parent can still make them, and on their line, so that no line moves."""
    statements = [node for node in ast.parse(source).body if not isinstance(getattr(node, "value", None), ast.Constant)]
    imports = itertools.takewhile(lambda node: isinstance(node, ast.Import | ast.ImportFrom), statements)
    lines, last = source.split("\n"), max(node.end_lineno for node in imports) - 1
    lines[last] += (
        f"; __import__('importlib').import_module('mutation.witness').install({folder!r}, __file__, {pinned})"
    )
    return "\n".join(lines)


def _finishes(running: Running) -> bool:
    """Bounded by CPU time and by idleness, since the time on the clock depends on the machine's load."""
    used, checked, progressed = 0.0, time.monotonic(), time.monotonic()
    while None in (codes := running.exit_codes()) and not any(codes):
        time.sleep(0.03)
        if (now := time.monotonic()) - checked > 2:
            before, used, checked = used, running.cpu_seconds(), now
            # Nothing is used while the warm parent is still importing.
            if used == 0 or used - before > 0.05:
                progressed = now
            if used > _MOST_CPU_SECONDS or now - progressed > _MOST_IDLE_SECONDS:
                return False
    return not any(codes)


def reported_values(folder: Path) -> dict[str, list[tuple[str, str]]]:
    reported = {}
    for kind in ("log", "jsonl", "csv"):
        texts = [file.read_text() for file in sorted(folder.rglob(f"*.{kind}"))]
        if kind == "csv" and any(text[:1].isdigit() for text in texts):
            reported[kind] = _UNLABELLED
        elif kind == "csv":
            rows = [row for text in texts for row in csv.DictReader(text.splitlines())]
            texts = [f"{column}={value}" for row in rows for column, value in row.items()]
        if values := [found for text in texts for found in _REPORTED.findall(text) if not _TIMES.search(found[0])]:
            reported[kind] = values
    return reported


def difference(original: Outcome, mutant: Outcome) -> str | None:
    if not _equal_weights(original.weights, mutant.weights):
        return "other weights"
    # A mutant that only switches on one more logger reports nothing new.
    pairs = ((values, mutant.reported.get(kind, [])) for kind, values in original.reported.items())
    if not all(others == _UNLABELLED or _equal_reports(values, others) for values, others in pairs):
        return "other reported values"
    return None


def _equal_reports(one: list[tuple[str, str]], other: list[tuple[str, str]]) -> bool:
    return len(one) == len(other) and all(
        name == other_name and _equal_texts(text, other_text)
        for (name, text), (other_name, other_text) in zip(one, other, strict=True)
    )


def _equal_weights(one: dict[str, np.ndarray], other: dict[str, np.ndarray]) -> bool:
    # A tensor that only one side saves may be a buffer that both hold. If it matters, it moves the others too.
    names = [name for name in one if name in other]
    if not names or any(one[name].shape != other[name].shape for name in names):
        return False
    first, second = (np.concatenate([weights[name].ravel() for name in names]) for weights in (one, other))
    return bool(np.linalg.norm(first - second) <= _ROUNDING * np.linalg.norm(first))


def _equal_texts(one: str, other: str) -> bool:
    if not (math.isfinite(float(one)) and math.isfinite(float(other))):
        return one == other
    # Rounding may tip the last printed digit. A short text such as 0.5 is an exact value, not a rounded one.
    last_digit = 10.0 ** min(-4, *(Decimal(text).as_tuple().exponent for text in (one, other)))
    return math.isclose(float(one), float(other), rel_tol=_ROUNDING, abs_tol=1.5 * last_digit)


def _draws_in_other_portions(one: Outcome, other: Outcome) -> bool:
    def equal(field: str) -> bool:
        return all(first[field] == second[field] for first, second in zip(one.draws, other.draws, strict=True))

    return equal("steps") and equal("numbers") and not equal("calls")
