"""Runs inside a plain run, for `truth`: keeps the saved weights, and on request pins the draws. See there for why."""

import atexit
import collections
import functools
import json
import os
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader


class PinnedDraws(TorchDispatchMode):
    """Gives each place that draws a stream of its own, so that no draw can shift another place's."""

    def __init__(self, script):
        super().__init__()
        self.script = script
        self.states = {}
        self.calls, self.numbers = collections.Counter(), collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **kwargs)
        generator = kwargs.get("generator") or torch.default_generator
        lines = self._script_lines()
        # With the seed in it, ranks share a stream exactly where the script has them share one.
        place = f"{generator.initial_seed()} {operator.overloadpacket} {lines}"
        if place not in self.states:
            self.states[place] = torch.Generator().manual_seed(zlib.crc32(place.encode())).get_state()
        own_state = generator.get_state()
        generator.set_state(self.states[place])
        try:
            result = operator(*args, **kwargs)
            state = generator.get_state()
        finally:
            generator.set_state(own_state)
        if not torch.equal(state, self.states[place]):
            self.calls[place] += 1
            self.numbers[place] += (result[0] if isinstance(result, tuple) else result).numel()
        self.states[place] = state
        return result

    def _script_lines(self):
        frame, lines = sys._getframe(), []
        while frame:
            if frame.f_code.co_filename.endswith(self.script):
                lines.append(frame.f_lineno)
            frame = frame.f_back
        return lines


def install(folder, script, pinned):
    folder = Path(folder)
    _keep_saved_weights(folder / "weights.npz")
    if pinned:
        _load_without_workers()
        draws = PinnedDraws(script).__enter__()
        steps = []
        register_optimizer_step_post_hook(lambda *_: steps.append(None))

        def write_counts():
            counts = {"steps": len(steps), "calls": draws.calls, "numbers": draws.numbers}
            (folder / f"draws-{os.environ['RANK']}.json").write_text(json.dumps(counts))

        atexit.register(write_counts)


def _keep_saved_weights(file):
    """As arrays, so that they can be compared without importing torch."""
    save = torch.save

    def saving(saved, destination, *args, **kwargs):
        if destination == "final.pt":
            np.savez(file, **dict(_arrays(saved, "")))
        save(saved, destination, *args, **kwargs)

    torch.save = saving


def _arrays(saved, name):
    if isinstance(saved, Mapping):
        for key, value in saved.items():
            yield from _arrays(value, f"{name}/{key}")
    else:
        yield name, saved.detach().double().numpy()


def _load_without_workers():
    """The number of workers decides which stream augments a sample, and nothing else."""
    build = DataLoader.__init__

    def building(self, *args, **kwargs):
        build(self, *args, **kwargs)
        vars(self).update(num_workers=0, persistent_workers=False, prefetch_factor=None)

    # Frameworks read this signature to rebuild a loader.
    DataLoader.__init__ = functools.wraps(build)(building)
