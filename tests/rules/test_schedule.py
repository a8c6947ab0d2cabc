import pytest
from programs import PARTS, program
from verdicts import alarms, assert_clean, assert_names

from samerun._driver.evidence.rates import first_rate_gap
from samerun._driver.evidence.schedules import pairs
from samerun._driver.records.reader import read_run
from samerun._driver.records.run import Runs

PER_PROCESS = PARTS["loader"].replace("batch,", "6,")
RAMP = "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / ({})))"
COSINE = "scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, {})"
LINEAR_RULE = PARTS["optimizer"].replace("0.1", "0.1 * world")
SCHEDULER = "from torch.optim.lr_scheduler import *\nscheduler = {}"
EACH_EPOCH = {"step": "optimizer.step()", "end": "scheduler.step()"}
EACH_PROCESS = "optimizer.step()\nfor _ in range(world):\n    scheduler.step()"
# 11 steps in an epoch on the reference, and 10 on the candidate.
DROPS_A_BATCH = {
    "dataset": "dataset, epochs = TensorDataset(torch.cat([X, X[:1]]), torch.cat([Y, Y[:1]])), 6",
    "loader": PARTS["loader"].replace("world, rank)", "world, rank, drop_last=True)"),
}
GROUPS = """
extra = [dict(params=[nn.Parameter(torch.zeros(1))], lr=0.1 / (2 + n)) for n in range({count})]
extra[-1]["lr"] *= {factor}
optimizer = torch.optim.SGD([dict(params=model.parameters()), *extra], lr=0.1)
"""
FADING = """
class Fading(torch.optim.Optimizer):
    def __init__(self, parameters, total):
        super().__init__(parameters, dict(lr=0.01, total=total))
        self.done = 0
    @torch.no_grad()
    def step(self):
        self.done += 1
        for p in self.param_groups[0]["params"]:
            p -= 0.01 * (1 - self.done / self.param_groups[0]["total"]) * p.grad.sign()
optimizer = Fading(model.parameters(), {})
"""


def test_a_batch_for_each_process_changes_the_global_batch(observe):
    finding = assert_names(observe(loader=PER_PROCESS), "global-batch-changed", "DataLoader")
    assert "12 samples, against 6" in finding.message


def test_a_scaling_rule_makes_it_a_note_and_the_verdict_unproven(prove):
    result = prove(loader=PER_PROCESS, optimizer=LINEAR_RULE)
    assert [(finding.code, finding.severity) for finding in result.findings] == [("global-batch-changed", "note")]
    assert result.verdict == "unproven"
    assert "on equal samples, 3 steps agree" in result.checks[0].reason


def test_scaling_the_rate_without_the_batch(observe):
    assert_names(observe(optimizer=LINEAR_RULE), "learning-rate-changed", "SGD")


@pytest.mark.parametrize(("length", "says"), [("epochs * 240 // batch", "longer"), ("20 // world", "shorter")])
def test_a_wrong_horizon(observe, length, says):
    decay = f"scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / ({length})))"
    finding = assert_names(observe(scheduler=decay), "schedule-horizon", "LambdaLR")
    assert says in finding.message
    assert "20 optimizer steps" in finding.fix


def test_a_schedule_that_is_cut_short_on_both_sides_is_correct(observe):
    assert_clean(observe(scheduler=COSINE.format(50)))


def test_a_horizon_inside_the_optimizer(observe):
    finding = assert_names(observe(optimizer=FADING.format("20 * world")), "schedule-horizon", "Fading(")
    assert "`total` is 40" in finding.evidence["setting"]
    assert_clean(observe(optimizer=FADING.format("20")))


def test_causes_that_stack_are_all_named_with_the_root_first(observe):
    result = observe(loader=PER_PROCESS, scheduler=RAMP.format(16))
    assert alarms(result) == ["global-batch-changed", "warmup-share"]
    assert "warm-up is 16 of 40 steps here and 16 of 80 on the reference; use 8" in result.findings[1].fix


