"""Other styles of script on a second device, and that the strict one is strict."""

import pytest
import torch
from devices.cases import Image, against_the_cpu, distributed, on_both, script
from standin.isolation import isolated
from verdicts import alarms, assert_same

thorough = pytest.mark.thorough


@isolated(imports=["devices.strict_device"])
def test_the_strict_device_refuses_what_a_gpu_refuses():
    host = torch.ones(3)
    moved = host.to("strict")
    moved[1:].add_(1)
    assert (host.tolist(), moved.tolist()) == ([1, 1, 1], [1, 2, 2])
    torch.distributed.init_process_group("strict", store=torch.distributed.HashStore(), rank=0, world_size=1)
    for mixing in (
        lambda: moved + host,
        lambda: torch.cat([moved, host]),
        lambda: host[moved.long()],
        lambda: moved.numpy(),
        lambda: moved.normal_(generator=torch.Generator()),
        lambda: torch.distributed.all_reduce(host),
    ):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mixing()
    state = torch.get_rng_state()
    assert not torch.equal(torch.rand_like(moved), torch.rand_like(moved)) and torch.equal(state, torch.get_rng_state())


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has only the old flags")
@pytest.mark.parametrize(
    "asking",
    [
        'torch.backends.fp32_precision = "tf32"',
        'torch.backends.cudnn.conv.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "tf32"',
        'torch.set_float32_matmul_precision("medium")',
    ],
)
@isolated()
def test_products_are_full_by_old_and_new_flags_however_the_script_shortened_them(asking):
    from samerun._agent.replay.full_products import multiply_in_full

    exec(asking)
    multiply_in_full()
    cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    assert {one.fp32_precision for one in (cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv)} == {"ieee"}
    assert (cuda.matmul.allow_tf32, cudnn.allow_tf32, torch.get_float32_matmul_precision()) == (False, False, "highest")
    with cudnn.flags(enabled=False):
        assert not cudnn.enabled
    assert cudnn.conv.fp32_precision != "tf32"


@isolated(imports=["devices.strict_device"])
def test_the_other_sides_sample_takes_this_sides_devices():
    from samerun._agent.replay.pickled_samples import in_place_of, pickled

    def sample(value, device):
        rows = torch.full((2,), value)
        return {"image": rows.to(device).as_subclass(Image), "weight": rows, "half": rows.bfloat16().to(device)}

    for own, theirs in (("strict", "cpu"), ("cpu", "strict")):
        given = in_place_of(pickled(sample(1.0, own)), pickled(sample(2.0, theirs)))
        assert [tensor.device.type for tensor in given.values()] == [own, "cpu", own]
        assert type(given["image"]) is Image and given["half"].dtype is torch.bfloat16
        assert [tensor.tolist() for tensor in given.values()] == [[2, 2]] * 3


@thorough
@on_both
def test_a_loop_with_no_loader_is_proved(check_script, device):
    loader = """
X, Y = X.to(device), Y.to(device)
loader = ((X[rows], Y[rows]) for rows in torch.randperm(len(X), device=device).split(8))
"""
    step = "F.cross_entropy(model(x + 0.1 * torch.randn_like(x)), y).backward()"
    assert_same(check_script(script(loader=loader, step=step), **against_the_cpu(device)))


@thorough
@on_both
def test_ranks_on_the_device_are_proved(check_script, device):
    assert_same(check_script(distributed(), device))


@on_both
def test_a_summed_loss_on_the_device_is_named(check_script, device):
    loss, optimizer = 'loss = F.cross_entropy(model(x), y, reduction="sum")', "torch.optim.SGD(net.parameters(), 0.01)"
    source = distributed(
        loss=loss, optimizer=f"optimizer = {optimizer}", loop="for x, y in itertools.islice(loader, 3):"
    )
    assert alarms(check_script(source, device)) == ["gradient-scale"]


ATTENDING = """
from torch.utils.checkpoint import checkpoint
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = nn.TransformerEncoderLayer(8, 2, 8, 0.2, "gelu", batch_first=True), nn.Linear(8, 3)
    def noisy(self, x):
        hidden = self.block(x)
        return hidden + 0.1 * torch.randn_like(hidden)
    def forward(self, x):
        x = self.noisy(x) if device == "cpu" else checkpoint(self.noisy, x, use_reentrant=False)
        return self.head(x.mean(1))
net = Net()
"""


@thorough
@on_both
def test_noise_is_repeated_by_checkpointing_in_the_backward_thread(check_script, device):
    assert_same(check_script(script(net=ATTENDING), **against_the_cpu(device)))


@thorough
@on_both
def test_mixup_clipping_an_average_of_the_weights_and_an_evaluation_are_proved(check_script, device):
    step = """
x, y = x.to(device), y.to(device)
others, share = torch.randperm(len(x), device=device), torch.rand(len(x), 1, 1).to(device)
F.cross_entropy(model(share * x + (1 - share) * x[others]), y).backward()
nn.utils.clip_grad_norm_(net.parameters(), 0.5)
"""
    ending = """
    average.update_parameters(net)
with torch.no_grad():
    held_out = DataLoader(TensorDataset(X.to(device), Y.to(device)), 28)
    losses = [F.cross_entropy(average.eval()(x), y) for x, y in held_out]
print("loss", torch.stack(losses).mean().item())
"""
    source = script(model="net\naverage = torch.optim.swa_utils.AveragedModel(net)", step=step) + ending
    assert_same(check_script(source, **against_the_cpu(device)))
