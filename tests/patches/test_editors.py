"""The edits themselves, with no training run: what they write, and that `git apply` makes exactly that of them."""

import codecs
import random
import subprocess
import textwrap
from pathlib import Path

import pytest

from samerun._core.findings import Finding, Location
from samerun._driver.fix.patches import proposals
from samerun._driver.fix.patches.source import NoEdit
from samerun._driver.fix.patches.syntax import Project
from samerun._driver.fix.patching import unified


def offered(folder, code, content, line, name="train.py"):
    file = folder / name
    file.write_bytes(content)
    project = Project(folder, [str(file)])
    found = proposals(Finding(code, "", "", Location(str(file), line)), project)
    return [project.source(file).edited(proposal) for proposal in found]


def sides(marked):
    """Lines that start with - are removed and with + added. The finding is at the line that ends in `#!`."""
    lines = textwrap.dedent(marked).strip("\n").splitlines()
    before, after = ("".join(f"{line[1:]}\n" for line in lines if line[:1] != sign) for sign in "+-")
    return before, after, 1 + next(n for n, line in enumerate(before.splitlines()) if line.endswith("#!"))


EDITS = {
    "shared-noise: before the loop": """
         import torch
         import torch.distributed as dist
         torch.manual_seed(1)  #!
         data = torch.randn(8)
        +# From here on, each rank draws its own noise.
        +if dist.is_initialized() and dist.get_world_size() > 1:
        +    torch.manual_seed(torch.randint(2**31, ()).item() + dist.get_rank())
         for epoch in range(2):
             for x in data:
                 model(x).backward()
    """,
    "shared-noise: a seed in each epoch": """
         import torch
         is_main = dist.get_rank() == 0
         me, world = dist.get_rank(), dist.get_world_size()
         for epoch in range(2):
        -    torch.manual_seed(7 + epoch)  #!
        +    torch.manual_seed((7 + epoch) * world + me)  #!
             loss.backward()
    """,
    "shared-noise: numpy, with no rank in sight": """
        +import os
         import numpy as np
        -rng = np.random.default_rng(seed=3)  #!
        +rng = np.random.default_rng(seed=3 * int(os.environ.get("WORLD_SIZE", 1)) + int(os.environ.get("RANK", 0)))  #!
    """,
    "shared-noise: Accelerate": """
         from accelerate.utils import set_seed
        -note = "é"; set_seed((1 + 2))  #!
        +note = "é"; set_seed((1 + 2), device_specific=True)  #!
    """,
    "shared-noise: Lightning": """
         import lightning as L
        +import torch
         class Net(L.LightningModule):
        +    def on_train_start(self):
        +        if self.trainer.world_size > 1:
        +            torch.manual_seed(torch.randint(2**31, ()).item() + self.global_rank)
        +
             @logged
             def training_step(self, batch): ...
         L.seed_everything(0)  #!
    """,
    "shared-noise: Trainer": """
         import torch, transformers
         trainer = transformers.Trainer(model)  #!
        +
        +class SeedByRank(transformers.TrainerCallback):
        +    def on_train_begin(self, args, state, control, **kwargs):
        +        if args.world_size > 1:
        +            torch.manual_seed(args.seed * args.world_size + args.process_index)
        +
        +trainer.add_callback(SeedByRank())
         trainer.train()
    """,
    "repeated-order: a sampler that may be None": """
         sampler = DistributedSampler(data) if distributed else None
         loader = DataLoader(data, sampler=sampler)
        -for _ in range(3):
        +for epoch in range(3):
           bar = tqdm(loader)
        +  if hasattr(loader.sampler, "set_epoch"):
        +    loader.sampler.set_epoch(epoch)
           for i, x in enumerate(bar):  #!
             pass
    """,
    "repeated-order: the epochs are in the caller": """
         def one_pass(model, batches):
             for x in batches:  #!
                 pass
         train = DataLoader(data, sampler=DistributedSampler(data))
         for e in range(3):
        +    train.sampler.set_epoch(e)
             one_pass(model, train)
    """,
    "unsynced-init: after the load": """
         from torch import distributed as d
         def build():
             return Net()  #!
         net = build()
         if rank == 0:
             net.load_state_dict(saved)
        +if d.is_initialized():
        +    for weight in net.state_dict().values():
        +        d.broadcast(weight, src=0)
         # Train.
         for x in data:
             net(x).backward()
    """,
    "clip-before-sync: with accumulation": """
         for i, x in enumerate(data):
             model(x).backward()
        -    # Keep steps small.
        -    if limit:
        -        clip_grad_norm_(  #!
        -            weights, limit)
             if i % 2:
                 average(model)
                 scheduler.step()
        +        # Keep steps small.
        +        if limit:
        +            clip_grad_norm_(  #!
        +                weights, limit)
                 optimizer.step()
    """,
    "stale-optimizer: with its scheduler": """
         model = Net()
        -optimizer = SGD(model.parameters())  #!
        -scheduler = StepLR(optimizer)
         model.head = Linear(2, 2)
         model.to(device)
        +optimizer = SGD(model.parameters())  #!
        +scheduler = StepLR(optimizer)
         data = load()
         train(model, optimizer)
    """,
    "partial-evaluation: Accelerate": """
         for x, y in held_out:
        -    guess = accelerator.gather(model(x).gather(1, y))
        -    y = accelerator.gather(y)  #!
        +    guess = accelerator.gather_for_metrics(model(x).gather(1, y))
        +    y = accelerator.gather_for_metrics(y)  #!
    """,
    "partial-evaluation: Lightning": """
         class Net(LightningModule):
             def training_step(self, batch):
                 self.log("loss", 1)
             def validation_step(self, batch):
        -        self.log("accuracy", x.log(), prog_bar=True)
        +        self.log("accuracy", x.log(), sync_dist=True, prog_bar=True)
         trainer.fit(net)  #!
    """,
    "global-batch-changed: Accelerate": """
         accelerator = Accelerator()
        -loader = DataLoader(data, batch_size=args.batch)  #!
        +loader = DataLoader(data, batch_size=args.batch // accelerator.num_processes)  #!
    """,
    "unsynced-gradients: round the wrapper": """
        -loss = self.ddp.module(x).sum()  #!
        +loss = self.ddp(x).sum()  #!
    """,
}


