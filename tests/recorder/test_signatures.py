"""A change of a step's signature is recorded at its step, real or skimmed, and nothing else is."""

import time

import pytest

from samerun._core.jobs import Job, Recording, Skim
from samerun._core.record import schema
from samerun._driver.launch import script_command
from samerun._driver.records.reader import read_run

SCRIPT = """
import torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.drop = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Dropout(0.1)
        self.b.weight, self.c.weight.data = self.a.weight, self.a.weight.data
        self.heat = 1.0
    def forward(self, x, scale=1):
        return self.c(self.b(self.drop(self.a(x)))).mean(1) * scale / self.heat
class Crop:
    rows = 3
    def __call__(self, x):
        return x[:self.rows]
class Data(torch.utils.data.Dataset):
    def __init__(self):
        self.transforms, self.noise = [Crop()], 0.0
    def __len__(self):
        return 79
    def __getitem__(self, n):
        return self.transforms[0](torch.randn(8, 4)), n % 4
net, data, criterion = Net(), Data(), nn.CrossEntropyLoss()
model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
loader = torch.utils.data.DataLoader(data, 2)
scale, weight, limit, done = 1, 0.5, 1.0, 0
for epoch in range(EPOCHS):
    model.train()
    # each epoch
    for x, y in loader:
        # each step
        out = model(x, scale=scale)
        optimizer.zero_grad()
        (criterion(out, y) + weight * out.square().mean()).backward()
        if limit:
            nn.utils.clip_grad_norm_(net.parameters(), limit)
        optimizer.step()
        scheduler.step()
    model.eval()
    for x, y in torch.utils.data.DataLoader(data, 50):
        with torch.set_grad_enabled(epoch % 2 == 1):
            net(x[:, :2], scale=7)
"""
STEPS_AN_EPOCH = 40
# One in each epoch, from the second on.
CHANGES = [
    ("net.drop.train = lambda mode: None; net.drop.training = False", {"modes"}),
    ("net.c.bias.requires_grad_(False)", {"frozen"}),
    ("net.c.weight.data = net.c.weight.data.clone()", {"ties"}),
    ("optimizer.param_groups[0]['momentum'] = 0.5", {"optimizer.momentum"}),
    ("optimizer.state.clear()", {"optimizer.state"}),
    ("optimizer.add_param_group({'params': [nn.Parameter(torch.ones(1))]})", {"optimizer.groups", "held"}),
    ("limit = 2.0", {"clip"}),
    ("limit = None", {"clip"}),
    ("net.heat = 2.0", {"attribute Net.heat"}),
    ("criterion.ignore_index = 3", {"attribute CrossEntropyLoss.ignore_index", "loss"}),
    ("data.noise = 0.1", {"dataset"}),
    ("data.transforms[0].rows = 5", {"dataset", "inputs"}),
    ("scale = 2", {"arguments"}),
    ("weight = 0.25", {"loss"}),
    ("model = net; net.a.bias = nn.Parameter(net.a.bias.detach())", {"held"}),
    ("optimizer = torch.optim.SGD(net.parameters(), lr=0.01)", {"optimizer"}),
]
TURNS = """
import torch
maker, judge = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
making, judging = torch.optim.Adam(maker.parameters()), torch.optim.SGD(judge.parameters(), lr=0.1)
for turn in range(100):
    made = maker(torch.randn(4, 2))
    judge.train().requires_grad_(True)
    judge(made.detach()).mean().backward()
    torch.nn.utils.clip_grad_value_(judge.parameters(), 1.0)
    judging.step()
    judge.eval().requires_grad_(False)
    (judge(made).mean() * (2 if turn < 70 else 3) + made.mean()).backward()
    making.step()
"""
HOW = pytest.mark.parametrize("skimmed", [False, True], ids=["real", "skimmed"])


@pytest.fixture
def changes_in(warm_launcher, tmp_path):
    def run(source, skimmed, checking=True):
        (tmp_path / "train.py").write_text(source)
        job = Job(recording=Recording(str(tmp_path / "record"), checking=checking))
        if skimmed:
            job |= Job(skim=Skim(str(tmp_path), 60, samples=20))
        command = script_command([str(tmp_path / "train.py")], 1)
        running = warm_launcher.start(command, job, logs=tmp_path / "logs", cwd=tmp_path)
        began = time.time()
        while not running.done():
            time.sleep(0.02)
        stream = read_run(tmp_path / "record").first
        assert stream.status.ended == "finished", running.output(0)
        assert (stream.skim is not None) == skimmed
        if skimmed:
            assert began < stream.skim.began - stream.skim.trained_seconds < stream.skim.began < stream.end.time
        return [(change.step, change.what) for change in stream.all(schema.Change)]

    return run


def script(epochs, each_epoch="", each_step=""):
    return SCRIPT.replace("EPOCHS", str(epochs)).replace("# each epoch", each_epoch).replace("# each step", each_step)


@HOW
def test_each_change_is_seen_at_its_step(changes_in, skimmed):
    lines = [f"if epoch == {n}: {line}" for n, (line, _) in enumerate(CHANGES, 1)]
    source = script(len(CHANGES) + 2, "\n    ".join(lines))
    source = source.replace("scheduler.step()", "scheduler.step() if epoch < 6 else None")
    wanted = {(n * STEPS_AN_EPOCH, what) for n, (_, parts) in enumerate(CHANGES, 1) for what in parts}
    assert set(changes_in(source, skimmed)) == wanted


@HOW
def test_a_steady_run_has_none(changes_in, skimmed):
    """Though it has a schedule, a short last batch, and evaluations with and without gradients."""
    assert changes_in(script(4), skimmed) == []


@HOW
def test_optimizers_that_take_turns_are_each_compared_with_themselves(changes_in, skimmed):
    [(step, what)] = changes_in(TURNS, skimmed)
    assert what == "loss"
    assert step in (range(141, 141 + 16, 2) if skimmed else [141])


def test_a_change_within_a_skimmed_pass_is_seen_soon(changes_in):
    [(step, what)] = changes_in(script(3, each_step="done += 1; net.heat = 1 + (done > 90)"), skimmed=True)
    assert what == "attribute Net.heat"
    assert 90 <= step < 90 + 16


def test_what_changes_in_every_step_is_written_ever_less_often(changes_in):
    changes = changes_in(script(3, each_step="weight *= 0.99"), skimmed=False)
    assert changes == [(step, "loss") for step in (*range(1, 9), 12, 18, 27, 41, 62, 93)]


def test_a_loss_that_the_model_makes_is_followed_in_real_steps(changes_in):
    source = """
import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean() * (1.5 if step < 3 else 2.5)}
net = Net(2, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for step in range(60):
    net(torch.randn(2, 2))["loss"].backward()
    optimizer.step()
"""
    assert changes_in(source, skimmed=True) == [(3, "loss")]


def test_record_signs_nothing(changes_in):
    assert changes_in(script(2, "weight = epoch"), skimmed=False, checking=False) == []
