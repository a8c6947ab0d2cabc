"""Each script runs in a process of its own, since following the loop changes torch for good."""

import json
import subprocess
import sys
import textwrap

import pytest

PREAMBLE = """
import atexit, copy, gc, json, linecache, os, sys, weakref
import torch
from torch import nn
from samerun._agent.loop import models, state, steps

def report():
    looks = []
    def look(optimizer):
        found = state.kept({id(tensor) for tensor in steps.parameters_of(optimizer)})
        following = state.follows_weights(found)
        assert len({id(one.tensor) for one in found}) == len({one.name for one in found}) == len(found)
        looks.append({
            one.name: {
                "kind": one.kind,
                "follows": one.name in following,
                "sum": float(torch.Tensor.sum(one.tensor.detach().as_subclass(torch.Tensor))),
                "line": linecache.getline(*one.stack[0][:2]) if one.stack else "",
                "module": type(one.module).__name__,
            }
            for one in found
        })
    steps.gradients_ready.connect(look)
    atexit.register(lambda: print(json.dumps(looks)))
report()

def build():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))

def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(8, 6)).square().mean().backward()
    optimizer.step()

torch.manual_seed(0)
"""

EVERY_KIND = """
class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))
        self.memory = torch.zeros(5)

class Average:
    __slots__ = ("shadow",)
    def __init__(self, model):
        self.shadow = {name: p.detach().clone() for name, p in model.named_parameters()}

class Touchy(list):
    def refuse(self, *args):
        os._exit(3)
    __len__ = __iter__ = __getitem__ = __getattr__ = __bool__ = refuse
    __class__ = __dict__ = property(refuse)

class TouchyObject:
    __len__ = __getattribute__ = __eq__ = Touchy.refuse
    __class__ = __dict__ = property(Touchy.refuse)

def averaging(model):
    slow = {p: p.detach().clone() for p in model.parameters()}
    return lambda: slow

def main(other):
    gc.disable()
    net = build()
    net[0].bias.requires_grad_(False)
    model = nn.DataParallel(net) if other else net
    if other:
        only_here, garbage, front = copy.deepcopy(net), build(), net[:2]
        garbage.cycle = [garbage]
        del garbage
        extra = Centred()
    teacher = copy.deepcopy(net)
    criterion = Centred()
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.01, momentum=0.5)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    shadow = [p.detach().clone() for p in net.parameters()]
    ema, update = Average(model), averaging(net)
    flat = nn.utils.parameters_to_vector(net.parameters()).detach()
    residuals = [torch.randn_like(p) for p in net.parameters()]
    aliases, views = net.state_dict(), [p.data for p in net.parameters()]
    centre = torch.zeros(2)
    touchy = Touchy([torch.ones(7)]), TouchyObject()
    data = torch.utils.data.TensorDataset(torch.ones(9, 2))
    rows = [torch.ones(16) for _ in range(40)]
    for step in range(7):
        train(model, optimizer)
        centre, checkpoint = centre + 1, optimizer.state_dict()
        shadow = [0.9 * old + 0.1 * p.detach() for old, p in zip(shadow, net.parameters())]
        if step == 0:
            copy.deepcopy(net)(torch.randn(8, 6))
        if step == 2:
            gone = weakref.ref(criterion)
            del criterion
            assert gone() is None
        if step == 4:
            late = nn.BatchNorm1d(2, affine=False)
    assert len(models.known_models()) == 2

main(len(sys.argv) > 1)
"""

CALLBACK = """
class Averaging(Base):
    def begin(self, model):
        self.shadow = [p.detach().clone() for p in model.parameters()]
"""

LIGHTNING = f"""
import lightning
Base = lightning.Callback
{CALLBACK}
    def on_train_start(self, trainer, module):
        self.begin(module)

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        import torchmetrics
        self.net, self.mean = build(), torchmetrics.MeanMetric()
        self.mean.register_buffer("count", torch.zeros(1))
    def training_step(self, batch):
        return self.net(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
loader = torch.utils.data.DataLoader(torch.randn(32, 6), batch_size=8)
lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[Averaging()], **quiet).fit(Task(), loader)
"""

TRAINER = f"""
import transformers
Base = transformers.TrainerCallback
{CALLBACK}
    def on_train_begin(self, args, state, control, model, **rest):
        self.begin(model)

class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = build()
    def forward(self, x):
        return (self.net(x).square().mean(),)

arguments = transformers.TrainingArguments("out", max_steps=4, use_cpu=True, report_to=[], save_strategy="no")
rows = [dict(x=row) for row in torch.randn(32, 6)]
trainer = transformers.Trainer(Task(), arguments, train_dataset=rows, callbacks=[Averaging()])
trainer.train()
"""


