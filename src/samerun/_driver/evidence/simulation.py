"""What a few sampled ranks in a simulated process group can and cannot show."""

from samerun._driver.records.run import Run, Runs

# They rest on what a rank does by itself, given its number and the size of the group.
_ALWAYS = ("not-distributed", "stale-optimizer", "untied-weights")
# These too, unless the script is set up from what the absent ranks would have sent.
_DATA_AND_SCHEDULE = (
    "duplicate-samples",
    "split-mismatch",
    "repeated-order",
    "global-batch-changed",
    "schedule-pace",
    "schedule-horizon",
    "warmup-share",
    "learning-rate-changed",
    "frozen-noise",
    "shared-noise",
    "shared-augmentation",
    "partial-evaluation",
)


def obstacle(code: str, runs: Runs) -> str | None:
    """Why this check cannot be made, if it is because of the simulation."""
    for run in (runs.candidate, runs.reference):
        if run is None or not run.simulated or code in _ALWAYS:
            continue
        if code not in _DATA_AND_SCHEDULE:
            return f"it needs all {run.world:,} ranks, and the process group was simulated"
        if run.notes("simulated") or run.first.parallel("tensor", "pipeline"):
            return "the script depends on what other ranks send, and the process group was simulated"
    return None


def notices(named: dict[str, Run | None]) -> list[str]:
    return [
        f"The {name}'s {run.world:,} processes are too many for this machine (see --max-processes), so ranks "
        f"{', '.join(str(stream.rank) for stream in run.streams)} ran in a simulated group. That can show faults in "
        "their data, noise, batch size, schedule and evaluation. It says nothing of weights, gradients or the other "
        "ranks, and there is no replay: check a smaller -n for those."
        for name, run in named.items()
        if run and run.simulated
    ]
