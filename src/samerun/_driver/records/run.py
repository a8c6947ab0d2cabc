"""The streams of one run, and a reference beside a candidate."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.record import schema
from samerun._driver.records import attempts
from samerun._driver.records.replayed import Replay
from samerun._driver.records.stream import Stream
from samerun._driver.text import count


class Run:
    def __init__(self, streams: list[Stream], folder: Path) -> None:
        self.folder = folder
        # A check's script that forms one group after another is refused below: to judge one would be to miss the rest.
        is_one = all(stream.process.is_checked and not stream.process.restart for stream in streams)
        choice = attempts.Choice(streams, 1, None) if is_one else attempts.choose(streams)
        self.all_streams, self.attempts, self.continued_by = choice
        for stream in self.all_streams if self.continued_by else ():
            # A job that saves and leaves when it is preempted has not finished its training.
            stream.end = None if stream.finished else stream.end
        working = [stream for stream in self.all_streams if stream.is_working]
        grouped = [stream for stream in working if stream.world > 1]
        self.streams = sorted(grouped or working, key=lambda stream: stream.rank)
        if len({stream.rank for stream in grouped}) < len(grouped):
            raise SamerunError(
                f"{folder} holds several runs, since a rank appears twice. Give each run its own folder."
            )
        # Where nothing in the record says so, the launcher can: the processes were idle, and waiting.
        self.hung = False
        # What the command asked its launcher for, where samerun ran the command and could tell.
        self.asked_processes: int | None = None
        # Whether another run shows what it was meant to do. Set before anything is asked of it.
        self.is_compared = True
        self.skimmed = any(stream.skim for stream in self.streams)
        for stream in self.streams if self.skimmed else ():
            stream.end_at_skim()

    @property
    def skimmed_to_end(self) -> bool:
        return self.skimmed and all(stream.skimmed_to_end for stream in self.streams)

    @property
    def trained(self) -> bool:
        return any(stream.steps for stream in self.streams)

    @property
    def first(self) -> Stream:
        return self.replicas[0]

    @property
    def world(self) -> int:
        return max((stream.world for stream in self.streams), default=1)

    @property
    def simulated(self) -> bool:
        """Only some ranks ran, against PyTorch's fake process group."""
        return any(stream.group and stream.group.backend == "fake" for stream in self.streams)

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.world)) - {stream.rank for stream in self.streams}) if self.world > 1 else []

    @property
    def finished(self) -> bool:
        return all(stream.finished for stream in self.streams) and (self.simulated or not self.missing_ranks)

    @cached_property
    def replicas(self) -> list[Stream]:
        """One data-parallel group: the ranks that hold the same part of the model, and should get different data."""
        if self.world == 1:
            return [self._lead]
        return self.streams if self.is_wider_than_declared else self._group_of(self._lead)

    @property
    def _lead(self) -> Stream:
        return next((stream for stream in self.streams if stream.steps), self.streams[0])

    def _group_of(self, member: Stream) -> list[Stream]:
        if data := member.parallel("ddp", "fsdp"):
            ranks = set(data.ranks)
            return [stream for stream in self.streams if stream.rank in ranks]
        return [stream for stream in self.streams if _role(stream) == _role(member)]

    @cached_property
    def _outsider(self) -> Stream | None:
        """A rank outside the lead's group, if it has samples of its own."""
        lead = self._lead
        group = set(self._group_of(lead))
        outside = next((stream for stream in self.streams if stream not in group), None)
        return None if outside is None or lead.parallel("pipeline") or lead.has_samples_of(outside) else outside

    @cached_property
    def has_other_groups(self) -> bool:
        """Ranks outside the wrapper's group train the same model on other samples, by mistake or as folds do."""
        lead, outside = self._lead, self._outsider
        if outside is None or lead.parallel("tensor") or lead.all(schema.Replicated):
            return False
        own, theirs = ({name: (w.digest, w.shard) for name, w in one.weights.items()} for one in (lead, outside))
        return own == theirs

    @cached_property
    def is_wider_than_declared(self) -> bool:
        """All ranks are replicas, whatever the wrappers say."""
        return bool(self._outsider and self._lead.parallel("rows")) or (self.has_other_groups and self.is_compared)

    def place_of(self, stream: Stream) -> int:
        """A rank's place in its own data-parallel group. Ranks with the same place get the same data."""
        if self.world == 1:
            return 0
        if self.is_wider_than_declared:
            return self.streams.index(stream)
        data = stream.parallel("ddp", "fsdp")
        return data.ranks.index(stream.rank) if data else self._group_of(stream).index(stream)

    @property
    def width(self) -> int:
        """The size of the data-parallel group, counting ranks whose files are not here."""
        data = self.first.parallel("ddp", "fsdp")
        if data and not self.is_wider_than_declared:
            return len(data.ranks)
        return len(self.replicas) + len(self.missing_ranks)

    @property
    def frameworks(self) -> list[str]:
        return next((optimizer.frameworks for optimizer in self.first.optimizers.values()), [])

    @property
    def device(self) -> str:
        return next((model.device for model in self.first.models.values()), "cpu")

    def notes(self, topic: str | None = None) -> list[str]:
        found = (note for stream in self.all_streams for note in stream.all(schema.Note))
        return list(dict.fromkeys(note.text for note in found if topic in (None, note.topic)))

    def missing_hooks(self) -> dict[str, str]:
        """By target, the part or the other purpose that it has."""
        events = (event for stream in self.all_streams for event in stream.all(schema.Hooks))
        return {target: purpose for event in events for target, purpose in event.missing.items()}

    def describe(self) -> str:
        return count(max(self.world, len(self.streams)), "process")


def _role(stream: Stream) -> tuple[int | None, ...]:
    splits = (stream.parallel("tensor"), stream.parallel("pipeline"))
    return tuple(split.ranks.index(stream.rank) if split and stream.rank in split.ranks else None for split in splits)


@dataclass(frozen=True)
class Restart:
    """The candidate run past a checkpoint, and from it. `resumed` is None where there was no checkpoint."""

    asked_step: int
    unbroken: Run
    resumed: Run | None


@dataclass(frozen=True)
class Runs:
    candidate: Run
    reference: Run | None = None
    replay: Replay | None = None
    restart: Restart | None = None
