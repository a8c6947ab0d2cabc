"""Tells apart the attempts in one folder, as a requeued or restarted job leaves them, and picks the one to judge."""

import collections
import itertools
from typing import NamedTuple

from samerun._driver.records.stream import Stream

Attempt = list[Stream]


class Choice(NamedTuple):
    judged: Attempt
    attempts: int
    # The last of the attempts that went on with the same training.
    continued_by: Attempt | None


def choose(streams: list[Stream]) -> Choice:
    """Of the newest training, the attempt that got furthest from the beginning, where a reference begins too."""
    attempts = sorted(_split(streams), key=began)
    if len(attempts) < 2:
        return Choice(streams, 1, None)
    trained = [attempt for attempt in attempts if _steps(attempt)] or attempts[-1:]
    fresh = trained[:1]
    for earlier, attempt in itertools.pairwise(trained):
        if not _resumes(attempt, earlier):
            fresh = [*fresh, attempt] if any(stream.process.restart for stream in attempt) else [attempt]
    judged = max(reversed(fresh), key=_steps)
    return Choice(judged, len(attempts), None if judged is trained[-1] else trained[-1])


def began(attempt: Attempt) -> float:
    return min(stream.process.started for stream in attempt)


def _steps(attempt: Attempt) -> int:
    return max(max(stream.status.steps, len(stream.steps)) for stream in attempt)


def _resumes(attempt: Attempt, earlier: Attempt) -> bool:
    """It loaded the same model, with other weights than the earlier attempt began with."""
    own, theirs = (min(one, key=lambda s: (not s.steps, s.rank)).weights for one in (attempt, earlier))
    loaded = [name for name, weight in own.items() if weight.loaded and name in theirs]
    return any(own[name].shape == theirs[name].shape and own[name].digest != theirs[name].digest for name in loaded)


def _split(streams: list[Stream]) -> list[Attempt]:
    grouped = [stream for stream in streams if stream.world > 1]
    # The other processes of these launches are launchers and helpers, or ranks that never found their group.
    launches = {stream.process.launch for stream in grouped}
    alone = [stream for stream in streams if stream.process.launch not in launches and stream.is_working]
    return [*_groups(grouped), *_launches(alone)]


def _groups(streams: list[Stream]) -> list[Attempt]:
    """Nodes share no name for an attempt, and torchrun counts restarts on each node for itself."""
    streams = sorted(streams, key=_joined)
    by_rank: dict[tuple[int, int], list[Stream]] = collections.defaultdict(list)
    for stream in streams:
        by_rank[stream.world, stream.rank].append(stream)
    # Where every rank came equally often, their order pairs them, however far the nodes' clocks are apart.
    if len({(world, len(own)) for (world, _), own in by_rank.items()}) == 1:
        return [list(attempt) for attempt in zip(*by_rank.values(), strict=True)]
    # Else by time: a group's ranks all join at once, so the longest pause before a rank's return parts two attempts.
    attempts: list[Attempt] = [[]]
    places: dict[int, int] = {}
    for stream in streams:
        current = attempts[-1]
        if current and stream.world != current[0].world:
            attempts.append([])
            places = {}
        elif stream.rank in places:
            times = [*map(_joined, current), _joined(stream)]
            cut = max(range(places[stream.rank] + 1, len(times)), key=lambda place: times[place] - times[place - 1])
            attempts[-1:] = current[:cut], current[cut:]
            places = {other.rank: place for place, other in enumerate(current[cut:])}
        places[stream.rank] = len(attempts[-1])
        attempts[-1].append(stream)
    return [attempt for attempt in attempts if attempt]


def _joined(stream: Stream) -> float:
    return (stream.group and stream.group.formed) or stream.process.started


def _launches(streams: list[Stream]) -> list[Attempt]:
    """Processes in no group belong together if one command started them, or if they ran at the same time."""
    launches: dict[tuple[str, int], Attempt] = collections.defaultdict(list)
    for stream in streams:
        launches[stream.process.launch, stream.process.restart].append(stream)
    attempts: list[Attempt] = []
    last_seen = 0.0
    for launch in sorted(launches.values(), key=began):
        if not attempts or began(launch) >= last_seen:
            attempts.append([])
        attempts[-1] += launch
        last_seen = max(last_seen, *(stream.status.milliseconds / 1000 for stream in launch))
    return attempts
