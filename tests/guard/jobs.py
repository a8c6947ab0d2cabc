"""Faulty jobs and their correct look-alikes, each run on real ranks for test_jobs.py."""

import contextlib
import copy
import io
import os
import warnings
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from samerun import guard, invariant
from samerun._core.errors import SamerunError

DATA = torch.randn(256, 6, generator=torch.Generator().manual_seed(0))
BATCH = 8


def own_generator(seed):
    return torch.Generator().manual_seed(seed)


def shard(step):
    return DATA[dist.get_rank() :: dist.get_world_size()].roll(-step * BATCH, 0)[:BATCH]


class Net(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.first, self.noise, self.last = nn.Linear(6, 12), noise, nn.Linear(12, 1)

    def forward(self, x):
        return self.last(self.noise(self.first(x)))


def train(
    noise=torch.relu,
    batch=shard,
    steps=10,
    wrap=DistributedDataParallel,
    before=lambda: None,
    around=lambda step, model, optimizer: contextlib.nullcontext(),
    guarded=True,
    **options,
):
    invariant.seed(0)
    model = wrap(Net(noise))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    watching = guard.watch(model, optimizer, **options) if guarded else None
    before()
    raised = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            for step in range(steps):
                with around(step, model, optimizer):
                    model(batch(step)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                dist.barrier()
        except SamerunError as error:
            raised = step + 1, str(error)
        if watching:
            watching.close()
    assert not torch.overrides._get_current_function_mode_stack()
    assert "samerun" not in str(model._forward_pre_hooks)
    return {
        **outcome(watching),
        "warnings": [str(warning.message) for warning in caught if warning.category is guard.GuardWarning],
        "raised": raised,
        "state": [[p.tolist() for p in model.parameters() if type(p) is nn.Parameter], torch.rand(1).item()],
    }


def outcome(watching):
    faults = {fault.code: fault.message for fault in watching.faults} if watching else {}
    return {"faults": faults, "unchecked": watching.unchecked if watching else []}


def seed_per_rank():
    torch.manual_seed(100 + dist.get_rank())


def shared_choices(x):
    """Layers to drop, as many as the batch has rows; an image size; a permutation; a global draw that is sharded."""
    kept, size, order = torch.rand(BATCH), torch.randint(3, (1,)), torch.randperm(64)
    noise = torch.randn(BATCH * dist.get_world_size(), 12).chunk(dist.get_world_size())[dist.get_rank()]
    return F.dropout(x, 0.5, training=False) * kept[0] + 0.01 * (size + order[0] + noise)


def compiled(net):
    return torch.compile(DistributedDataParallel(net), backend="aot_eager")


def compiled_out_of_sight(net):
    wrapped = DistributedDataParallel(net)
    net.noise = torch.compile(lambda x: F.dropout(x, 0.5), backend="aot_eager", fullgraph=True)
    return wrapped


def split_by_hand(net):
    nn.init.constant_(net.first.weight, dist.get_rank())
    return net


def sharded(net):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(net, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))


def unsynced_late(step, model, optimizer):
    return model.no_sync() if step > 4 else contextlib.nullcontext()


def local_update(step, model, optimizer):
    model.module.first.bias.data += shard(step).mean()
    return contextlib.nullcontext()


def rate_per_rank(step, model, optimizer):
    optimizer.param_groups[0]["lr"] = 0.05 / (1 + dist.get_rank())
    return contextlib.nullcontext()


@contextlib.contextmanager
def busy(step, model, optimizer):
    """Accumulates, evaluates on shared data, copies and saves the model, and has a mode of its own."""
    with model.no_sync():
        model(shard(step + 7)).mean().backward()
    with torch.no_grad():
        model.module(DATA[step * BATCH :][:BATCH] + torch.randn(BATCH, 6))
    saved = io.BytesIO()
    torch.save(model.module, saved)
    assert b"Observer" not in saved.getvalue()
    copy.deepcopy(model)
    with torch.device("cpu"):
        yield


def with_teacher(**options):
    """PyTorch's inference path for attention gives zeros for padding, and its other path does not."""
    torch.manual_seed(1)
    teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(12, 2, 8, batch_first=True), 1).eval()
    padding = torch.arange(3).expand(BATCH, 3) == 2

    def noise(x):
        with torch.no_grad():
            hint = teacher(x[:, None].repeat(1, 3, 1), src_key_padding_mask=padding).mean(1)
        return F.dropout(x + hint, 0.3)

    return train(noise, **options)


