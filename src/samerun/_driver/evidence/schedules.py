"""Each optimizer's steps on both sides, and its learning rate as a curve over the run."""

import bisect
import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from samerun._core.findings import Location
from samerun._core.record import schema
from samerun._driver.evidence import skims
from samerun._driver.evidence.axes import columns
from samerun._driver.records.run import Run, Runs

# Rates are compared as shares of their peak.
_RATE_SLACK = 0.03
_STEP_SLACK = 1.5
_ANNEALED = 0.15


@dataclass
class Course:
    """One optimizer's steps on the first replica."""

    run: Run
    optimizer: schema.Optimizer

    @cached_property
    def steps(self) -> list[schema.Step]:
        """Some loops hold their schedule while a GradScaler skips, and those steps are then no part of it."""
        steps = self.run.first.steps_of(self.optimizer.id)
        if not any(step.skipped for step in steps):
            return steps
        moves = {(one.skipped, one.ticks != following.ticks) for one, following in itertools.pairwise(steps)}
        if (True, True) in moves or (False, True) not in moves:
            return steps
        held = itertools.accumulate(step.skipped for step in steps)
        return [replace(step, count=step.count - n) for step, n in zip(steps, held, strict=True) if not step.skipped]

    @property
    def count(self) -> int:
        return self.steps[-1].count + 1

    @cached_property
    def batches(self) -> list[int]:
        """Samples in each of the first steps, over all replicas."""
        by_rank = [stream.steps_of(self.optimizer.id)[:256] for stream in self.run.replicas]
        sizes = [sum(step.batch for step in steps) for steps in zip(*by_rank, strict=False)]
        return [size * self.run.width // len(by_rank) for size in sizes if size]

    @property
    def global_batch(self) -> int:
        return statistics.median_high(self.batches or [0])

    @cached_property
    def rates(self) -> list[float]:
        """Of the group whose rate is highest, since groups move together."""
        groups = min(len(step.rates) for step in self.steps)
        group = max(range(groups), key=lambda number: max(step.rates[number] for step in self.steps), default=None)
        return [0.0 if group is None else step.rates[group] for step in self.steps]

    @cached_property
    def peak(self) -> float:
        return max(self.rates)

    @cached_property
    def shape(self) -> list[float]:
        return [rate / self.peak if self.peak > 0 else 0.0 for rate in self.rates]

    @cached_property
    def progress(self) -> list[float]:
        return [(step.count + 0.5) / self.count for step in self.steps]

    @cached_property
    def is_constant(self) -> bool:
        return min(self.rates) == self.peak

    @cached_property
    def warmup(self) -> int | None:
        """Steps until the rate first stops rising. None if it was still rising when the observation ended."""
        top = next(place for place, rate in enumerate(self.rates) if rate >= 0.9999 * self.peak)
        if top == len(self.rates) - 1 and top and not self.run.finished:
            return None
        # A ramp that starts at zero has its peak one step after it.
        return self.steps[top].count + (self.rates[0] > 0) if top else 0

    @cached_property
    def anneals(self) -> bool:
        """It falls smoothly to its end, which means that it was given the run's length."""
        tail = self.shape[self.shape.index(max(self.shape)) :]
        return self.shape[-1] < _ANNEALED and all(one - two < 0.45 for one, two in itertools.pairwise(tail))

    @property
    def scheduler(self) -> schema.Scheduler | None:
        return self.run.first.scheduler_of(self.optimizer.id)

    @property
    def ticks_per_step(self) -> float | None:
        counted = [step for step in self.steps if step.ticks is not None]
        if len(counted) < 2:
            return None
        return ((counted[-1].ticks or 0) - (counted[0].ticks or 0)) / (counted[-1].count - counted[0].count or 1)

    @property
    def location(self) -> Location | None:
        hidden = self.is_constant and not self.optimizer.built_in
        sites = [self.scheduler.site] if self.scheduler and not hidden else []
        return self.run.first.location(*sites, self.optimizer.site, self.optimizer.step_site)

    def points(self, values: list[float] | None = None, most: int = 200) -> list[list[float]]:
        pairs = zip(self.steps, self.rates if values is None else values, strict=True)
        points = [[step.samples * self.run.width, value] for step, value in pairs]
        return [*points[: -1 : len(points) // most + 1], points[-1]]


@dataclass
class Pair:
    reference: Course
    candidate: Course

    @property
    def sides(self) -> tuple[Course, Course]:
        return self.reference, self.candidate

    @cached_property
    def common_steps(self) -> list[tuple[schema.Step, schema.Step]]:
        theirs = {step.count: step for step in self.reference.steps}
        return [(theirs[step.count], step) for step in self.candidate.steps if step.count in theirs]

    @property
    def has_same_batch(self) -> bool:
        return math.isclose(self.batch_ratio or 0, 1)

    @property
    def rates_are_comparable(self) -> bool:
        """Step by step. The rates that a remedy puts in are interpolated."""
        return self.has_same_batch and not self.candidate.run.notes("borrowed rates")

    @cached_property
    def batch_ratio(self) -> float | None:
        """None where the samples could not be counted."""
        own, theirs = self.candidate.global_batch, self.reference.global_batch
        if not own or not theirs:
            return None
        if widths := columns(self.candidate.run.first, self.reference.run.first):
            sides = zip(widths, (self.candidate, self.reference), strict=True)
            own, theirs = (width * side.run.width * (side.steps[0].micro_batches or 1) for width, side in sides)
            return own / theirs
        ratio = own / theirs
        # Batches that are filled to a budget of tokens vary, and only their mean says anything.
        if any(len(set(course.batches)) > 3 for course in (self.reference, self.candidate)):
            ratio = statistics.fmean(self.candidate.batches) / statistics.fmean(self.reference.batches)
            return 1.0 if 0.8 < ratio < 1.25 else ratio
        return ratio

    @property
    def finished(self) -> bool:
        """Both schedules were seen to their ends, in real steps or skimmed ones."""
        sides = theirs, own = self.reference, self.candidate
        if not all(c.run.finished or (c.run.skimmed_to_end and not skims.schedule_doubt(c.run)) for c in sides):
            return False
        samples = [course.steps[-1].samples * course.run.width for course in sides]
        as_long = math.isclose(*samples, rel_tol=0.02) or theirs.count == own.count
        if any(skims.may_have_left_early(course.run) for course in sides):
            return as_long and theirs.anneals
        # A simulated group's metrics are not the real ones, so it too may stop early.
        return as_long or not (theirs.run.simulated or own.run.simulated)

    @property
    def follows_a_metric(self) -> bool:
        schedulers = (self.reference.scheduler, self.candidate.scheduler)
        return any(scheduler and "Plateau" in scheduler.name for scheduler in schedulers)

    @cached_property
    def shapes_agree(self) -> bool:
        """At equal shares of the run, give or take a step of the coarser side."""
        slack = _STEP_SLACK / min(self.reference.count, self.candidate.count)
        for one, other in ((self.reference, self.candidate), (self.candidate, self.reference)):
            for at, rate in zip(one.progress, one.shape, strict=True):
                low, high = bisect.bisect_left(other.progress, at - slack), bisect.bisect(other.progress, at + slack)
                near = other.shape[max(low - (high == low), 0) : high + (high == low)]
                # Before its first step, a side that warms up is anywhere between zero and its first rate.
                near += [0.0] * (bool(other.warmup) and at < slack)
                edge = abs(other.shape[-1] - other.shape[-2]) if at > 1 - slack and len(other.shape) > 1 else 0.0
                if not min(near) - _RATE_SLACK - edge <= rate <= max(near) + _RATE_SLACK:
                    return False
        return True

    @property
    def tick_ratio(self) -> float | None:
        """How much faster the candidate's scheduler advances for each optimizer step."""
        own, theirs = self.candidate.ticks_per_step, self.reference.ticks_per_step
        return own / theirs if own is not None and theirs else None

    @cached_property
    def pace_differs(self) -> bool:
        """The scheduler is stepped at another rate per sample, and a length that ignores the run is not why."""
        ticks, batch = self.tick_ratio, self.batch_ratio or 1.0
        if ticks is None or 0.75 < ticks / batch < 1.33 or self.follows_a_metric:
            return False
        if not 0.75 < ticks < 1.33:
            return True
        return self.finished and not self.reference.anneals and not self.only_warmup_differs

    @property
    def warmup_shares(self) -> tuple[float, float] | None:
        """The reference's and the candidate's, where they differ."""
        theirs, own = self.reference.warmup, self.candidate.warmup
        if theirs is None or own is None or not self.finished:
            return None
        shares = theirs / self.reference.count, own / self.candidate.count
        slack = _STEP_SLACK / min(self.reference.count, self.candidate.count)
        return shares if abs(shares[0] - shares[1]) > max(slack, 0.15 * max(shares)) else None

    @property
    def ends_differ(self) -> bool:
        """One side stops short of the other's last rate, or reaches it with much of the run to go."""
        ends = self.reference.shape[-1], self.candidate.shape[-1]
        courses = (self.reference, self.candidate)
        stride = max((abs(c.shape[-1] - c.shape[-2]) for c in courses if len(c.shape) > 1), default=0.0)
        if abs(ends[0] - ends[1]) > 2 * _RATE_SLACK + _STEP_SLACK * min(stride, 0.1):
            return True
        landed = [_landing(course, max(ends) + _RATE_SLACK) for course in courses]
        return abs(landed[0] - landed[1]) > 0.15 + _STEP_SLACK / min(course.count for course in courses)

    @property
    def only_warmup_differs(self) -> bool:
        """A decay that starts from the warm-up's end, such as the inverse square root, moves with it."""
        if self.warmup_shares is None:
            return False
        flat = self.reference.shape[-1] > 0.97
        return not self.ends_differ or flat or (not self.reference.anneals and _is_power_law(self.reference))

    def picture(self) -> dict[str, Any]:
        series = {"reference": self.reference.points(), "candidate": self.candidate.points()}
        return {"title": "learning rate", "x": "samples", "series": series}

    def gradient_pictures(self) -> list[dict[str, Any]]:
        """None where a side's norms are not known, as with shards."""
        series = {
            name: [[s.samples * course.run.width, s.gradient_norm] for s in course.steps if s.gradient_norm][:200]
            for name, course in (("reference", self.reference), ("candidate", self.candidate))
        }
        return [{"title": "gradient norm", "x": "samples", "series": series}] if all(series.values()) else []


def _landing(course: Course, level: float) -> float:
    after_peak = range(course.shape.index(max(course.shape)), len(course.shape))
    return next((course.progress[place] for place in after_peak if course.shape[place] <= level), 1.0)


def _is_power_law(course: Course) -> bool:
    warmup = course.warmup or 1
    return abs(course.shape[-1] - math.sqrt(warmup / course.count)) < 2 * _RATE_SLACK


def courses(run: Run) -> list[Course]:
    return [Course(run, optimizer) for optimizer in run.first.optimizers.values() if run.first.steps_of(optimizer.id)]


def seen_to_end(runs: Runs) -> bool:
    """Whether the candidate can have no more epochs or evaluations than were seen."""
    run = runs.candidate
    if not run.skimmed_to_end or any(skim.unrecorded_loader or skim.unread_stream for skim in skims.skims(run)):
        return run.finished
    return not skims.may_have_left_early(run) or any(pair.finished for pair in pairs(runs))


def pairs(runs: Runs) -> Iterator[Pair]:
    if runs.reference is not None:
        for reference, candidate in zip(courses(runs.reference), courses(runs.candidate), strict=False):
            yield Pair(reference, candidate)
