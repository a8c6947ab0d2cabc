"""What rules are written with."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from samerun._core.findings import Finding, Library, LibraryLine, Location, Related, Severity
from samerun._core.record import schema
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Run, Runs
from samerun._driver.records.stream import Stream


@dataclass(frozen=True)
class Unchecked:
    """A rule lacked its evidence, which leaves its part unverified if it `blocks_proof`.

    With `replay_settles`, it does not where the replay compared that part.
    """

    reason: str
    blocks_proof: bool = True
    replay_settles: bool = False


@dataclass(frozen=True)
class Override:
    """How the user can get round a library that runs the loop, if there is a way besides the reference's settings.

    `at` and `label` are set where the rule has shown that another line than the finding's is the cause.
    """

    fix: str = ""
    at: Location | None = None
    label: str = ""


Outcomes = Iterator[Finding | Unchecked]

NEEDS_REFERENCE = Unchecked("it needs a reference to compare with")
NEEDS_REPLAY = Unchecked("it needs the replay", blocks_proof=False)
NEEDS_WHOLE_RUN = Unchecked("it needs both runs to their end, and one was not seen that far (see --max-samples)")
NEEDS_SAMPLES = Unchecked("the samples could not be told apart")


# Only the own part carries a gradient, and DDP then divides that by the number of processes.
GATHER_WITH_GRADIENTS = (
    "after `dist.all_gather(parts, z)`, put `parts[rank] = z + (world_size - 1) * (z - z.detach())`, which carries "
    "the gradient"
)
SEED_EACH_PROCESS = "call `accelerate.utils.set_seed(seed, device_specific=True)`, after `Accelerator()`"


def advice(run: Run, plain: str, **by_framework: str) -> str:
    """The fix in the words of the framework that drives the run."""
    return next((by_framework[name] for name in run.frameworks if name in by_framework), plain)


def related(*pairs: tuple[Location | None, str], besides: Location | None) -> tuple[Related, ...]:
    taken = {(besides.file, besides.line)} if besides else set()
    found = []
    for location, label in pairs:
        if location is not None and (location.file, location.line) not in taken:
            taken.add((location.file, location.line))
            found.append(Related(location, label))
    return tuple(found)


def listed(names: Sequence[str], most: int = 3) -> str:
    """Tensors by their names within their model."""
    shown = ", ".join(f"`{name.rpartition('/')[2]}`" for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def side(name: str, run: Run) -> str:
    return f"{name} ({run.describe()})"


def named(
    code: str,
    gap: Gap,
    label: str,
    fix: str,
    fallback: Location | None = None,
    also: str = "takes effect here",
    severity: Severity = "error",
) -> Finding:
    """A finding that gives both sides' values, and the step where they part."""
    location = gap.at or fallback or gap.also
    evidence: dict[str, object] = {"values": {"reference": gap.theirs, "candidate": gap.own}, "tensors": gap.names}
    if gap.step is not None:
        when = f"at step {gap.step + 1:,}" if gap.step >= 0 else "before the first step"
        evidence |= {"begins": when + f", on rank {gap.rank}" * bool(gap.rank), "step": gap.step + 1}
    if gap.confirmed is not None:
        outcome = "agrees" if gap.confirmed else "comes nearer"
        evidence["experiment"] = f"given the reference's value, the candidate's step {outcome}"
    return Finding(
        code,
        f"{gap.what} {gap.own} here, and {gap.theirs} on the reference",
        fix,
        location,
        severity,
        label,
        evidence,
        related((gap.also, also), besides=location),
        tried=bool(gap.confirmed),
    )


def main_line(inside: Sequence[LibraryLine]) -> LibraryLine:
    """A model's `forward` says more than the helpers of its own package that it calls."""
    own = itertools.takewhile(lambda line: line[0] == inside[0][0], inside)
    return next((line for line in own if line[4] == "forward"), inside[0])


def in_a_library(
    finding: Finding, inside: Sequence[LibraryLine], fix: str, reference_version: str | None = None, label: str = ""
) -> Finding:
    """The finding with its cause in these lines. The user's own line only leads there."""
    name, version, file, line, _ = main_line(inside)
    calls = (
        f"{Path(file).name}:{line}" + f" ({other} {its})" * (other != name) for other, its, file, line, _ in inside
    )
    return dataclasses.replace(
        finding,
        message=f"in {name} {version}, {finding.message}",
        label=f"leads into {name}",
        fix=fix,
        evidence={**finding.evidence, **({"through": ", then ".join([*calls][::-1])} if len(inside) > 1 else {})},
        library=Library(name, version, Location(file, line), label or finding.label, reference_version),
    )


def with_the_lost_epoch(finding: Finding, stream: Stream) -> Finding:
    """The finding is about the order of the samples, so if a framework lost the epoch's number, that is its cause."""
    for event in stream.all(schema.EpochLost):
        at = stream.location(event.site)
        # Each loader's `__iter__` passes the number on, so its own loop is among the events.
        if at is None or not at.inside or at != finding.location:
            continue
        if event.how == "withheld":
            label = "does not pass the epoch on to the sampler"
            fix = "call `sampler.set_epoch(epoch)` on your own sampler before each epoch, and not only on the loader"
        else:
            label = "sets the sampler back to an earlier epoch"
            fix = "call `set_epoch` on the very loader that this loop reads, such as what `skip_first_batches` returns"
        return in_a_library(finding, at.inside, fix, label=label)
    return finding


def weight_at(runs: Runs, gap: Gap) -> Location | None:
    stream = runs.candidate.first
    return stream.location(*(stream.weights[name].site for name in gap.names if name in stream.weights))


def toggled_at(stream: Stream, names: Collection[str], until: float = math.inf) -> Location | None:
    """The last statement that froze or unfroze one of these weights, up to that step."""
    events = (event for event in reversed(stream.all(schema.Toggled)) if event.step <= until)
    return stream.location(*(event.site for event in events if not set(event.names).isdisjoint(names)))


def step_at(runs: Runs) -> Location | None:
    stream = runs.candidate.first
    return stream.location(*(optimizer.step_site for optimizer in stream.optimizers.values()))
