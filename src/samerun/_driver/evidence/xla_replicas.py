"""XLA's replicas reduce inside their graphs and need no process group, so no record says how they work together."""

from samerun._driver.records.run import Run, Runs

_WITHIN_ONE_REPLICA = ("stale-optimizer", "untied-weights", "lost-updates", "frozen-noise", "missing-sync")


def _has_several(run: Run | None) -> bool:
    return run is not None and run.world == 1 and sum(bool(s.process.replica and s.steps) for s in run.streams) > 1


def obstacle(runs: Runs, code: str = "") -> str | None:
    """Why this rule, or the replay, would take one replica for the whole run."""
    if code in _WITHIN_ONE_REPLICA or not (_has_several(runs.candidate) or _has_several(runs.reference)):
        return None
    return "XLA replicas without a process group cannot be compared with each other; check one device"
