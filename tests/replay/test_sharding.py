"""Under each kind of sharding, a correct script is proved, and a small error is placed in its layer."""

import pytest
from programs import lines, program
from verdicts import alarms, assert_names, assert_same

from samerun._driver.pairing import room

thorough = pytest.mark.thorough

LAYERS = """
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(6, 48),
        nn.Sequential(nn.Dropout(0.1), nn.Tanh(), nn.Linear(48, 48)),
        nn.Sequential(nn.Tanh(), nn.Linear(48, 48)),
        nn.Linear(48, 3),
    )
    torch.manual_seed(rank)
"""
FAULT = """
    def spoil(layer, given, made):
        plain = F.linear(given[0].detach(), layer.weight, layer.bias)
        return made + 0.01 * (plain - plain.detach())
    if world > 1:
        net[2][1].register_forward_hook(spoil)
"""
ADAM = "optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)"
CLIPPED = """
    model.clip_grad_norm_(0.2) if world > 1 else nn.utils.clip_grad_norm_(model.parameters(), 0.2)
    optimizer.step()
"""


def flattened(options="", net=LAYERS, **parts):
    wrap = f"""
        from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, wrap
        units = wrap.ModuleWrapPolicy([nn.Sequential])
        where = torch.device("cpu")
        model = FullyShardedDataParallel(net, auto_wrap_policy=units, device_id=where, {options}) if world > 1 else net
    """
    return program(**{"net": net, "wrap": wrap, "optimizer": ADAM, "step": CLIPPED, **parts})


@pytest.mark.parametrize(
    "options",
    [
        "",
        pytest.param("use_orig_params=True", marks=thorough),
        pytest.param("sharding_strategy=ShardingStrategy.SHARD_GRAD_OP", marks=thorough),
        pytest.param("sharding_strategy=ShardingStrategy.NO_SHARD", marks=thorough),
        pytest.param("mixed_precision=MixedPrecision(torch.bfloat16)", marks=thorough),
    ],
)
def test_fsdp1_is_proved(check_script, options):
    assert_same(check_script(flattened(options)))


def test_fsdp1_with_frozen_tied_and_folded_weights_is_proved(check_script, monkeypatch):
    monkeypatch.setattr(room, "LARGEST_COPIED", 0)
    net = lines(LAYERS, "net[1][2].weight.requires_grad_(False)\nnet[2].append(nn.Linear(48, 48, bias=False))")
    assert_same(check_script(flattened("use_orig_params=True", lines(net, "net[2][2].weight = net[2][1].weight")), n=3))


@pytest.mark.parametrize("options", [pytest.param("", marks=thorough), "use_orig_params=True"])
def test_a_hundredth_under_fsdp1_is_placed_in_its_layer(check_script, options):
    result = check_script(flattened(options, lines(LAYERS, FAULT), step="optimizer.step()"))
    assert "`2.1" in result.findings[0].message and len(alarms(result)) == 1


@thorough
def test_weight_decay_by_shape_goes_wrong_under_fsdp1(check_script):
    optimizer = """
        matrices, others = ([p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
        optimizer = torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], 0.01)
    """
    result = check_script(flattened("use_orig_params=True", optimizer=optimizer))
    assert "weight_decay" in assert_names(result, "optimizer-mismatch", "AdamW").message


MESH = 'from torch.distributed.device_mesh import init_device_mesh\nmesh = init_device_mesh("cpu", (world,))'
FSDP2 = "from torch.distributed.fsdp import fully_shard\nmodel = fully_shard(net, mesh=mesh)"
SPLIT = """
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    torch.manual_seed(0)
    net[1][0].p = 0.0
    model = parallelize_module(net, mesh, {"1.2": ColwiseParallel(), "2.1": RowwiseParallel()})
    net[2][1].weight.register_hook(lambda gradient: gradient * (1.01 if world > 1 else 1))
"""


@thorough
def test_a_hundredth_under_fsdp2_is_placed_in_its_layer(check_script):
    result = check_script(program(net=lines(LAYERS, FAULT), wrap=lines(MESH, FSDP2)))
    assert len(alarms(result)) == 1 and "`2.1" in result.findings[0].message


@thorough
def test_a_hundredth_in_a_split_layer_is_placed_there(check_script):
    result = check_script(program(net=LAYERS, wrap=lines(MESH, SPLIT), loader=WHOLE_BATCH))
    assert len(alarms(result)) == 1 and "`2.1" in result.findings[0].message


def test_fsdp1_replicas_that_start_apart(check_script):
    source = flattened("sharding_strategy=ShardingStrategy.NO_SHARD", LAYERS.replace("seed(0)", "seed(rank)"))
    assert alarms(check_script(source, replay=False)) == ["unsynced-init"]


