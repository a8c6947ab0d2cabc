"""A lead, and the candidate compared with it."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from samerun._core.findings import Location
from samerun._core.replay import Instructions, Report
from samerun._driver.compare.localisation import location
from samerun._driver.compare.tolerance import Turn, turns
from samerun._driver.evidence.epochs import training_loaders
from samerun._driver.pairing.plan import Plan
from samerun._driver.records.replayed import ReplayedStep


class Fact(NamedTuple):
    """The values that something had in one turn: on the reference, and on one rank. Empty where it had none."""

    key: str
    turn: int
    rank: int
    theirs: list[Any]
    own: list[Any]
    at: Location | None


@dataclasses.dataclass
class Trial:
    plan: Plan
    # The candidate's.
    instructions: Instructions
    lead: list[Report]
    candidate: list[Report]
    steps: list[ReplayedStep]
    # Of a whole trial: the reference with its weights nudged, and its evaluations spoiled.
    nudged: list[Report] = dataclasses.field(default_factory=list)

    @property
    def differing(self) -> list[ReplayedStep]:
        return [step for step in self.steps if step.gradients_differ]

    @cached_property
    def turns(self) -> list[Turn]:
        return list(turns(self.lead, self.candidate))

    @property
    def uncopied_at_start(self) -> dict[str, int]:
        return {name: size for report in self.candidate for name, size in report.uncopied_at_start.items()}

    @property
    def uncopied_later(self) -> dict[str, int]:
        return {name: size for report in self.candidate for name, size in report.uncopied_later.items()}

    def place(self, key: str) -> Location | None:
        """In the candidate's script, if it has such a line."""
        report = next((r for r in (*self.candidate, *self.lead) if key in r.places), None)
        return location(report.places[key], report.places_inside.get(key, ())) if report else None

    def loader_built_at(self, loader: int) -> Location | None:
        loaders = training_loaders(self.plan.candidate)
        return loaders[loader][0].first.built_at if loader < len(loaders) else None

    @property
    def is_whole(self) -> bool:
        """No step of the run was left out."""
        return len(self.plan.reach.ranges) == 1 and "finished" in (self.lead[0].ending, self.candidate[0].ending)

    @cached_property
    def unequal_facts(self) -> list[Fact]:
        """By turn. What the reference has and no rank does is listed for the first, since ranks may share out work."""
        found: list[Fact] = []
        known: dict[tuple[int, ...], list[Fact]] = {}
        for number, theirs, own in self.turns:
            tables = tuple(step.facts for step in (*theirs, *own))
            if tables not in known:
                sides = [
                    [r.tables[s.facts] for r, s in zip(*side, strict=True)]
                    for side in ((self.lead, theirs), (self.candidate, own))
                ]
                known[tables] = list(self._unequal(*sides))
            found += [fact._replace(turn=number) for fact in known[tables]]
        if (
            self.lead[0].turns == self.candidate[0].turns
            and self.lead[0].ending == self.candidate[0].ending == "finished"
        ):
            last = self._unequal(*([report.last_facts for report in side] for side in (self.lead, self.candidate)))
            # One side may end with a step on a padded batch, whose draws the other has no occasion for.
            ends_alike = not any(self.plan.reach.unpaired)
            found += [
                fact._replace(turn=self.lead[0].turns)
                for fact in last
                if ends_alike or (fact.own and fact.theirs) or fact.key.startswith("plateau")
            ]
        return found

    def _unequal(self, theirs: list[dict[str, list[Any]]], own: list[dict[str, list[Any]]]) -> Iterator[Fact]:
        for key in dict.fromkeys(key for table in (*theirs, *own) for key in table):
            wanted = [value for table in theirs for value in table.get(key, [])]
            ranks = [(rank, table[key]) for rank, table in enumerate(own) if key in table]
            odd = next(((rank, values) for rank, values in ranks if any(v not in wanted for v in values)), None)
            if odd or not ranks:
                rank, values = odd or (0, [])
                yield Fact(key, 0, self.candidate[rank].rank, wanted, values, self.place(key))

    def facts(self, prefix: str, wanted: Callable[[Fact], object] = lambda fact: True) -> list[Fact]:
        """The first of each that differs."""
        found: dict[str, Fact] = {}
        for fact in self.unequal_facts:
            if fact.key.startswith(prefix) and fact.key not in found and wanted(fact):
                found[fact.key] = fact
        return list(found.values())

    def had(self, prefix: str) -> set[str]:
        tables = (table for report in (*self.lead, *self.candidate) for table in (*report.tables, report.last_facts))
        return {key for table in tables for key in table if key.startswith(prefix)}
