"""One replica's events, arranged for the rules."""

import collections
import operator
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from samerun._core.findings import LibraryLine, Location
from samerun._core.record import schema
from samerun._core.record.layout import unpack

T = TypeVar("T")


class Stream:
    def __init__(self, path: Path, events: Sequence[schema.Event], status: schema.Status) -> None:
        self.path = path
        self.status = status
        self._events: dict[type, list[Any]] = collections.defaultdict(list)
        for event in events:
            self._events[type(event)].append(event)
        if not isinstance(events[0], schema.Process):
            raise ValueError("it does not start with its process")
        self.process = events[0]
        self.group = self._last(schema.Group)
        self.end = self._last(schema.End)
        self.skim = self._last(schema.Skim)
        self.skimmed_to_end = self.skim is not None and self.finished
        self.skim_failure = ""
        self._sites = {site.id: site.frames for site in self.all(schema.Site)}
        self._inside = {site.id: tuple(site.inside) for site in self.all(schema.Site) if site.inside}
        self.steps = sorted(self.all(schema.Step), key=operator.attrgetter("index"))
        self.models: dict[str, schema.Model] = {}
        for model in self.all(schema.Model):
            for key in model.absorbed:
                self.models.pop(key, None)
            self.models[model.key] = model
        self.optimizers = {optimizer.id: optimizer for optimizer in self.all(schema.Optimizer)}
        self._schedulers = {scheduler.optimizer: scheduler for scheduler in self.all(schema.Scheduler)}
        self.passes = {source.id: source for source in self.all(schema.Pass)}
        self.pass_ends = {end.id: end for end in self.all(schema.PassEnd)}
        self._validate()

    def end_at_skim(self) -> None:
        """However a skimmed run ends, that may be skimming's doing, so it counts as having been stopped."""
        if self.end is not None and self.end.how == "crashed" and not self.end.communicating:
            at = self.location(self.end.site)
            where = f" at {Path(at.file).name}:{at.line}" if at else ""
            self.skim_failure = f"rank {self.rank} raised {self.end.error}{where}, perhaps only because of the skimming"
        self.end = schema.End("stopped", self.end.time if self.end else self.process.started)

    def all(self, kind: type[T]) -> list[T]:
        return self._events.get(kind, [])

    def _last(self, kind: type[T]) -> T | None:
        return next(reversed(self.all(kind)), None)

    def _validate(self) -> None:
        for batch in self.all(schema.Samples):
            lengths = {len(unpack(column)) for column in (*batch.fields, *batch.coarse)}
            if not lengths <= {batch.size} or (batch.source is not None and batch.source not in self.passes):
                raise ValueError("a batch does not fit its size or its pass")
        for setup in self.all(schema.Setup):
            unpack(setup.installed)
        if not self._steps_by_optimizer.keys() <= self.optimizers.keys():
            raise ValueError("a step has no optimizer")

    @property
    def rank(self) -> int:
        return self.group.rank if self.group and self.group.world > 1 else self.process.rank or 0

    @property
    def world(self) -> int:
        return self.group.world if self.group else 1

    @property
    def is_working(self) -> bool:
        """A launcher's own process may have built a model, but it joins no group and takes no step."""
        return bool(self.group or self.steps or self.status.backwards)

    @property
    def finished(self) -> bool:
        return self.end is not None and self.end.how == "finished"

    @cached_property
    def training(self) -> list[schema.Samples]:
        return sorted((batch for batch in self.all(schema.Samples) if batch.training), key=lambda batch: batch.window)

    @cached_property
    def weights(self) -> dict[str, schema.Weight]:
        return {f"{model.key}/{weight.name}": weight for model in self.models.values() for weight in model.weights}

    def has_samples_of(self, other: "Stream") -> bool:
        """Whether the first batches are the same ones, however augmented. True where that is not known."""
        pairs = zip(self.training[:2], other.training[:2], strict=False)
        return all(
            own.indices == theirs.indices if own.indices and own.draws else own.fields == theirs.fields
            for own, theirs in pairs
        )

    def steps_of(self, optimizer: int) -> list[schema.Step]:
        return self._steps_by_optimizer.get(optimizer, [])

    @cached_property
    def _steps_by_optimizer(self) -> dict[int, list[schema.Step]]:
        steps = collections.defaultdict(list)
        for step in self.steps:
            steps[step.optimizer].append(step)
        return steps

    def scheduler_of(self, optimizer: int) -> schema.Scheduler | None:
        return self._schedulers.get(optimizer)

    def parallel(self, *kinds: str) -> schema.Parallel | None:
        return next((event for event in reversed(self.all(schema.Parallel)) if event.kind in kinds), None)

    def stack(self, site: int) -> list[Location]:
        return [
            Location(file, line, column, end, () if depth else self._inside.get(site, ()))
            for depth, (file, line, _, column, end) in enumerate(self._sites.get(site, []))
        ]

    def library_lines(self) -> set[LibraryLine]:
        """All that the record saw run."""
        return {line for inside in self._inside.values() for line in inside}

    def location(self, *sites: int) -> Location | None:
        """The user's innermost line at the first of these sites that has one."""
        return next((stack[0] for site in sites if (stack := self.stack(site))), None)

    def location_beside(self, site: int, other: int) -> Location | None:
        """The line of `site`'s stack that is in the same function as `other`'s innermost line."""
        for file, _, function, *_ in self._sites.get(other, [])[:1]:
            for frame, location in zip(self._sites.get(site, []), self.stack(site), strict=True):
                if (frame[0], frame[2]) == (file, function):
                    return location
        return None

    def place(self, site: int, depth: int = 1) -> tuple[tuple[str, int, int | None], ...]:
        """A site in a form that compares across processes, and across checkouts in other folders."""
        return tuple((Path(file).name, line, column) for file, line, _, column, _ in self._sites.get(site, [])[:depth])