AVERAGED = {
    "scheduler": "average = [p.detach().clone() for p in model.parameters()]",
    "step": "optimizer.step()\nfor mean, p in zip(average, model.parameters()):\n    mean.lerp_(p.detach(), 0.1)",
}
HALVED = "for p in model.parameters() if epoch and {} else ():\n    p.data /= 2"


@thorough
@pytest.mark.parametrize(
    ("parts", "verdict"),
    [(AVERAGED, "unproven"), ({"end": HALVED.format("world > 1")}, "unproven"), ({"end": HALVED.format(True)}, "same")],
)
def test_shards_that_are_copied_or_changed_at_the_end(check_script, parts, verdict):
    assert check_script(flattened("use_orig_params=True", **parts)).verdict == verdict


TRAINER = """
    import os, torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

    set_seed(0)
    world = int(os.environ["WORLD_SIZE"])
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (24, 6))]
    sizes = dict(vocab_size=32, n_positions=6, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    sharding = {"fsdp": True, "fsdp_config": {"version": VERSION}}
    arguments = TrainingArguments("out", 8 // world, num_train_epochs=1, save_strategy="no", **sharding)
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    assert type(trainer.model_wrapped).__name__ in ("FullyShardedDataParallel", "FSDPGPT2LMHeadModel")
"""


@thorough
@pytest.mark.parametrize("version", "12")
def test_trainers_fsdp_is_not_replaced_by_ddp(check_script, version):
    assert_same(check_script(TRAINER.replace("VERSION", version)))


WHOLE_BATCH = "sampler = DistributedSampler(dataset, 1, 0)\nloader = DataLoader(dataset, 24, sampler=sampler)"
STAGES = """
    from torch.distributed import pipelining
    model = net
    if world > 1:
        for number in (2, 3) if rank == 0 else (0, 1):
            net[number] = nn.Identity()
        stage = pipelining.PipelineStage(net, rank, world, torch.device("cpu"))
        schedule = pipelining.SCHEDULE(stage, 3, loss_fn=F.cross_entropy)
"""
THROUGH_THE_STAGES = """
    optimizer.zero_grad()
    if world == 1:
        F.cross_entropy(model(x), y).backward()
    else:
        schedule.step(x) if rank == 0 else schedule.step(target=y)
"""
NOISY = lines(LAYERS, "net[2][0] = nn.Dropout(0.3)")


def staged(net=NOISY, schedule="ScheduleGPipe", wrap=STAGES, **parts):
    fixed = {"loader": WHOLE_BATCH, "optimizer": ADAM, "loss": "", "backward": THROUGH_THE_STAGES}
    return program(**{"net": net, "wrap": wrap.replace("SCHEDULE", schedule), **fixed, **parts})


@pytest.mark.parametrize("schedule", [pytest.param("ScheduleGPipe", marks=thorough), "Schedule1F1B"])
def test_a_pipeline_is_proved(check_script, schedule):
    result = check_script(staged(schedule=schedule))
    assert_same(result)
    assert result.proof["parameters"] == 8


def test_a_hundredth_in_a_later_stage_is_placed_in_its_layer(check_script):
    result = check_script(staged(lines(NOISY, FAULT)))
    assert len(alarms(result)) == 1 and "`2.1" in result.findings[0].message


@thorough
@pytest.mark.parametrize(
    ("parts", "code"),
    [
        ({"optimizer": ADAM.replace("0.01", "0.01, eps=1e-8 + 1e-3 * rank")}, "optimizer-mismatch"),
        ({"net": lines(NOISY, "net[3].weight.data[0] += 0.01 * rank")}, "init-mismatch"),
        ({"net": lines(NOISY, "net[2][0].p += 0.1 * rank")}, "noise-mismatch"),
        ({"net": lines(NOISY, "net[2][0].train(rank == 0)")}, "mode-mismatch"),
    ],
)
def test_a_fault_in_the_last_stage_alone(check_script, parts, code):
    assert alarms(check_script(staged(**parts))) == [code]


def test_stages_that_read_other_samples(check_script):
    source = staged(loader=WHOLE_BATCH.replace("1, 0)", "1, 0, seed=rank)"))
    assert_names(check_script(source, replay=False), "stage-mismatch", "DataLoader(")


@thorough
def test_stages_under_other_names_are_unproven(check_script):
    wrap = STAGES.replace("        stage = ", "        model = net = nn.Sequential(net)\n        stage = ")
    result = check_script(staged(wrap=wrap))
    assert not alarms(result) and "under their own names" in result.checks[0].reason
