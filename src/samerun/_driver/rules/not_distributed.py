"""The candidate is meant to have several processes, but they never form a group, or only one runs.

Why it matters: N processes do the work of one, N times over, and whichever saves last wins. Where only one runs, the
check shows nothing about the distributed job.
Usual cause: the script never calls `init_process_group`; a framework falls back to one process without a word;
`accelerate launch --num_processes 2` on a machine with fewer than two GPUs.
Not reported: a single process, where no launcher was asked for more.
"""

from samerun._core.findings import Finding
from samerun._core.record import schema
from samerun._driver.records.run import Run, Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import Outcomes, advice

ORDER = 0
PART = "step"
NEEDS = (_needs.SEVERAL_RANKS,)
EXPLAINS = "all"


def check(runs: Runs) -> Outcomes:
    run = runs.candidate
    if _accelerate_ignores_the_group(run):
        yield _finding(
            run,
            f"Accelerate takes each of the {run.world} processes for the only one, so each trains alone",
            f"{run.world} processes joined a group, but the model is not wrapped and the steps exchange nothing",
            _alone_fix(run, run.world),
        )
    if run.world > 1 or run.first.process.replica:
        return
    alone = [stream for stream in run.streams if stream.steps]
    launched = max(len(alone), run.first.process.world or 1)
    # Processes that train one after another, as in a sweep, are not ranks.
    ends = [stream.end.time for stream in alone if stream.end]
    at_once = run.first.process.world or not ends or max(stream.process.started for stream in alone) < min(ends)
    if launched > 1 and at_once:
        yield _never_grouped(run, launched)
    elif run.asked_processes and run.asked_processes > 1:
        yield _ran_as_one(run, run.asked_processes)


def _accelerate_ignores_the_group(run: Run) -> bool:
    """Launched for GPUs that are not there, it forms a group without a backend, and then makes no use of it."""
    first = run.first
    if run.world == 1 or first.group is None or first.group.backend != "undefined":
        return False
    is_unused = not first.all(schema.Parallel) and first.status.collectives < first.status.steps
    return is_unused and not {"accelerate", "trainer"}.isdisjoint(run.frameworks)


def _never_grouped(run: Run, launched: int) -> Finding:
    return _finding(
        run,
        f"the {launched} processes never form a group, so each trains alone",
        f"{launched} processes were started, and none joined a group of more than one",
        _alone_fix(run, launched),
    )


def _alone_fix(run: Run, launched: int) -> str:
    return advice(
        run,
        "call `torch.distributed.init_process_group()` and wrap the model in `DistributedDataParallel`",
        accelerate="on a CPU, set ACCELERATE_USE_CPU=true or pass `cpu=True` to the first `Accelerator()` or "
        "`PartialState()`",
        trainer="on a CPU, set ACCELERATE_USE_CPU=true or pass `use_cpu=True` to `TrainingArguments`",
        lightning=f'pass `devices={launched}, strategy="ddp"` to `Trainer`',
    )


def _ran_as_one(run: Run, asked: int) -> Finding:
    fix = f"let `samerun check -n {asked} SCRIPT` start the processes, or `torchrun --nproc-per-node {asked} SCRIPT`"
    on_a_cpu = f"{fix} (on a CPU, with ACCELERATE_USE_CPU=true); without GPUs, `accelerate launch` starts only one"
    return _finding(
        run,
        "the launcher was asked for several processes, and the script ran as one",
        f"its command asks for at least {asked} processes, and 1 trained",
        advice(run, fix, accelerate=on_a_cpu, trainer=on_a_cpu),
    )


def _finding(run: Run, message: str, seen: str, fix: str) -> Finding:
    optimizer = next(iter(run.first.optimizers.values()))
    return Finding(
        "not-distributed",
        message,
        location=run.first.location(optimizer.step_site, optimizer.site),
        label="steps with this process's gradients only",
        evidence={"candidate": seen},
        fix=fix,
    )
