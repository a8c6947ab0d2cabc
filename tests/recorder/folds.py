"""Trains fold after fold in many styles, and prints what is still alive of each."""

import gc
import itertools
import json
import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from samerun import guard


class Endless(DataLoader):
    """Keeps its own iterator, as some detectors' loaders do."""

    def __iter__(self):
        self.iterator = super().__iter__()
        return self.iterator


def fit(loader_of=lambda data: DataLoader(data, 4), wrap=lambda net: net, batches=iter, then=lambda *_: None):
    data = TensorDataset(torch.randn(16, 3))
    loader, net = loader_of(data), nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    model = wrap(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    then(model, optimizer)
    for (x,) in batches(loader):
        model(x).sum().backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        for (x,) in itertools.islice(loader, 2):
            model(x)
    things = {"data": data, "loader": loader, "net": net, "weight": net[0].weight, "optimizer": optimizer}
    return {name: weakref.ref(thing) for name, thing in things.items()}


def in_a_closure(net):
    class Wrapper(nn.Module):
        def forward(self, x):
            return self.net(x) + 0 * net[0].bias

    wrapper = Wrapper()
    wrapper.net = net
    return wrapper


def left_early(loader):
    for place, batch in enumerate(loader):
        if place == 2:
            break
        yield batch


def read_through():
    """Whole batches that no model takes."""
    rows = [weakref.ref(batch) for batch in DataLoader(range(100), None, collate_fn=lambda _: torch.ones(4, 3))]
    return {"an early batch": rows[50]}


dist.init_process_group("gloo")
guards = []
# What torch loads on first use holds on to the frames that were running then.
fit(wrap=nn.parallel.DistributedDataParallel)
gc.disable()
alive = {}
for style, train, has_cycles in [
    ("plain", fit, False),
    ("left early", lambda: fit(batches=left_early), False),
    ("fetched at once", lambda: fit(lambda data: DataLoader(Subset(data, range(8)), 4), batches=list), False),
    ("persistent", lambda: fit(lambda data: DataLoader(data, 4, num_workers=1, persistent_workers=True)), False),
    ("own iterator", lambda: fit(lambda data: Endless(data, 4)), False),
    ("read through", read_through, False),
    ("distributed", lambda: fit(wrap=nn.parallel.DistributedDataParallel), True),
    ("local class", lambda: fit(wrap=in_a_closure), True),
    ("guarded", lambda: fit(then=lambda *parts: guards.append(guard.watch(*parts))), True),
]:
    references = train()
    if has_cycles:
        gc.collect()
    alive[style] = [name for name, reference in references.items() if reference() is not None]
print(json.dumps({style: names for style, names in alive.items() if names}))