def test_a_warmup_that_is_a_share_of_the_run_is_correct(observe):
    assert_clean(observe(loader=PER_PROCESS, optimizer=LINEAR_RULE, scheduler=RAMP.format("16 // world")))


def test_a_scheduler_that_only_one_rank_steps(observe):
    result = observe(scheduler=COSINE.format(20), step="optimizer.step()\nif rank == 0:\n    scheduler.step()")
    assert_names(result, "schedule-pace", "CosineAnnealingLR")


def test_a_scheduler_that_is_stepped_once_for_each_process_needs_a_horizon_to_match(observe):
    assert_names(observe(scheduler=COSINE.format(20), step=EACH_PROCESS), "schedule-pace", "CosineAnnealingLR")
    assert_clean(observe(scheduler=COSINE.format("20 * world"), step=EACH_PROCESS))


def kept_pair(folder):
    return next(pairs(Runs(read_run(folder / "candidate"), read_run(folder / "reference"))))


@pytest.mark.parametrize(
    ("scheduler", "says"),
    [
        ("StepLR(optimizer, 5, gamma=0.1 * world)", "step 6: 0.02 here, 0.01 on"),
        ("MultiStepLR(optimizer, [5, 14 + world])", "step 16: 0.01 here, 0.001 on"),
        ("ExponentialLR(optimizer, 0.8 ** world)", "step 2: 0.064 here, 0.08 on"),
        ("CosineAnnealingLR(optimizer, 20, eta_min=1e-4 * world)", "step 2: 0.099386 here, 0.099385 on"),
        ("CosineAnnealingLR(optimizer, 20, eta_min=0.015 * (world - 1))", "step 2"),
        ("CosineAnnealingLR(optimizer, 20, eta_min=0.015 * (2 - world))", "step 2"),
        ("LinearLR(optimizer, start_factor=0.1 * world, total_iters=4)", "step 1: 0.02 here, 0.01 on"),
        ("LambdaLR(optimizer, lambda step: (1 - step / 20) ** world)", "step 2"),
    ],
)
def test_another_setting_of_the_scheduler(observe, scheduler, says):
    name = scheduler.partition("(")[0]
    finding = assert_names(observe(scheduler=SCHEDULER.format(scheduler)), "learning-rate-changed", name)
    assert says in finding.message
    assert name in finding.fix


@pytest.mark.parametrize(
    ("scheduler", "parts"),
    [
        ("OneCycleLR(optimizer, 0.1, total_steps=20 * world)", {}),
        ("OneCycleLR(optimizer, 0.1, total_steps=20 * world**2)", {}),
        ("CosineAnnealingLR(optimizer, 20 // world)", {}),
        ("CosineAnnealingLR(optimizer, 20 * world, eta_min=0.03)", {}),
        ("CosineAnnealingLR(optimizer, epochs * world)", {**EACH_EPOCH, "dataset": PARTS["dataset"] + "; epochs = 4"}),
    ],
)
def test_one_curve_with_another_length_is_a_horizon(observe, scheduler, parts):
    assert "schedule-horizon" in alarms(observe(scheduler=SCHEDULER.format(scheduler), **parts))


def test_the_rate_of_one_group_among_many(observe):
    finding = assert_names(observe(optimizer=GROUPS.format(count=11, factor="world")), "learning-rate-changed", "SGD")
    assert "group 11 first differs at step 1: 0.0167 here, 0.00833 on" in finding.message


def test_groups_in_another_order_are_correct(observe):
    groups = "[dict(params=net[0].parameters(), lr=0.01), dict(params=net[2].parameters())][:: 3 - 2 * world]"
    assert_clean(observe(optimizer=f"optimizer = torch.optim.SGD({groups}, lr=0.1)"))


