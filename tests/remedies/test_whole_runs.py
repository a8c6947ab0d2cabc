"""`run --fix`: the same model at any number of processes, and after a resume."""

import json
import math

import pytest

from samerun._core.errors import SamerunError
from samerun._driver import checking
from samerun._driver.launch import script_command

NOISY = """
    import json, random, sys
    import numpy as np, torch, torch.distributed as dist
    from torch import nn
    from torch.utils.checkpoint import checkpoint
    from torch.utils.data import DataLoader, Dataset, DistributedSampler

    flags = set(sys.argv[1:])
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(8 if "reseeded" in flags else 7)
    random.seed(7)

    class Sequences(Dataset):
        def __init__(self):
            self.rows = torch.randn(160, 5, 12, generator=torch.Generator().manual_seed(0))
            self.rng = np.random.default_rng(3)
        def __len__(self):
            return len(self.rows)
        def __getitem__(self, index):
            return self.rows[index] * self.rng.uniform(0.5, 1.5) + 0.1 * random.random() + 0.1 * torch.randn(12)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.TransformerEncoderLayer(12, 3, 20, 0.2, "gelu", batch_first=True)
            self.head = nn.Linear(12, 12)
        def noisy(self, x):
            hidden = self.block(x)
            return hidden + 0.3 * torch.randn_like(hidden)
        def forward(self, x):
            return self.head(checkpoint(self.noisy, x, use_reentrant=False) if "checkpoint" in flags else self.noisy(x))

    data = Sequences()
    sampler = DistributedSampler(data)
    workers = {"num_workers": 2, "persistent_workers": True} if "workers" in flags else {}
    loader = DataLoader(data, 16 // world, sampler=sampler, **workers)
    with torch.random.fork_rng():
        torch.random.default_generator.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(Net())
    if "adam" in flags:
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
    else:
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if "resume" in flags:
        saved = torch.load("saved.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    for epoch in range(3 if "resume" in flags else 0, 5):
        sampler.set_epoch(epoch) if "fixed order" not in flags else None
        for x in loader:
            level = torch.randint(1, 4, (len(x),))
            noise = torch.randn(x.shape) * level[:, None, None] / 4
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x + noise), x).backward()
            optimizer.step()
        if epoch == 2 and rank == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "saved.pt")
    print("RESULT", json.dumps(nn.utils.parameters_to_vector(model.parameters()).tolist()), flush=True)
    dist.barrier()
    dist.destroy_process_group()
"""


def apart(one, other):
    return math.dist(one, other) / math.hypot(*one)


@pytest.mark.thorough
def test_fifty_steps_end_with_the_same_weights_at_one_two_and_four_processes(train, capfd):
    (alone,), said = train(NOISY, n=1)
    for n, flags in ((2, ["workers"]), (4, ["checkpoint"])):
        for weights in train(NOISY, *flags, n=n)[0]:
            assert apart(alone, weights) < 1e-5
    assert apart(train(NOISY, n=1, cured=False)[0][0], train(NOISY, cured=False)[0][0]) > 1e-2
    assert apart(alone, train(NOISY, "reseeded", n=1)[0][0]) > 1e-2
    for part in ("dropout masks", "`randn_like` at train.py", "fused kernel", "data pipeline"):
        assert part in said
    assert "left alone" not in said

    assert checking.run_fixed(script_command(["train.py"], 1)) == 0
    printed = capfd.readouterr()
    assert apart(alone, json.loads(printed.out.removeprefix("RESULT "))) < 1e-5
    assert printed.err.count("samerun: Remedy for shared-noise: dropout masks") == 1


@pytest.mark.parametrize("flags", [["sgd", "fixed order"], ["adam"]], ids=" ".join)
def test_a_resumed_run_goes_on_as_the_unbroken_one(train, flags):
    assert train(NOISY, *flags, n=1)[0] == train(NOISY, *flags, "resume", n=1)[0]


def test_like_names_what_is_wrong_with_its_folder(tmp_path):
    (tmp_path / "train.py").touch()
    command = script_command([str(tmp_path / "train.py")], 1)
    with pytest.raises(SamerunError, match="holds no record"):
        checking.run_fixed(command, tmp_path)
    for text in ("", "[]", '{"codes": 3}'):
        (tmp_path / "remedies.json").write_text(text)
        with pytest.raises(SamerunError, match=r"Cannot read .*remedies\.json"):
            checking.run_fixed(command, tmp_path)


RESTARTED = """
    import json, time, torch.distributed as dist
    from samerun._tensors import exchange

    dist.init_process_group("gloo")
    rank, answers = dist.get_rank(), []
    for attempt, late in enumerate((None, 0, 1)):
        # What new workers would know, in the store that their launcher has kept.
        exchange._compared.clear()
        time.sleep(0.3 * (rank == late))
        answers.append(exchange.compare("weights", {7: rank * (attempt % 2), 8: attempt}, [0, 1]))
        answers.append(exchange.from_first_rank("seed", 10 * attempt + rank))
        dist.barrier()
    print("RESULT", json.dumps(answers), flush=True)
    dist.destroy_process_group()
"""

FOLDS = """
    import json, torch, torch.distributed as dist
    from torch import nn

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    weights = []
    for fold in range(6):
        net = nn.Linear(3, 2)
        # Ranks free their optimizers at other times, so an address comes again on one of them only.
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        weights.append(optimizer if dist.get_rank() else None)
        net(torch.randn(4, 3)).square().mean().backward()
        for tensor in net.parameters():
            dist.all_reduce(tensor.grad)
        optimizer.step()
        weights.append(net.weight.tolist())
        del net, optimizer
    print("RESULT", json.dumps(weights[1::2]), flush=True)
    dist.destroy_process_group()
"""


def test_ranks_ignore_what_an_earlier_attempt_left_in_the_store(train):
    equal, unequal = [[7, 8], []], [[8], [7]]
    assert train(RESTARTED, cured=False)[0] == [[equal, 0, unequal, 0, equal, 0]] * 2


def test_every_fold_starts_its_replicas_alike(train):
    (first, second), said = train(FOLDS)
    assert first == second
    assert "not all ranks came" not in said