@pytest.mark.parametrize("name", EDITS)
def test_the_first_edit_offered(tmp_path, name):
    before, after, line = sides(EDITS[name])
    assert offered(tmp_path, name.partition(":")[0], before.encode(), line)[0].decode() == after


@pytest.mark.parametrize(
    ("code", "text", "reason"),
    [
        ("loss-weighting", "x = 1", "not a small edit"),
        ("repeated-order", "for x in loader: pass", "shape"),
        ("clip-before-sync", "clip_grad_norm_(w, 1)\noptimizer.step()", "shape"),
        ("clip-before-sync", "a = 1; clip_grad_norm_(w, 1)\nsync()\noptimizer.step()", "more than one statement"),
        ("stale-optimizer", "o = SGD(m.parameters(), note='''a\nb''')\nm.to(d)", "string of several lines"),
        ("stale-optimizer", "def broken(:", "cannot be read as Python"),
        ("stale-optimizer", "", "no code at line 1"),
    ],
)
def test_it_says_why_there_is_no_edit(tmp_path, code, text, reason):
    with pytest.raises(NoEdit, match=reason):
        offered(tmp_path, code, text.encode(), 1)


def test_files_that_are_not_the_projects_are_left_alone(tmp_path):
    for file, reason in (("elsewhere.py", "outside"), ("project/env/site-packages/lib.py", "installed")):
        with pytest.raises(NoEdit, match=reason):
            Project(tmp_path / "project", []).source(tmp_path / file)


def test_git_applies_it_however_the_file_is_saved(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    folder = tmp_path / "below the top"
    folder.mkdir()
    chance = random.Random(0)
    for name in list(EDITS) * 3:
        before, after, line = sides(EDITS[name])
        encoding, mark = chance.choice([("utf-8", b""), ("utf-8", codecs.BOM_UTF8), ("latin-1", b""), ("cp1252", b"")])
        newline, tail = chance.choice(["\n", "\r\n", "\r"]), chance.choice(["", "\n"])
        level = chance.choice(["    ", "\t", "  "]) if "\n    " in before and "  bar" not in before else "    "
        head = f'# coding: {encoding}\n"""Déjà \x0c vu."""\n'
        old, new = (
            mark + f"{head}{text}'end'{tail}".replace("    ", level).replace("\n", newline).encode(encoding)
            for text in (before, after)
        )
        file = chance.choice(["train.py", "my train.py", 'a"b\\é.py'])
        assert offered(folder, name.partition(":")[0], old, line + 2, file)[0] == new
        apply = ["git", "-c", "core.autocrlf=false", "apply", "--whitespace=nowarn"]
        subprocess.run(apply, input=unified(Path(file), old, new), cwd=folder, check=True)
        assert (folder / file).read_bytes() == new


def test_a_statement_moves_past_a_last_line_with_no_ending(tmp_path):
    [moved] = offered(tmp_path, "stale-optimizer", b"o = SGD(m.parameters())\r\nm.to(d)", 1)
    assert moved == b"m.to(d)\r\no = SGD(m.parameters())\r\n"
