"""With `real_steps`, a step in a range must be the one that a run without skimming takes there."""

import functools
import json
import shutil
import time
from pathlib import Path

import pytest

from samerun._core.jobs import Job, Recording, Skim
from samerun._driver.launch import script_command
from samerun._driver.records.reader import read_run

# The weights are put back after each update, so that a step's gradients depend on its batches alone.
START = """
import collections, itertools, os, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import *
rank = int(os.environ["RANK"])
torch.manual_seed(0)
X = torch.randn(1206, 2)
def put_back(optimizer, *_):
    for group in optimizer.param_groups:
        for p in group["params"]:
            p.data.fill_(0.5)
register_optimizer_step_post_hook(put_back)
"""
PLAIN = """
dist.init_process_group("gloo")
sampler = DistributedSampler(X)
loader = DataLoader(X, 4, sampler=sampler)
model = DDP(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
def ahead(batches):
    held = collections.deque()
    for batch in batches:
        held.append(batch)
        if len(held) > 3:
            yield held.popleft()
    yield from held
for epoch in range(2):
    sampler.set_epoch(epoch)
    model.train()
    for x in loader:
        model(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step(); scheduler.step(); optimizer.zero_grad(set_to_none=False)
        dist.all_reduce(torch.ones(1))
    model.eval()
    with torch.no_grad():
        for x in DataLoader(X[:20], 4):
            model(x)
"""
UPDATE = "optimizer.step(); scheduler.step(); optimizer.zero_grad(set_to_none=False)"
TWO_OPTIMIZERS = """
dist.init_process_group("gloo")
maker, judge = DDP(torch.nn.Linear(2, 2)), torch.nn.Linear(2, 1)
making, judging = (torch.optim.SGD(model.parameters(), lr=0.1) for model in (maker, judge))
loader = DataLoader(X, 4, sampler=DistributedSampler(X))
for x in loader:
    made = maker(x)
    judging.zero_grad()
    judge(made.detach()).square().mean().backward()
    judging.step()
    making.zero_grad()
    judge(made).mean().backward()
    dist.all_reduce(maker.module.weight.grad)
    making.step()
"""
ACCELERATE = """
import accelerate
accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(X, 2))
for epoch in range(2):
    for x in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
"""
TRAINER = """
import transformers
class Net(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}
arguments = transformers.TrainingArguments(
    "out", use_cpu=True, report_to="none", save_strategy="no", disable_tqdm=True, per_device_train_batch_size=2,
    gradient_accumulation_steps=2, num_train_epochs=2, optim="sgd",
)
transformers.Trainer(Net(2, 1), arguments, train_dataset=[{"x": x} for x in X[:-2]]).train()
"""
LIGHTNING = """
import lightning as L
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)
    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
L.Trainer(
    max_epochs=2, accumulate_grad_batches=2, logger=False, enable_checkpointing=False, enable_progress_bar=False,
    accelerator="cpu", devices=2, strategy="ddp",
).fit(Module(), DataLoader(X[:-2], 2, shuffle=True))
"""
# Every script takes 302 steps, most in two passes of 151 that end with a short one.
RANGES = ((0, 2), (3, 4), (149, 153), (261, 263), (300, 400))


def plain(*changes):
    source = PLAIN
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    return source


SCRIPTS = {
    "plain": (PLAIN, True),
    "workers": (plain(("sampler=sampler", "sampler=sampler, num_workers=2, persistent_workers=True")), True),
    "accumulation": (
        plain(
            ("X, 4, sampler", "X, 2, sampler"),
            ("for x in loader", "for n, x in enumerate(loader)"),
            (UPDATE, f"if n % 2: {UPDATE}"),
        ),
        False,
    ),
    "reading ahead": (plain(("x in loader", "x in ahead(loader)")), False),
    "stream": (
        plain(
            (
                "loader = DataLoader(X, 4, sampler=sampler)",
                "class Stream(IterableDataset):\n    def __iter__(self): return iter(X[rank::2])\n"
                "loader = DataLoader(Stream(), 4)",
            )
        ),
        False,
    ),
    "no loader": (plain(("x in loader", "x in X[rank::2].split(4)")), False),
    "two optimizers": (TWO_OPTIMIZERS, True),
    "Accelerate": (ACCELERATE, False),
    "Trainer": (TRAINER, True),
    "Lightning": (LIGHTNING, True),
}


# These train on the batches of the plain loop, so they need no real run of their own.
LIKE_PLAIN = ("workers", "reading ahead")


@pytest.fixture(scope="module")
def hear(warm_launcher, tmp_path_factory):
    @functools.cache
    def run(source, real_steps):
        folder = tmp_path_factory.mktemp("run")
        shutil.copy(Path(__file__).with_name("noting_job.py"), folder)
        listen = f"import noting_job; noting_job.install({{'folder': {str(folder)!r}}})"
        (folder / "train.py").write_text(f"{listen}{START}{source}")
        job = Job(recording=Recording(str(folder / "record")), skim=Skim(str(folder), 60, real_steps=real_steps))
        command = script_command([str(folder / "train.py")], 2)
        running = warm_launcher.start(command, job, logs=folder / "logs", cwd=folder)
        deadline = time.monotonic() + 120
        while not running.done() and time.monotonic() < deadline:
            time.sleep(0.02)
        codes = running.exit_codes()
        running.stop()
        assert codes == [0, 0], running.output(0)
        ranks = [json.loads((folder / f"heard-{rank}.json").read_text()) for rank in range(2)]
        return ranks, read_run(folder / "record").first.skim

    return run


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_steps_in_a_range_are_those_of_the_real_run(hear, name):
    source, leaps = SCRIPTS[name]
    whole, no_skim = hear(PLAIN if name in LIKE_PLAIN else source, ((0, 1000),))
    woken, skim = hear(source, RANGES)
    assert no_skim is None
    assert (skim.step, skim.leapt, skim.gave_up) == (2, leaps, "")
    wanted = [str(step) for start, stop in RANGES for step in range(start, min(stop, 302))]
    for real, own in zip(whole, woken, strict=True):
        assert (own["steps"], real["steps"], list(own["real"])) == (302, 302, wanted)
        for step in wanted:
            assert own["real"][step] == real["real"][step], step
        assert own["after"] == real["after"]


def test_a_run_that_cannot_be_skimmed_trains_on(hear):
    joined = plain(("for epoch in range(2):", "dist.algorithms.Join([model]).__enter__()\nfor epoch in range(1):"))
    ranks, skim = hear(f"import torch.distributed.algorithms\n{joined}", RANGES)
    assert skim is None
    assert [len(rank["real"]) for rank in ranks] == [151, 151]
