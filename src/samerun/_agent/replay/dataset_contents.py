"""Describes what a data set holds, where its samples could not be paired with the other side's in training.

Every draw gives the same numbers for every sample. So a sample's content says which it is, however it is augmented
and whichever rank has it, and a stream that draws its samples gives the same one over and over.
"""

import itertools
import threading
import time
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from samerun._agent import frameworks
from samerun._agent.loop.loaders import Fetch
from samerun._agent.loop.signals import thread
from samerun._agent.replay import stage
from samerun._agent.replay.current_samples import OneSample
from samerun._core.replay import Census, Summary
from samerun._tensors.access import tensors_in
from samerun._tensors.sketches import as_array, of_array, of_sample

_KEYS = 8
_MOST_SAMPLES = 50_000
_SECONDS = 5.0
# A stream that has given nothing new for so long has shown all that it has.
_REPEATS = 256

_taken: set[int] = set()


def take(number: int, loader: Any) -> None:
    """Ends the run once every training loader has had its turn."""
    if number in _taken:
        return
    _taken.add(number)
    # A stream may wait for something that only training would send.
    reader = threading.Thread(target=_read, args=(number, loader), daemon=True)
    reader.start()
    reader.join(3 * _SECONDS)
    if len(_taken) == len(stage.deals()):
        stage.stop()


def _read(number: int, loader: Any) -> None:
    dataset = loader.dataset
    if type(dataset).__name__ in frameworks.every(lambda one: one.dataset_wrappers):
        dataset = dataset.dataset
    deadline = time.monotonic() + _SECONDS * (2 if stage.told.lead else 1)
    for key in range(_KEYS):
        fetch = thread.fetch = Fetch(None, True)
        census = Census(number, key, [], complete=False)
        stage.report.censuses.append(census)
        seen: set[str] = set()
        repeats = 0
        for found in _summaries(dataset, fetch, key, by_sample=loader._auto_collation):
            repeats = repeats + 1 if str(found) in seen else 0
            if not repeats:
                seen.add(str(found))
                census.samples.append(found)
            if len(seen) >= _MOST_SAMPLES or time.monotonic() > deadline:
                return
            if repeats >= _REPEATS and isinstance(dataset, IterableDataset):
                break
        census.complete = True
        if not fetch.notes.get("drawn"):
            return


def _summaries(dataset: Any, fetch: Fetch, key: int, by_sample: bool) -> Iterator[Summary]:
    fetch.notes.update(making=OneSample(key), census=True)
    items = iter(dataset) if isinstance(dataset, IterableDataset) else (dataset[n] for n in range(len(dataset)))
    for item in items:
        fetch.notes["making"] = OneSample(key)
        if by_sample:
            yield of_sample(item)
            continue
        axis = stage.told.axis
        arrays = [as_array(tensor.movedim(axis, 0)) for _, tensor in tensors_in(item) if tensor.dim() > axis]
        whole = itertools.takewhile(lambda array: len(array) == len(arrays[0]), arrays)  # noqa: B023
        yield from (list(map(of_array, row)) for row in zip(*whole, strict=True))
