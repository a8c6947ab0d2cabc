"""The data pipeline repeats its random numbers: across ranks, across loader workers, or in every epoch.

Why it matters: the run sees far fewer different augmentations than it draws.
Usual cause: a generator that the data set holds, of which each worker gets a fresh copy in each epoch; or one seed
on every rank.
Not reported: a fixed validation crop; draws that are keyed by sample; draws for a whole batch, such as a height and a
width.
Blind spot: an `IterableDataset` is only compared across ranks, since its draws may be choosing its samples.
"""

import itertools
import statistics
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from samerun._core.findings import Finding
from samerun._core.record import schema
from samerun._driver.evidence.epochs import Epoch, contents, paired_loaders
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import SEED_EACH_PROCESS, Outcomes, advice, related

ORDER = 41
PART = "noise"
NEEDS = (_needs.AUGMENTATION,)


class _Use(NamedTuple):
    rank: int
    worker: int | None
    epoch: int
    sample: Hashable
    seeded: bool


def check(runs: Runs) -> Outcomes:
    for epochs, references in paired_loaders(runs.candidate, runs.reference):
        if not (repeating := repeats(epochs, references)):
            continue
        draw, across, total, distinct = max(repeating, key=lambda found: len(found[1]))
        stream, first = runs.candidate.first, epochs[0].first
        evidence = {"candidate": f"{total:,} batches were augmented from {distinct:,} different generator states"}
        if references:
            evidence["reference"] = "has the same fault" if repeats(references, None) else "never repeats a state"
        location = stream.location(draw.site) or first.built_at
        if location == first.iterated_at:
            location = first.built_at
        by_worker = "loader workers" in across or ("epochs" in across and bool(first.source and first.source.workers))
        yield Finding(
            "shared-augmentation",
            f"augmentation repeats its random numbers across {' and '.join(across)}",
            location=location,
            label="draws the same numbers again",
            evidence=evidence,
            related=related(
                (first.built_at, "for this loader"), (stream.location(draw.seed_site), "seeded here"), besides=location
            ),
            fix="make the data set's generator in `worker_init_fn`, from `get_worker_info().seed`"
            + (", and seed torch by rank, which that seed comes from" if "ranks" in across else "")
            if by_worker
            else "seed the generator once, not in each epoch"
            if "ranks" not in across
            else advice(
                runs.candidate,
                "seed this generator with another number on each rank; keep one seed for the data order",
                accelerate=SEED_EACH_PROCESS,
                trainer="keep one `seed` for the data order, and call `transformers.set_seed(args.seed * "
                "args.world_size + args.process_index)` in a callback's `on_train_begin`",
                lightning="use `seed_everything(seed, workers=True)` with loader workers, or seed by rank in `setup`",
            ),
        )


def _draws(epochs: list[Epoch]) -> Iterator[tuple[Hashable, schema.Draws, _Use, int]]:
    for number, epoch in enumerate(epochs):
        for share in epoch.shares:
            for batch in share.batches:
                sample = tuple(batch.indices or contents(batch))[:1]
                use = _Use(share.stream.rank, batch.worker, number, sample, batch.seeded)
                for draw in batch.draws:
                    if draw.kind != "permutation" and (draw.calls > 1 or draw.numbers >= batch.size):
                        yield (share.stream.place(draw.site), draw.name), draw, use, batch.size


def repeats(epochs: list[Epoch], references: list[Epoch] | None) -> list[tuple[schema.Draws, list[str], int, int]]:
    source = epochs[0].first.source
    iterable = bool(source and source.iterable)
    uses: dict[Hashable, dict[int, list[_Use]]] = {}
    examples: dict[Hashable, schema.Draws] = {}
    for line, draw, use, _ in _draws(epochs):
        uses.setdefault(line, {}).setdefault(draw.state, []).append(use)
        if use.rank == epochs[0].first.stream.rank:
            examples.setdefault(line, draw)
    found = []
    for line, draw in examples.items():
        if iterable and (draw.kind == "choice" or not _costs_as_much(line, epochs, references)):
            continue
        if not iterable and grows(draw, epochs, references) is False:
            continue
        pairs = [(group[0], other) for group in uses[line].values() for other in group[1:]]
        pairs = [(one, two) for one, two in pairs if one.sample != two.sample or not (one.seeded or iterable)]
        across = [
            name
            for name, differs in (
                ("ranks", any(one.rank != two.rank and one.sample != two.sample for one, two in pairs)),
                ("loader workers", not iterable and _within_a_rank(uses[line], "worker")),
                ("epochs", not iterable and _within_a_rank(uses[line], "epoch")),
            )
            if differs
        ]
        total = sum(map(len, uses[line].values()))
        if across and len(pairs) >= max(2, 0.2 * total):
            found.append((draw, across, total, len(uses[line])))
    return found


def grows(draw: schema.Draws, epochs: list[Epoch], references: list[Epoch] | None) -> bool | None:
    """Whether the line draws more for a larger batch. None where all batches have one size."""
    wanted = epochs[0].first.stream.place(draw.site), draw.name
    by_size: dict[int, list[int]] = {}
    for line, other, _, size in itertools.chain(_draws(epochs), _draws(references or [])):
        if line == wanted:
            by_size.setdefault(size, []).append(other.numbers)
    if len(by_size) < 2:
        return None
    return statistics.fmean(by_size[max(by_size)]) > statistics.fmean(by_size[min(by_size)])


def _within_a_rank(states: dict[int, list[_Use]], part: str) -> bool:
    for group in states.values():
        firsts: dict[int, _Use] = {}
        for use in group:
            first = firsts.setdefault(use.rank, use)
            if getattr(first, part) != getattr(use, part) and not (use.seeded and first.sample == use.sample):
                return True
    return False


def _costs_as_much(line: Hashable, epochs: list[Epoch], references: list[Epoch] | None) -> bool:
    """Ranks that each make the whole stream and keep a part of it draw more for each sample than one process does."""

    def per_sample(side: list[Epoch]) -> float:
        found = [(draw.numbers, size) for place, draw, _, size in _draws(side[:1]) if place == line]
        return sum(numbers for numbers, _ in found) / max(sum(size for _, size in found), 1)

    return references is not None and 0 < per_sample(epochs) < 1.3 * per_sample(references)
