"""A job that notes what `loop` announces in each real step, as a replay would hear it."""

import atexit
import json
import os
from pathlib import Path

from samerun._agent.hooks.imports import when_imported


def install(options):
    when_imported("torch", lambda torch: listen(Path(options["folder"])))


def listen(folder):
    from samerun._agent.hooks.intercept import Layer, intercept
    from samerun._agent.loop import batches, steps
    from samerun._agent.loop.signals import position
    from samerun._agent.skim.session import asleep, is_near
    from samerun._tensors.schedulers import rates_of

    real, heard, dealt_early = {}, {}, set()

    def note(topic, value):
        heard.setdefault(position().steps, {}).setdefault(topic, []).append(value)

    def next_index(call, iterator):
        indices = call(iterator)
        (dealt_early.difference_update if is_near() else dealt_early.update)(indices or ())
        return indices

    def trained(batch):
        note("indices", batch.indices)
        note("dealt early", not dealt_early.isdisjoint(batch.indices or ()))

    def ready(optimizer):
        gradients = [None if p.grad is None else p.grad.flatten().tolist() for p in steps.parameters_of(optimizer)]
        note("ready", [position().micro_batch, batches.feed().loose_batches, rates_of(optimizer), gradients])

    def counted():
        assert not asleep() and is_near()
        real[position().steps - 1] = heard[position().steps - 1]

    def write():
        end = {"real": real, "steps": position().steps, "after": None if asleep() else heard.get(position().steps)}
        (folder / f"heard-{os.environ['RANK']}.json").write_text(json.dumps(end))

    intercept("torch.utils.data.dataloader:_BaseDataLoaderIter._next_index", Layer.REPLAY, next_index)
    batches.trained.connect(trained)
    steps.forward_begins.connect(lambda forward: note("inputs", forward.inputs[0][1].flatten().tolist()))
    steps.gradients_ready.connect(ready)
    steps.step_counted.connect(counted)
    atexit.register(write)
