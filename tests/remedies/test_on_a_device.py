"""The remedies, with data, model and collectives on a second device."""

import math

import pytest
from devices.cases import DATA_PARALLEL, distributed, on_both, script
from verdicts import assert_same

REPORT = """
import json
print("RESULT", json.dumps(nn.utils.parameters_to_vector(net.parameters()).tolist()), flush=True)
"""
NOISY = {
    "seed": "torch.manual_seed(7)",
    "wrap": """
        from torch.utils.checkpoint import checkpoint
        if world > 1:
            net.forward = lambda x: checkpoint(nn.Sequential.forward, net, x, use_reentrant=False)
        model = DDP(net)
    """,
    "loss": "loss = F.cross_entropy(model(x + 0.3 * torch.randn_like(x)), y)",
}


@on_both
def test_one_and_two_processes_end_with_the_same_weights(train, device):
    source = distributed(**NOISY) + REPORT
    (alone,), said = train(source, device, n=1)
    for weights in train(source, device)[0]:
        assert math.dist(alone, weights) < 1e-4 * math.hypot(*alone)
    assert "dropout masks are keyed" in said and "`randn_like` at train.py" in said and "left alone" not in said


@pytest.mark.thorough
@on_both
def test_measured_causes_are_cured(check_script, device):
    source = distributed(
        wrap="model = net",
        loss='loss = F.cross_entropy(model(x), y, reduction="sum")',
        optimizer="optimizer = torch.optim.SGD(model.parameters(), lr=0.01)",
        epoch="sampler.set_epoch(epoch * (world == 1))",
    )
    result = check_script(source, device, fix=True)
    assert_same(result)
    for code in ("unsynced-init", "unsynced-gradients", "gradient-scale", "repeated-order"):
        assert code in result.notices[0]


@pytest.mark.thorough
@on_both
def test_noise_in_the_threads_of_replicas_is_left_alone_and_said_to_be(train, device):
    source = script(model=DATA_PARALLEL) + REPORT
    assert "as under `nn.DataParallel`" in train(source, device, n=1)[1]
