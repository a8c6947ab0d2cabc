"""`check --fix`, `--like`, and undoing one cause at a time."""

import math

import pytest
from verdicts import alarms, assert_clean, assert_same

from samerun._core.jobs import Job, Recording
from samerun._driver.fix.remedy_plans import _thinned, plan_for, plan_like
from samerun._driver.records.reader import read_run
from samerun._driver.records.run import Runs

SCRIPT = """
    import json, sys
    import numpy as np, torch, torch.distributed as dist
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

    faults = set(sys.argv[1:])
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    rows = torch.randn(128, 6, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(3 + rank * ("init" in faults))
    net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(0.3 * ("dropout" in faults)), nn.Linear(12, 6))
    model = net if {"init", "unsynced"} & faults else nn.parallel.DistributedDataParallel(net)
    sampler = DistributedSampler(rows, shuffle="unshuffled" not in faults)
    batch = 8 if "batch" in faults else 8 // world

    class Stream(IterableDataset):
        rng = np.random.default_rng(1)
        def __iter__(self):
            for row in rows[rank::world]:
                yield row + torch.tensor(self.rng.normal(size=6), dtype=torch.float32)

    if "stream" in faults:
        loader = DataLoader(Stream(), batch)
    elif "unshuffled" in faults and world == 1:
        loader = DataLoader(rows, batch, shuffle=True)
    elif "reseeded" in faults:
        loader = DataLoader(rows[rank::world], batch, shuffle=True)
    else:
        loader = DataLoader(rows, batch, sampler=sampler)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    total = 2 * 128 // (batch * world)
    warmup = 8 if "batch" in faults else 8 * world if "warmup" in faults else 4
    rate = lambda step: min((step + 1) / warmup, (total - step) / (total - warmup + 1))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    rates = []
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    for epoch in range(2):
        sampler.set_epoch(0 if "order" in faults and world > 1 else epoch)
        if "reseeded" in faults and world > 1:
            torch.manual_seed(5)
        for x in loader:
            optimizer.zero_grad()
            errors = (model(x) - x).square().mean(1)
            (errors.sum() if "sum" in faults else errors.mean()).backward()
            if "init" in faults and "unsynced" not in faults:
                for parameter in net.parameters():
                    dist.all_reduce(parameter.grad.div_(world))
            if "clip" in faults:
                nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
    weights = nn.utils.parameters_to_vector(net.parameters()).tolist()
    print("RESULT", json.dumps({"weights": weights, "rates": rates}), flush=True)
    dist.barrier()
    dist.destroy_process_group()
"""


def apart(one, other):
    return math.dist(one["weights"], other["weights"]) / math.hypot(*one["weights"])


@pytest.mark.thorough
def test_causes_that_hide_one_another_are_all_cured_and_the_cure_can_be_kept(check_script, train, tmp_path):
    faults = ("init", "unsynced", "sum", "clip", "order", "dropout")
    result = check_script(SCRIPT, *faults, fix=True, keep=tmp_path / "kept")
    assert_same(result)
    for code in ("unsynced-init", "unsynced-gradients", "gradient-scale", "repeated-order"):
        assert code in result.notices[0]
        assert any(notice.startswith(f"Remedy for {code}") for notice in result.notices)
    assert "dropout (on, keyed by sample)" in result.proof["neutralised"]

    # The reference's order comes from its epochs, and the cured one from the steps.
    faults = tuple(fault for fault in faults if fault != "order")
    (alone,), said = train(SCRIPT, *faults, n=1, like=tmp_path / "kept")
    assert "measured on 2 processes and this run has 1" in said
    assert all(apart(alone, rank) < 1e-5 for rank in train(SCRIPT, *faults, like=tmp_path / "kept")[0])


@pytest.mark.parametrize(
    ("fault", "code"),
    [("unshuffled", "repeated-order"), ("reseeded", "repeated-order"), ("stream", "shared-augmentation")],
)
def test_other_forms_of_a_cause(check_script, fault, code):
    result = check_script(SCRIPT, fault, fix=True, replay=False)
    assert_clean(result)
    assert f"removed {code}" in result.notices[0]


def test_an_order_is_only_reshuffled_against_a_reference_that_does(check_script, train, tmp_path):
    fixed = SCRIPT.replace(" and world > 1 else epoch", " else epoch")
    assert alarms(check_script(fixed, "order", fix=True, replay=False)) == ["repeated-order"]
    plain, (cured, said) = train(SCRIPT, "order", cured=False)[0], train(SCRIPT, "order")
    assert cured == plain
    assert "That may be meant" in said

    (tmp_path / "record").mkdir()
    train(SCRIPT, "order", n=1, cured=False, job=Job(recording=Recording(str(tmp_path / "record"))))
    assert "set_epoch` is called" in train(SCRIPT, "order", plan=plan_like(read_run(tmp_path / "record")))[1]


def test_without_a_reference_only_known_replicas_are_changed(train):
    (first, second), said = train(SCRIPT, "init", "sum")
    assert first == second
    assert "equal gradients showed" in said
    assert "gradient-scale" not in said
    (first, second), said = train(SCRIPT, "init", "unsynced")
    assert apart(first, second) > 0.5
    assert not said


def test_like_a_record(train, tmp_path):
    faults = ("init", "unsynced", "sum", "warmup")
    (tmp_path / "record").mkdir()
    (alone,), _ = train(SCRIPT, *faults, n=1, cured=False, job=Job(recording=Recording(str(tmp_path / "record"))))
    plan = plan_like(read_run(tmp_path / "record"))
    for rank in train(SCRIPT, *faults, plan=plan)[0]:
        assert rank["rates"] == pytest.approx(alone["rates"])
        assert apart(alone, rank) < 1e-5
    del plan.measured.schedule[0].points[8:]
    (longer, _), said = train(SCRIPT, "dropout", "sum", plan=plan)
    assert "not measured and not changed" in said
    assert "longer than the recorded one" in said
    assert longer["rates"][-1] < longer["rates"][7] / 10


def test_each_cause_can_be_undone_alone(check_script, train, tmp_path):
    faults = ("batch", "dropout")
    codes = alarms(check_script(SCRIPT, *faults, replay=False, keep=tmp_path / "kept"))
    assert sorted(codes) == ["global-batch-changed", "shared-noise", "warmup-share"]
    runs = Runs(*(read_run(tmp_path / "kept" / side) for side in ("candidate", "reference")))

    def undoing(*undone):
        (result, _), said = train(SCRIPT, *faults, plan=plan_for(runs, undone))
        assert ("dropout" in said) == ("shared-noise" in undone)
        rates = result["rates"]
        return result, len(rates), pytest.approx((rates.index(max(rates)) + 1) / len(rates), abs=0.07)

    assert undoing("shared-noise")[1:] == (16, 0.5)
    assert undoing("global-batch-changed")[1:] == (32, 0.5)
    assert undoing("warmup-share")[1:] == (16, 0.25)
    (alone,), _ = train(SCRIPT, *faults, n=1, plan=plan_for(runs, codes, "reference"))
    assert apart(alone, undoing(*codes)[0]) < 1e-5
    assert_clean(check_script(SCRIPT, *faults, replay=False, fix=True))


def test_a_long_schedule_keeps_its_corners():
    rates = [min(step / 137, 1.0) * 0.1 ** (step // 2000) for step in range(5000)]
    kept = _thinned([[step, rate] for step, rate in enumerate(rates)], rates)
    assert {0, 137, 1999, 2000, 3999, 4000, 4999} <= {step for step, _ in kept}
    assert len(kept) < 20
