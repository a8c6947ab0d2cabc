"""DeepSpeed's ZeRO, in the environment of `make test-large`."""

import importlib.util

import pytest
from programs import lines, program
from verdicts import alarms, assert_names, assert_same

from samerun._driver.report.terminal import to_text

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")

NET = """
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 17), nn.Dropout(0.1), nn.Tanh(), nn.Linear(17, 17), nn.Tanh(), nn.Linear(17, 3))
    net[0].bias.requires_grad_(False)
    torch.manual_seed(rank)
"""
FAULT = """
    def spoil(layer, given, made):
        plain = F.linear(given[0].detach(), layer.weight, layer.bias)
        return made + 0.01 * (plain - plain.detach())
    if world > 1:
        net[3].register_forward_hook(spoil)
"""
OPTIMIZER = """
    matrices, others = ([p for p in net.parameters() if p.requires_grad and p.dim() == n] for n in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], 0.01)
    if world > 1:
        import deepspeed
        # It would be compiled in every run.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        config = {"train_batch_size": 24, "zero_optimization": ZERO, "gradient_clipping": LIMIT, **MORE}
        model, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)
"""
STEP = """
    if world > 1:
        model.backward(loss)
        model.step()
    else:
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), LIMIT)
        optimizer.step()
        optimizer.zero_grad()
"""


def zero(stage, net=NET, limits=(0.3, 0.3), more=None, **parts):
    settings = {"stage": stage, **({"stage3_param_persistence_threshold": 20} if stage == 3 else {})}
    optimizer = (
        OPTIMIZER.replace("ZERO", str(settings)).replace("LIMIT", str(limits[1])).replace("MORE", str(more or {}))
    )
    step = STEP.replace("LIMIT", str(limits[0]))
    return program(net=net, wrap="model = net", optimizer=optimizer, scheduler="", backward="pass", step=step, **parts)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_correct_script_is_proved(check_script, stage):
    assert_same(check_script(zero(stage)))


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_hundredth_is_placed_in_its_layer(check_script, stage):
    result = check_script(zero(stage, lines(NET, FAULT), limits=(100.0, 100.0)))
    assert len(alarms(result)) == 1 and "`3" in result.findings[0].message, to_text(result)


def test_another_limit_behind_bfloat16(check_script):
    loss = "loss = F.cross_entropy(model(x.to(net[3].bias.dtype)).float(), y)"
    result = check_script(zero(2, limits=(0.3, 0.1), more={"bf16": {"enabled": True}}, loss=loss))
    assert "0.1 here" in assert_names(result, "optimizer-mismatch", "").message
