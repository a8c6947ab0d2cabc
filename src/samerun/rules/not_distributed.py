"""The candidate's processes never form a group, so each trains alone.

Why it matters: N processes do the work of one, N times over, and whichever saves last wins.
Usual cause: the script never calls `init_process_group`, or a framework falls back to one process without a word.
Not reported: a single process.
"""

from samerun.findings import Finding
from samerun.record.run import Runs
from samerun.rules import _needs
from samerun.rules._kit import Outcomes, advice

ORDER = 0
PART = "step"
NEEDS = (_needs.SEVERAL_RANKS,)
EXPLAINS = "all"


def check(runs: Runs) -> Outcomes:
    run = runs.candidate
    alone = [stream for stream in run.streams if stream.steps]
    launched = max(len(alone), run.first.process.world or 1)
    # Processes that train one after another, as in a sweep, are not ranks.
    ends = [stream.end.time for stream in alone if stream.end]
    at_once = run.first.process.world or not ends or max(stream.process.started for stream in alone) < min(ends)
    if run.world > 1 or launched < 2 or not at_once or run.first.process.replica:
        return
    optimizer = next(iter(run.first.optimizers.values()))
    yield Finding(
        "not-distributed",
        f"the {launched} processes never form a group, so each trains alone",
        location=run.first.location(optimizer.step_site, optimizer.site),
        label="steps with this process's gradients only",
        evidence={"candidate": f"{launched} processes were started, and none joined a group of more than one"},
        fix=advice(
            run,
            "call `torch.distributed.init_process_group()` and wrap the model in `DistributedDataParallel`",
            accelerate="on a CPU, set ACCELERATE_USE_CPU=true or pass `cpu=True` to the first `Accelerator()` or "
            "`PartialState()`",
            trainer="on a CPU, set ACCELERATE_USE_CPU=true or pass `use_cpu=True` to `TrainingArguments`",
            lightning=f'pass `devices={launched}, strategy="ddp"` to `Trainer`',
        ),
    )
