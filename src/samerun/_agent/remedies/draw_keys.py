"""Gives each keyed draw its key, and the same one wherever the script would have got the same numbers.

A draw is known by a *bookmark*: one number from its generator. Equal generators give equal bookmarks, and so does one
that was rewound, as activation checkpointing does.
"""

import collections
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.draws import Draw
from samerun._agent.loop.generators import state_digest
from samerun._agent.loop.signals import PerReplica
from samerun._agent.noise import reseeding
from samerun._agent.remedies import progress
from samerun._agent.remedies.samples import InHand
from samerun._tensors.keyed import mix

_MOST_REMEMBERED = 60_000

# Whether a step gets new numbers even where the script would repeat an earlier step's.
_afresh = False


@dataclass
class Ticket:
    """`earlier` is how often the line has drawn before for this batch. `is_keyed` is None while that is in question."""

    call: int
    ids: Sequence[int]
    step: int
    is_keyed: bool | None = False
    key: int = 0
    earlier: int = 0
    axis: int | None = None
    # The generator moved as for the plain draw, and not by one bookmark. A repeat must move it alike.
    ran_plainly: bool = False


def has_own_generator(draw: Draw) -> bool:
    given = draw.kwargs.get("generator")
    return draw.library != "torch" or not (given is None or given is torch.default_generator)


def _source(draw: Draw) -> Any:
    """Reading a number from a device would wait for it."""
    return draw.generator if has_own_generator(draw) else torch.default_generator


def _bookmark(draw: Draw) -> int:
    source, used = _source(draw), draw.generator
    number = reseeding.next_number(source)
    return mix(number, state_digest(used)) if used is not source and isinstance(used, torch.Generator) else number


def _peek(draw: Draw) -> int:
    with reseeding.borrowed([_source(draw)]):
        return _bookmark(draw)


def _call(draw: Draw) -> int:
    """Calls that agree in this give the same numbers from the same state."""
    return hash((draw.name, *map(_size_of, (*draw.args, draw.kwargs.get("size")))))


def _size_of(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return None if value.is_nested else value.shape
    if isinstance(value, list | tuple):
        return tuple(part for part in value[:8] if isinstance(part, int))
    return value if isinstance(value, int | float) else None


class Book:
    def __init__(self) -> None:
        self._step = -1
        self._batch: Hashable = None
        self._counts: collections.Counter[str] = collections.Counter()
        self._in_this_step: dict[int, Ticket] = {}
        self._in_any_step: dict[int, Ticket] = {}
        # Since the first open question: the CPU generator's state then and now, and each draw's ticket.
        self._start: Tensor | None = None
        self._latest = 0
        self._journal: list[Ticket] = []
        self._open = 0

    def _find(self, held: InHand, *marks: int) -> Ticket | None:
        if progress.step() != self._step:
            self._in_this_step.clear()
        if (progress.step(), held.token) != (self._step, self._batch):
            self._step, self._batch = progress.step(), held.token
            self._counts.clear()
        occasion = hash((marks, *held.ids))
        return self._in_this_step.get(occasion) or (None if _afresh else self._in_any_step.get(occasion))

    def _file(self, bookmark: int, ticket: Ticket) -> None:
        self._in_this_step[hash((bookmark, ticket.call))] = ticket
        # An image's noise and its mask's are one stream, although their shapes differ.
        if ticket.key:
            self._in_this_step[hash(((bookmark,), *ticket.ids))] = ticket
        self._in_this_step[occasion := hash(((bookmark, ticket.call), *ticket.ids))] = ticket
        if len(self._in_any_step) < _MOST_REMEMBERED:
            self._in_any_step.setdefault(occasion, ticket)

    def precedent(self, draw: Draw, held: InHand) -> Ticket | None:
        """Of the same call from the same state for the same samples, which this one must come out as."""
        return self._find(held, _peek(draw), _call(draw))

    def note_plain(self, draw: Draw, held: InHand) -> None:
        """Before it runs."""
        self._file(_peek(draw), Ticket(_call(draw), held.ids, self._step))

    def issue(self, draw: Draw, line: str, held: InHand, axis: int | None, on_trial: bool = False) -> Ticket:
        """A draw `on_trial` goes on to run plainly."""
        self._journalise(draw, on_trial)
        bookmark = _peek(draw)
        known = self._find(held, bookmark, _call(draw)) or self._find(held, bookmark)
        ticket = Ticket(_call(draw), held.ids, self._step, None if on_trial else True, axis=axis, ran_plainly=on_trial)
        if known is not None and known.key:
            ticket.key, ticket.earlier, ticket.step = known.key, known.earlier, known.step
            ticket.ran_plainly |= known.ran_plainly
        else:
            # Ranks that may hold one batch between them get equal numbers only where their generators are equal.
            ticket.key = mix(progress.seed(), self._step, line, bookmark * held.may_be_shared)
            ticket.earlier = self._counts[line]
            self._counts[line] += 1
        self._file(bookmark, ticket)
        if self._start is not None:
            self._journal.append(ticket)
        if not on_trial:
            self.move_on(draw, ticket)
        return ticket

    def repeated(self, draw: Draw) -> Ticket | None:
        """Within backward, where the batch in hand may be another."""
        ticket = self._in_this_step.get(hash((_peek(draw), _call(draw))))
        if ticket is None or not ticket.is_keyed:
            return None
        self.move_on(draw, ticket)
        return ticket

    def move_on(self, draw: Draw, ticket: Ticket) -> None:
        if not ticket.ran_plainly:
            _bookmark(draw)
        else:
            draw.run()
        self.note_state()

    def note_state(self) -> None:
        if self._start is not None:
            self._latest = state_digest(torch.default_generator)

    def _journalise(self, draw: Draw, on_trial: bool) -> None:
        if on_trial and not self._open:
            self._start, self._journal = torch.default_generator.get_state(), []
            self.note_state()
        self._open += on_trial
        if self._start is not None and not (draw.generator is torch.default_generator and self._is_untouched()):
            self.keep_the_generator()

    def _is_untouched(self) -> bool:
        return self._latest == state_digest(torch.default_generator)

    def keep_the_generator(self) -> None:
        self._start = None

    def settle(self, ticket: Ticket, is_keyed: bool) -> None:
        """Where no plain number was used, takes them back. What is drawn later then ignores this rank's batch size."""
        ticket.is_keyed = is_keyed
        self._open -= 1
        if not is_keyed:
            self.keep_the_generator()
        if self._start is not None and not self._open and self._is_untouched():
            torch.default_generator.set_state(self._start)
            # The generator will pass their old bookmarks again, at other draws.
            moved = set(map(id, self._journal))
            self._in_this_step, self._in_any_step = (
                {occasion: known for occasion, known in filed.items() if id(known) not in moved}
                for filed in (self._in_this_step, self._in_any_step)
            )
            for taken in self._journal:
                taken.ran_plainly = False
                self._file(reseeding.next_number(torch.default_generator), taken)
        if not self._open:
            self.keep_the_generator()


book = PerReplica(Book)


def _save_state(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        book().keep_the_generator()
    return call(*args, **kwargs)


def install(afresh: bool) -> None:
    global _afresh
    _afresh = afresh
    intercept("torch.random:get_rng_state", Layer.REMEDY, _save_state)
