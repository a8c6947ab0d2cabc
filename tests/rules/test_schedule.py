import pytest
from programs import PARTS
from verdicts import alarms, assert_clean, assert_names

PER_PROCESS = PARTS["loader"].replace("batch,", "6,")
RAMP = "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / ({})))"
COSINE = "scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, {})"
LINEAR_RULE = PARTS["optimizer"].replace("0.1", "0.1 * world")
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
    step = "optimizer.step()\nfor _ in range(world):\n    scheduler.step()"
    assert_names(observe(scheduler=COSINE.format(20), step=step), "schedule-pace", "CosineAnnealingLR")
    assert_clean(observe(scheduler=COSINE.format("20 * world"), step=step))