def looks(folder, source, *args):
    """What was kept in each step."""
    script = folder / f"train{len(args)}.py"
    script.write_text("\n" * len(args) + PREAMBLE + textwrap.dedent(source))
    done = subprocess.run([sys.executable, script, *args], cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def ending(look, words):
    (found,) = (one for name, one in look.items() if name.endswith(words))
    return found


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return looks(tmp_path_factory.mktemp("plain"), EVERY_KIND)


@pytest.mark.parametrize(
    ("words", "kind", "line"),
    [
        ("-0/1.running_mean", "buffer", "BatchNorm1d(16)"),
        ("-0/0.bias", "weight", "Linear(6, 16)"),
        ("-teacher/2.weight", "weight", "teacher = "),
        ("-criterion/centre", "buffer", "criterion = "),
        ("-criterion/memory", "loose", "self.memory = "),
        ("script/shadow[3]", "copy", "shadow = [p.detach()"),
        ("script/ema.shadow['2.weight']", "copy", "self.shadow = "),
        ("script/update.slow[0]", "copy", "ema, update = "),
        ("script/flat", "copy", "flat = "),
        ("GradScaler/scale", "scale", "scaler = "),
        ("GradScaler/growth_tracker", "scale", "scaler = "),
        ("script/centre", "loose", "centre = torch.zeros(2)"),
        ("script/touchy[0][0]", "loose", "touchy = "),
    ],
)
def test_each_kind_is_found_with_its_line(plain, words, kind, line):
    found = ending(plain[0], words)
    assert found["kind"] == kind and line in found["line"]


def test_trained_weights_their_aliases_and_data_are_left_out(plain):
    for look in plain:
        assert not [name for name in look if name.endswith("-0/0.weight")]
        assert not [name for name in look if name.startswith(("script/aliases", "script/views", "script/data"))]
        assert not [name for name in look if name.startswith(("script/rows", "script/checkpoint"))]


def test_a_variable_is_followed_when_it_is_bound_anew(plain):
    assert [look["script/centre"]["sum"] for look in plain] == [2 * step for step in range(7)]
    assert len({look["script/shadow[0]"]["sum"] for look in plain}) == 7


def test_only_copies_follow_the_weights(plain):
    following = {name.partition("[")[0] for name, one in plain[-1].items() if one["follows"]}
    assert following == {"script/shadow", "script/ema.shadow", "script/update.slow", "script/flat"}
    assert plain[-1]["script/residuals[0]"]["kind"] == "copy"


def test_modules_come_and_go(plain):
    owners = [{name.partition("/")[0].partition("-")[2] for name in look} - {""} for look in plain]
    assert owners == [{"0", "teacher", "criterion"}] * 3 + [{"0", "teacher"}] * 2 + [{"0", "teacher", "late"}] * 2


def test_wrappers_garbage_and_further_modules_rename_nothing(plain, tmp_path):
    for own, other in zip(plain, looks(tmp_path, EVERY_KIND, "other"), strict=True):
        assert [name for name in other if "-only_here/" not in name and "-extra/" not in name] == list(own)
        assert {name: other[name]["sum"] for name in own if "teacher" in name} == {
            name: one["sum"] for name, one in own.items() if "teacher" in name
        }


@pytest.mark.parametrize("source", [LIGHTNING, TRAINER], ids=["lightning", "trainer"])
@pytest.mark.thorough
def test_a_callbacks_average(tmp_path, source):
    for look in looks(tmp_path, source):
        copies = {name: one for name, one in look.items() if one["kind"] == "copy"}
        assert list(copies) == [f"Averaging/shadow[{n}]" for n in range(6)]
        assert all(one["follows"] and "self.shadow = " in one["line"] for one in copies.values())
        assert [one["module"] for one in look.values() if one["kind"] == "buffer"] == ["BatchNorm1d"] * 3


def test_weights_outside_modules_and_a_module_that_only_a_library_holds(tmp_path):
    source = """
    import functools
    hidden = functools.cache(lambda: nn.BatchNorm1d(2, affine=False))
    hidden()
    weights = [torch.randn(6, 16, requires_grad=True), torch.randn(16, requires_grad=True)]
    mean = [weight.detach().clone() for weight in weights]
    optimizer = torch.optim.SGD(weights, lr=0.01)
    train(lambda x: x @ weights[0] + weights[1], optimizer)
    """
    (look,) = looks(tmp_path, source)
    assert look["script/mean[0]"]["follows"] and ending(look, "/running_var")["kind"] == "buffer"
