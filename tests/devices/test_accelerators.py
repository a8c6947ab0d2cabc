"""The CPU against a real GPU, and wherever it can show the same, against the strict device."""

import pytest
import torch
from devices import cases
from devices.cases import against_the_cpu, distributed, on_both, on_gpus, script
from verdicts import assert_names, assert_same

thorough = pytest.mark.thorough
on_real_ones = pytest.mark.parametrize(
    "device",
    [
        on_gpus(),
        pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="there is no MPS")),
    ],
)

SCRIPT = """
    import sys
    import torch
    from torch import nn

    device = sys.argv[1]
    {set_up}
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.Dropout(0.1), nn.Flatten(), nn.Linear(48, 2)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for rows in torch.utils.data.DataLoader(torch.randn(64, 4, 8), 8, shuffle=True):
        optimizer.zero_grad()
        rows = rows.to(device)
        torch.erf(model(rows + torch.randn_like(rows))).square().mean().backward()
        optimizer.step()
"""
FAULTY_KERNEL = "library = torch.library.Library('aten', 'IMPL'); library.impl('erf', torch.tanh, {key!r})"


@on_real_ones
def test_a_correct_script_is_proved_with_noise_from_another_generator(check_script, device):
    assert_same(check_script(SCRIPT.format(set_up=""), **against_the_cpu(device)))


@on_real_ones
def test_a_faulty_kernel_is_named_and_a_script_that_passes_is_withheld(check_script, device, tmp_path):
    source = SCRIPT.format(set_up=FAULTY_KERNEL.format(key=device.upper()))
    result = check_script(source, repro=tmp_path / "repro.py", **against_the_cpu(device))
    assert assert_names(result, "op-mismatch", "torch.erf").evidence["operator"] == ["torch.erf"]
    assert "gives the right result" in " ".join(result.notices) and not (tmp_path / "repro.py").exists()


@on_both
def test_a_data_set_on_the_device_with_dropout_batch_norm_and_adam_is_proved(check_script, device):
    assert_same(check_script(script(loader=cases.ON_THE_DEVICE, net=cases.WITH_BATCH_NORM), **against_the_cpu(device)))


@on_both
def test_a_stream_keeps_its_devices_and_a_batch_that_is_moved_and_split_its_samples(check_script, device):
    step = f"assert x.is_cpu and y.device.type == device\n{cases.MOVED_AND_SPLIT}"
    assert_same(check_script(script(loader=cases.STREAM_ON_THE_DEVICE, step=step), **against_the_cpu(device, "whole")))


@on_both
@pytest.mark.parametrize("replay", [False, pytest.param(True, marks=thorough)])
def test_a_recurrent_layers_own_dropout_state_is_not_frozen(check_script, device, replay):
    result = check_script(script(net=cases.RECURRENT), replay=replay, **against_the_cpu(device))
    assert not result.findings and result.verdict == ("same" if replay else "unproven")


@thorough
@on_both
def test_a_recurrent_layer_that_is_seeded_in_every_step_is_frozen(check_script, device):
    source = script(net=cases.RECURRENT, step=f"torch.manual_seed(1)\n{cases.STEP}")
    assert_names(check_script(source, replay=False, **against_the_cpu(device)), "frozen-noise", "self.lstm(x)")


@on_both
def test_replicas_in_threads_are_proved_from_other_first_weights(check_script, device):
    # Only on the CPU does this move the generator that the weights come from.
    net = f"torch.rand(1, device=device)\n{cases.WITH_DROPOUT}"
    assert_same(check_script(script(net=net, model=cases.DATA_PARALLEL), **against_the_cpu(device)))


@thorough
@on_both
def test_batch_norm_in_replicas_is_named(check_script, device):
    result = check_script(script(net=cases.WITH_BATCH_NORM, model=cases.DATA_PARALLEL), **against_the_cpu(device))
    assert [finding.code for finding in result.findings] == ["batch-coupling"]


@thorough
@on_both
def test_replicas_are_skimmed(check_script, device):
    loader = "loader = DataLoader(TensorDataset(X.repeat(40, 1, 1), Y.repeat(40)), 8, shuffle=True)"
    source = script(loader=loader, model=cases.DATA_PARALLEL)
    assert_same(check_script(source, max_samples=400, **against_the_cpu(device)))


@thorough
@pytest.mark.parametrize("device", ["cpu", on_gpus(2)])
def test_a_hang_in_calls_that_return_at_once_is_explained(check_script, device):
    """On the CPU it is `async_op` that returns at once."""
    source = distributed(
        wrap='model, others = net, dist.new_group(backend="gloo")',
        seed="torch.manual_seed(7)",
        loop="for x, y in itertools.islice(loader, 10 - 4 * rank):",
        backward="loss.backward()\ndist.all_reduce(loss := loss.detach(), async_op=True).wait()\nloss.item()",
        end="dist.barrier(others)",
    )
    check_script(distributed(), device, replay=False)  # So that the time-out need not cover importing torch.
    result = check_script(source, device, replay=False, timeout=20)
    (finding,) = (finding for finding in result.findings if finding.code == "uneven-steps")
    assert result.candidate.ending == "hung" and "rank 1 runs fewer steps than rank 0" in finding.message


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has only the old flags")
@pytest.mark.parametrize("device", [pytest.param("strict", marks=thorough), on_gpus()])
def test_a_script_that_asks_for_tf32_in_the_new_way_is_proved(check_script, device):
    # Wide enough for tensor cores.
    net = "net = nn.Sequential(nn.Conv1d(4, 256, 3), nn.Tanh(), nn.Conv1d(256, 64, 3), nn.Flatten(), nn.Linear(256, 3))"
    source = script(set_up='torch.backends.fp32_precision = "tf32"', net=net)
    assert_same(check_script(source, **against_the_cpu(device)))


@pytest.mark.parametrize("device", [on_gpus()])
def test_a_command_that_launches_itself_keeps_nccl_while_the_stand_in_is_on(check_script, device):
    set_up = """
torch.ones(1, device=f"cuda:{torch.cuda.device_count() if torch.cuda.device_count() < 8 else 0}")
torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
assert torch.distributed.get_backend() == "nccl"
"""
    command = f"PYTHON train.py {device}"
    source = script(set_up=set_up, model="nn.parallel.DistributedDataParallel(net)")
    assert_same(check_script(source, reference=command, candidate=command))