def restarted(noise):
    """torchrun counts restarts on each node for itself."""
    with mock.patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT=str(dist.get_rank())):
        return train(noise)


def own_order(step):
    return DATA[torch.randperm(256, generator=own_generator(dist.get_rank()))].split(BATCH)[step]


def with_replacement(step):
    return DATA[torch.randint(256, (BATCH,), generator=own_generator(step * 10 + dist.get_rank()))]


def swapped_shards(step):
    return DATA.chunk(2)[(dist.get_rank() + step // 16) % 2].split(BATCH)[step % 16]


def padded(step):
    return shard(step)[:, None].expand(-1, 2 + dist.get_rank(), -1)


def same(step):
    return DATA.split(BATCH)[step]


def keyed(step, *_):
    return invariant.at(step, torch.arange(BATCH) + BATCH * dist.get_rank())


def plain_jobs():
    dropout = nn.Dropout(0.5)
    return {
        "dropout": train(dropout),
        "dropout, unguarded": train(dropout, guarded=False),
        "dropout, padded": train(dropout, padded),
        "dropout, raising": train(dropout, on_fault="raise"),
        "dropout, ignored": train(dropout, on_fault="raise", ignore=["shared-noise"]),
        "dropout, short": train(dropout, steps=3),
        "dropout, sharded": train(dropout, wrap=sharded),
        "dropout, restarted": restarted(dropout),
        "latent": train(lambda x: x + torch.randn_like(x)),
        "actions": train(lambda x: x + torch.distributions.Categorical(logits=x).sample()[:, None] / 12),
        "compiled": train(dropout, wrap=compiled),
        "compiled, unguarded": train(dropout, wrap=compiled, guarded=False),
        "function": train(wrap=compiled_out_of_sight),
        "function, unguarded": train(wrap=compiled_out_of_sight, guarded=False),
        "teacher": with_teacher(),
        "teacher, unguarded": with_teacher(guarded=False),
        "seed per rank": train(dropout, before=seed_per_rank),
        "keyed": train(invariant.Dropout(), around=keyed),
        "shared choices": train(shared_choices),
        "fixed latent": train(before=lambda: torch.randn(BATCH, 5)),
        "busy": train(around=busy),
        "same batches": train(dropout, same),
        "own order": train(batch=own_order, steps=32, steps_per_epoch=32),
        "replacement": train(batch=with_replacement, steps=34, steps_per_epoch=32),
        "swapped shards": train(batch=swapped_shards, steps=34, steps_per_epoch=16),
        "equal rows": train(batch=lambda step: DATA[step % 3].expand(BATCH, 6)),
        "one graph": train(batch=lambda step: DATA),
        "split by hand": train(batch=same, wrap=split_by_hand),
        "never reduced": train(wrap=lambda net: net),
        "unsynced late": train(around=unsynced_late),
        "local update": train(around=local_update),
        "other weights": train(wrap=split_by_hand),
        "batch norm": train(nn.BatchNorm1d(12)),
        "rate per rank": train(around=rate_per_rank),
    }


def ring_jobs():
    """On four ranks."""
    pairs = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    return {
        "one twin": train(batch=lambda step: same(step) if dist.get_rank() > 1 else shard(step), on_fault="raise"),
        "subgroups": train(
            batch=lambda step: same(step + 16 * (dist.get_rank() // 2)),
            wrap=lambda net: DistributedDataParallel(net, process_group=pairs[dist.get_rank() % 2]),
        ),
        "one guard": train(nn.Dropout(), steps=65, guarded=dist.get_rank() == 0),
    }
