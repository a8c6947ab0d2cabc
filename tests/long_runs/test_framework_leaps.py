"""Under Trainer and Lightning, a leap must leave the rates, the length and the evaluations of the real run."""

import pytest
from verdicts import assert_clean, assert_names

from samerun._core.record import schema
from samerun._driver.records.reader import read_run

TRAINER = """
import itertools, os, torch, transformers
world = int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
rows = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(964, 4)]
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return itertools.cycle(rows)
class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}
class Hooks(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step % 100 == 0:
            print(state.global_step)
arguments = transformers.TrainingArguments(
    "out", use_cpu=True, report_to="none", save_strategy="no", disable_tqdm=True, eval_strategy="steps",
    per_device_train_batch_size=4 // world, gradient_accumulation_steps=2, num_train_epochs=2, eval_steps=110,
    warmup_steps=20,
)
transformers.Trainer(Net(4, 1), arguments, train_dataset=rows, eval_dataset=rows[:8], callbacks=[Hooks()]).train()
"""
LIGHTNING = """
import lightning as L, torch
torch.manual_seed(0)
x = torch.randn(964, 4)
loader = lambda rows: torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows, rows[:, :1]), 4, shuffle=True)
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
    def training_step(self, batch, batch_idx):
        return (self.net(batch[0]) - batch[1]).square().mean()
    def validation_step(self, batch, batch_idx):
        self.net(batch[0])
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
        by_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        by_epoch = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return [optimizer], [{"scheduler": by_step, "interval": "step"}, by_epoch]
L.Trainer(
    max_epochs=2, accumulate_grad_batches=2, logger=False, enable_checkpointing=False, enable_progress_bar=False,
    num_sanity_val_steps=0,
).fit(Module(), loader(x), loader(x[:8]))
"""
QUICK = {"max_samples": 40, "replay": False}


def course(folder):
    stream = read_run(folder).first
    evaluated = sorted({batch.step for batch in stream.all(schema.Samples) if not batch.training})
    return [(step.count, step.rates) for step in stream.steps], evaluated


@pytest.mark.parametrize("source", [TRAINER, LIGHTNING], ids=["Trainer", "Lightning"])
def test_a_leap_gives_the_rates_and_evaluations_of_the_real_run(check_script, tmp_path, source):
    assert_clean(check_script(source, n=1, keep=tmp_path / "skimmed", **QUICK))
    check_script(source, n=1, keep=tmp_path / "real", max_samples=0, replay=False)
    assert read_run(tmp_path / "skimmed/candidate").first.skim.leapt
    assert course(tmp_path / "skimmed/candidate") == course(tmp_path / "real/candidate")


@pytest.mark.parametrize("test", ["state.global_step % 100 == 0", "state.epoch > 0.825"])
def test_a_hook_that_acts_on_the_step_sees_every_step(check_script, tmp_path, test):
    stops = TRAINER.replace("print(state.global_step)", "control.should_training_stop = True")
    stops = stops.replace("state.global_step % 100 == 0", test)
    result = check_script(stops, n=1, keep=tmp_path / "kept", **QUICK)
    assert result.candidate.steps == 100
    assert not read_run(tmp_path / "kept/candidate").first.skim.leapt


def test_the_schedule_of_a_million_steps_on_a_stream_is_read(check_script):
    source = TRAINER.replace("train_dataset=rows", "train_dataset=Stream()")
    source = source.replace("num_train_epochs=2", "max_steps=1_000_000").replace("_steps=20", "_steps=50_000 * world")
    result = check_script(source, **QUICK)
    assert result.candidate.steps == 1_000_000
    assert_names(result, "warmup-share", "transformers.Trainer(")
    assert next(check.status for check in result.checks if check.name == "repeated-order") == "skipped"