@pytest.mark.thorough
def test_a_skimmed_step_is_compared_and_many_groups_keep_the_record_small(check_script, tmp_path):
    source = program(
        dataset=PARTS["dataset"] + "; epochs = 60",
        optimizer=GROUPS.format(count=600, factor=1),
        scheduler=SCHEDULER.format("MultiStepLR(optimizer, [400], gamma=0.1 * world)"),
    )
    result = check_script(source, replay=False, max_samples=100, keep=tmp_path / "kept")
    assert "step 401: 0.02 here" in assert_names(result, "learning-rate-changed", "MultiStepLR").message
    course = kept_pair(tmp_path / "kept").candidate
    assert (course.run.skimmed, course.count, len(course.steps[-1].rates)) == (True, 600, 601)
    assert len(course.steps) < 300


@pytest.mark.parametrize(
    ("scheduler", "parts"),
    [
        ("OneCycleLR(optimizer, 0.1, total_steps=epochs * len(loader))", DROPS_A_BATCH),
        ("LambdaLR(optimizer, lambda t: min((t + 1) / 5, 1 - t / (epochs * len(loader))))", DROPS_A_BATCH),
        ("StepLR(optimizer, 2)", {**DROPS_A_BATCH, **EACH_EPOCH}),
        ("OneCycleLR(optimizer, 0.1, total_steps=20 * world)", {"step": EACH_PROCESS}),
        ("LambdaLR(optimizer, lambda t: min(1, (t + 1) / int(0.18 * 20 * world)))", {"step": EACH_PROCESS}),
        (
            "ExponentialLR(optimizer, 0.9)",
            {"step": "if world == 1 or scheduler.last_epoch != 2:\n    optimizer.step()\nscheduler.step()"},
        ),
    ],
    ids=["a cycle", "a fixed warm-up", "by epoch", "a finer cycle", "a finer warm-up", "a skipped update"],
)
def test_a_shift_that_correct_code_has(observe, scheduler, parts):
    assert "learning-rate-changed" not in alarms(observe(scheduler=SCHEDULER.format(scheduler), **parts))


@pytest.mark.parametrize(
    ("scheduler", "parts"),
    [
        ("MultiStepLR(optimizer, [3 + world])", {**DROPS_A_BATCH, **EACH_EPOCH}),
        ("StepLR(optimizer, 25, gamma=0.1 + 0.001 * world)", DROPS_A_BATCH),
        ("StepLR(optimizer, 8 * world, gamma=0.1 + 0.001 * world)", {"step": EACH_PROCESS}),
        ("LambdaLR(optimizer, lambda t: min(t / world / 4, (24 - t / world) / (19 + world)))", {"step": EACH_PROCESS}),
        (
            "LambdaLR(optimizer, lambda t: min((t / world + 1) / (3 + world), 1.2 - t / world / 20))",
            {"step": EACH_PROCESS},
        ),
    ],
    ids=["a milestone by epoch", "a factor", "a factor at a finer pace", "a slope at a finer pace", "a warm-up"],
)
def test_a_shift_hides_no_other_setting(observe, scheduler, parts):
    assert_names(observe(scheduler=SCHEDULER.format(scheduler), **parts), "learning-rate-changed", "LR(")


def test_a_rate_that_follows_a_metric_is_no_fault(observe):
    plateau = SCHEDULER.format("ReduceLROnPlateau(optimizer, patience=0)")
    assert_clean(
        observe(scheduler=plateau, step="optimizer.step()\nscheduler.step(max(-scheduler.last_epoch, -4 * world))")
    )


def test_a_rate_that_is_set_by_hand_is_left_to_the_replay(check_script, tmp_path):
    halves = "optimizer.param_groups[0]['lr'] /= 1 + world"
    source = program(scheduler="", step="optimizer.step()", end=halves)
    assert_clean(check_script(source, replay=False, keep=tmp_path / "kept"))
    assert first_rate_gap(kept_pair(tmp_path / "kept")) == (10, 0, 0.05, 0.1 / 3)


def test_a_rate_that_is_set_by_hand_to_another_peak(observe):
    result = observe(scheduler="", step="optimizer.step()", end="optimizer.param_groups[0]['lr'] = 0.2 * world")
    assert "peak, at step 11: 0.4 here, 0.2 on" in assert_names(result, "learning-rate-changed", "SGD").message
