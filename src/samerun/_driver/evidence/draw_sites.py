"""The places where a run draws random numbers while it trains, and whether it draws them for each sample."""

import statistics
from collections.abc import Hashable
from dataclasses import dataclass

from samerun._core.record import schema
from samerun._driver.evidence.axes import columns
from samerun._driver.records.run import Run
from samerun._driver.records.stream import Stream


@dataclass
class NoiseSite:
    """The draws at one call stack, at most one entry between two backward passes."""

    stream: Stream
    draws: list[schema.Draws]
    batch: int

    @property
    def first(self) -> schema.Draws:
        # The first window also holds the script's set-up.
        return self.draws[1] if len(self.draws) > 1 and self.draws[0].window == 0 else self.draws[0]

    @property
    def line(self) -> Hashable:
        """The same on both sides, however each was launched."""
        return self.stream.place(self.first.site), self.first.name

    @property
    def numbers(self) -> float:
        return statistics.median(draw.numbers for draw in self.draws)


def noise_sites(stream: Stream) -> dict[Hashable, NoiseSite]:
    """Only those that recur as training goes on, unlike set-up and evaluation at an epoch's end."""
    grouped: dict[Hashable, list[schema.Draws]] = {}
    for draw in stream.all(schema.Draws):
        if draw.window < schema.MOST_WINDOWS:
            grouped.setdefault((stream.place(draw.site, 4), draw.name), []).append(draw)
    windows = min(stream.status.backwards, schema.MOST_WINDOWS)
    parts = [backward.rows for backward in stream.all(schema.Backward) if backward.rows]
    batch = statistics.median_high(parts or [batch.size for batch in stream.training[: schema.MOST_WINDOWS]] or [0])
    return {
        key: NoiseSite(stream, draws, batch)
        for key, draws in grouped.items()
        if len(draws) >= max(2, 0.15 * windows) or draws[0].kind == "dropout"
    }


def counterpart(site: NoiseSite, other: Run | None) -> NoiseSite | None:
    if other is None:
        return None
    own = [found for found in noise_sites(site.stream).values() if found.line == site.line]
    theirs = [found for found in noise_sites(other.first).values() if found.line == site.line]
    if not theirs:
        # Another commit may have it on another line, or in a file of another name.
        own, theirs = (
            [s for s in noise_sites(side).values() if s.first.name == site.first.name]
            for side in (site.stream, other.first)
        )
        theirs = theirs if len(theirs) == len(own) else []
    place = next((n for n, found in enumerate(own) if found.first.site == site.first.site), 0)
    return theirs[min(place, len(theirs) - 1)] if theirs else None


def batch_sizes(site: NoiseSite, other: NoiseSite) -> tuple[int, int]:
    return columns(site.stream, other.stream) or (site.batch, other.batch)


def is_per_sample(site: NoiseSite, other: NoiseSite | None, ranks: int) -> bool:
    """Unlike an image size, a layer to drop, or noise for the whole global batch of which a rank takes its slice."""
    draw = site.first
    batch, theirs = batch_sizes(site, other) if other else (site.batch, 0)
    if draw.kind == "permutation" or not batch or site.numbers < batch:
        return False
    if other is not None and theirs and theirs != batch:
        growth = site.numbers / max(other.numbers, 1)
        return abs(growth - 1) > 0.2 * abs(batch / theirs - 1) and (growth > 1) == (batch > theirs)
    leading = draw.shape[0] if draw.shape else 0
    if batch not in draw.shape and leading == batch * ranks:
        return other is not None and other.first.shape[:1] == [leading]
    if batch == 1:
        return site.numbers > 1
    return batch in draw.shape or draw.calls % batch == 0 or (draw.kind == "dropout" and leading % batch == 0)
