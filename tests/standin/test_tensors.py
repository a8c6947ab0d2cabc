"""Tensors, `torch.cuda` and mixed precision on a pretend GPU."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from standin.isolation import isolated
from torch import nn

from samerun._core.errors import SamerunError
from samerun._core.jobs import Job, StandIn

JOB = Job(stand_in=StandIn(gpus=2))


@isolated(JOB)
def test_moves_copy_as_real_ones_do():
    data, array = torch.ones(3), np.ones(3)
    moved = data.cuda()
    assert moved.cuda() is moved and moved.to("cuda:0") is moved and data.cpu() is data
    for duplicate in (moved.cpu(), moved.to(1), moved.to(data), data.type_as(moved), torch.as_tensor(array, device=0)):
        duplicate.zero_()
    moved.add_(1)
    assert (data.tolist(), array.tolist(), moved.tolist()) == ([1] * 3, [1] * 3, [2] * 3)
    data.copy_(moved)
    data[moved.argmax()]
    assert data.is_cpu and moved.double().is_cuda and moved.to(torch.int8).is_cuda and torch.cat([moved]).is_cuda
    assert torch.zeros_like(data, device="cuda").is_cuda and torch.zeros_like(moved, device="cpu").is_cpu
    assert isinstance(moved, torch.cuda.FloatTensor) and not isinstance(data, torch.cuda.FloatTensor)
    assert torch.eye(2).to_sparse().cuda().to_dense().trace() == 2
    assert torch.vmap(torch.square)(moved).tolist() == [4] * 3


@isolated(JOB)
def test_modules_keep_their_parameters_ties_and_checkpoints():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2), nn.LazyLinear(1))
    model[1].weight = weight = model[0].weight
    model.cuda(1)
    model(torch.randn(4, 2, device=1)).sum().backward()
    assert model[0].weight is model[1].weight is weight and weight.grad.device.index == 1
    assert {value.device for value in copy.deepcopy(model).state_dict().values()} == {torch.device("cuda:1")}
    torch.save(model.state_dict(), "model.pt")
    assert b"samerun" not in Path("model.pt").read_bytes()
    assert all(value.is_cpu for value in model.cpu().state_dict().values())
    assert nn.Linear(2, 2, device="meta").to_empty(device="cuda").weight.is_cuda


@isolated(JOB)
def test_streams_events_memory_and_properties():
    start, end, stream = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), torch.cuda.Stream()
    start.record()
    with torch.cuda.stream(stream), torch.cuda.nvtx.range("copy"):
        batch = torch.ones(2).cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(stream)
    batch.record_stream(torch.cuda.current_stream())
    stream.record_event(end).synchronize()
    assert start.elapsed_time(end) > 0
    torch.cuda.reset_peak_memory_stats(batch.device)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0
    assert torch.cuda.mem_get_info()[1] == torch.cuda.get_device_properties(1).total_memory
    assert "stand-in" in torch.cuda.get_device_name(0) and torch.cuda.get_device_capability() >= (8, 0)
    assert torch.cuda.is_bf16_supported()
    with torch.cuda.device("cuda:1"):
        assert torch.cuda.current_device() == 1
    assert torch.cuda.current_device() == 0
    with pytest.raises(SamerunError, match="CUDA graph"):
        torch.cuda.CUDAGraph()


class Doubled(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        return x * 2


@isolated(JOB)
def test_autocast_follows_cuda():
    region = torch.autocast("cuda", dtype=torch.bfloat16)
    layer, lstm, x = nn.Linear(4, 4).cuda(), nn.LSTM(4, 4).cuda(), torch.randn(2, 4).cuda()
    with region:
        y = layer(x)
        assert torch.is_autocast_enabled() and y.dtype == lstm(y)[0].dtype == torch.bfloat16
        assert y.softmax(0).dtype == y.sum().dtype == Doubled.apply(y).dtype == torch.float32
        with torch.autocast(x.device.type, enabled=False):
            assert layer(x).dtype == torch.float32
    with torch.cuda.amp.autocast():
        assert layer(x).dtype == torch.float16
    with torch.autocast("cuda", dtype=torch.float32):
        assert torch.equal(layer(x), torch.addmm(layer.bias, x, layer.weight.T))
    assert layer(x).dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("options", [{"fused": True}, {"capturable": True}, {"foreach": True}])
@isolated(JOB)
def test_scaler_skips_an_overflow_and_then_steps(options):
    scaler = torch.cuda.amp.GradScaler(init_scale=2.0**16)
    layer = nn.Linear(2, 1, bias=False).cuda()
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.5, **options)
    start, moves = layer.weight.detach().clone(), []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = layer(torch.ones(1, 2, device="cuda")).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moves.append((start - layer.weight).mean().item())
    assert moves == pytest.approx([0, 0.5], abs=1e-4) and scaler.get_scale() == 2.0**15


@isolated(JOB)
def test_compiled_model_runs_eagerly():
    def refuse(graph, inputs):
        raise AssertionError("compiled")

    layer, x = nn.Linear(2, 2).cuda(), torch.ones(2).cuda()
    compiled = torch.compile(layer, backend=refuse, fullgraph=True)
    assert torch.equal(compiled(x), layer(x)) and compiled._orig_mod is layer


@isolated()
def test_missing_gpus_are_dealt_round_the_real_ones():
    from samerun._agent.emulation.gpu import devices, switch

    switch.present = 2
    for there in ("cuda", "cuda:1", 0, -1, "cpu", torch.float16):
        assert devices.translate(there, "") == there
    assert devices.translate("cuda:2", "") == "cuda:2"
    switch.on = True
    dealt = [devices.translate(name, "") for name in ("cuda:2", 7, torch.device("cuda", 4))]
    assert [str(device) for device in dealt] == ["cuda:0", "cuda:1", "cuda:0"]


@isolated(JOB)
def test_a_product_in_a_wider_type():
    one = torch.full((1, 257), 1.0, dtype=torch.bfloat16, device="cuda")
    assert torch.mm(one, one.T, out_dtype=torch.float32).item() == 257
