"""`nn.DataParallel` splits the batch, and its replicas behave as real ones."""

import copy
import threading

import torch
from standin.isolation import isolated
from torch import nn

from samerun._core.jobs import Job, StandIn

JOB = Job(stand_in=StandIn(gpus=3))


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head, self.calls = nn.BatchNorm1d(4), nn.Linear(4, 1), 0
        self.register_buffer("replaced", torch.zeros(()))

    def forward(self, x, *, shift=0, label=""):
        self.calls += 1
        self.replaced = self.replaced + 1
        scores = self.head(self.norm(x) + shift)
        return {"scores": scores, "loss": scores.square().mean(), "seen": (self.norm.running_mean[None], None)}


@isolated(JOB)
def test_parts_run_in_turn_and_only_the_first_keeps_its_buffers():
    torch.manual_seed(0)
    model, x, shift = Scorer(), torch.randn(8, 4), torch.randn(8, 1)
    replicas = [copy.deepcopy(model) for _ in range(3)]
    parts = zip(replicas, x.chunk(3), shift.chunk(3), strict=True)
    expected = [replica(rows, shift=offset) for replica, rows, offset in parts]
    sum(output["loss"] for output in expected).backward()

    calls = []
    model.register_forward_pre_hook(
        lambda _, args: calls.append((len(args[0]), args[0].is_cuda, threading.get_ident()))
    )
    output = nn.DataParallel(model).cuda()(x, shift=shift, label="any")
    output["loss"].sum().backward()

    assert calls == [(rows, True, threading.get_ident()) for rows in (3, 3, 2)]
    assert torch.equal(output["scores"], torch.cat([part["scores"] for part in expected]))
    assert torch.equal(output["loss"], torch.stack([part["loss"] for part in expected]))
    assert torch.equal(output["seen"][0], torch.stack([replica.norm.running_mean for replica in replicas]))
    assert torch.allclose(model.head.weight.grad, sum(replica.head.weight.grad for replica in replicas))
    assert torch.equal(model.norm.running_mean, replicas[0].norm.running_mean)
    assert (model.norm.num_batches_tracked, model.calls, model.replaced) == (1, 0, 0)


class Size(nn.Module):
    def forward(self, x):
        return torch.tensor([[x.shape[0], x.shape[1]]])


@isolated(JOB)
def test_device_ids_dimension_and_small_batches():
    x = torch.ones(10, 4).cuda()
    assert nn.DataParallel(Size(), device_ids=list(range(5)))(x).tolist() == [[2, 4]] * 5
    assert nn.DataParallel(Size(), device_ids=["cuda:1"])(x).tolist() == [[10, 4]]
    assert nn.DataParallel(Size(), device_ids=[0, 1], dim=1)(x).tolist() == [[10, 2, 10, 2]]
    assert nn.DataParallel(Size())(x[:2]).tolist() == [[1, 4]] * 2
    assert nn.parallel.data_parallel(Size(), x, range(2)).tolist() == [[5, 4]] * 2
