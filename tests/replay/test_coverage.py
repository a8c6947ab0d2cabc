"""Correct programs of many shapes are proved, and what cannot be verified is unproven."""

import pytest
from programs import BROADCAST_BY_HAND, PARTS, lines, program
from verdicts import assert_clean, assert_names, assert_same, part

pytestmark = pytest.mark.thorough

SEQUENCES = """
dataset = [({"tokens": torch.arange(2 + i % 7) * (i + 1) % 11 + 1}, Y[i]) for i in range(240)]
def collate(samples):
    tokens = nn.utils.rnn.pad_sequence([sample["tokens"] for sample, _ in samples])
    return {"tokens": tokens}, torch.stack([label for _, label in samples])
"""
TIME_FIRST = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.out = nn.Embedding(12, 5), nn.GRU(5, 5, 2, dropout=0.3), nn.Linear(5, 3)
    def forward(self, x):
        states = self.rnn(self.embed(x["tokens"]))[0]
        return self.out(((states + torch.randn_like(states)) * (x["tokens"] > 0)[..., None]).sum(0))
net = Net()
"""
CHECKPOINTED = """
from torch.utils.checkpoint import checkpoint
class Net(nn.Sequential):
    def forward(self, x):
        noisy = lambda h: self[1](F.dropout(h, 0.3) + torch.rand_like(h))
        return self[2](checkpoint(noisy, self[0](x), use_reentrant=False))
net = Net(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
"""
SCALED = "scaler.step(optimizer)\nscaler.update()"
LAYERS = "net = nn.Sequential(\n    nn.Linear(6, 16),\n    nn.Linear(16, 16),\n    nn.Tanh(),\n    nn.Linear(16, 3))"

CORRECT = {
    "nested, padded and time-first": {
        "dataset": SEQUENCES,
        "loader": PARTS["loader"].replace("sampler=sampler", "sampler=sampler, collate_fn=collate, num_workers=1"),
        "net": TIME_FIRST,
    },
    "noise under checkpointing": {"net": CHECKPOINTED},
    "autocast and GradScaler": {
        "scheduler": "scaler = torch.amp.GradScaler('cpu')",
        "optimizer": "optimizer = torch.optim.AdamW(model.parameters(), fused=True)",
        "loss": f"with torch.autocast('cpu'):\n    {PARTS['loss']}",
        "backward": "optimizer.zero_grad()\nscaler.scale(loss).backward()",
        "step": SCALED,
    },
    "no loader, other rows on each side": {
        "loader": "own_x, own_y = X.chunk(world)[rank], Y.chunk(world)[rank]",
        "epoch": "pass",
        "loop": "for rows in torch.randperm(len(own_x)).split(batch):",
        "loss": "loss = F.cross_entropy(model(own_x[rows] + torch.randn(batch, 6)), own_y[rows])",
    },
    "rows from numpy": {
        "loader": "rng = np.random.default_rng(rank)",
        "epoch": "pass",
        "loop": "for rows in (rng.integers(240, size=batch) for _ in range(10)):",
        "loss": "loss = F.cross_entropy(model(torch.from_numpy(X.numpy()[rows])), torch.tensor(Y.numpy()[rows]))",
    },
    "a stream of whole batches": {
        "dataset": """
        class Batches(IterableDataset):
            def __iter__(self):
                return zip(X.chunk(world)[rank].split(batch), Y.chunk(world)[rank].split(batch))
        """,
        "loader": "loader = DataLoader(Batches(), batch_size=None)",
        "epoch": "pass",
    },
    "gradients that are slices of a buffer, one as long as a batch": {
        "wrap": lines(
            BROADCAST_BY_HAND,
            "flat = torch.zeros(163)",
            "for p, at in zip(net.parameters(), (0, 96, 112, 160)):\n    p.grad = flat[at : at + p.numel()].view_as(p)",
        ),
        "loader": "batch = 16 // world",
        "epoch": "pass",
        "loop": "for rows in torch.arange(240).view(-1, world, batch)[:, rank]:",
        "loss": "loss = F.cross_entropy(model(X[rows]), Y[rows])",
        "backward": "flat.zero_()\nloss.backward()\ndist.all_reduce(flat)\nflat /= world",
    },
    "a parameter outside any module": {
        "optimizer": "gain = nn.Parameter(torch.ones(()))\noptimizer = torch.optim.Adam([gain, *model.parameters()])",
        "loss": "loss = F.cross_entropy(gain * model(x), y)",
        "step": lines("dist.all_reduce(gain.grad)\ngain.grad /= world", PARTS["step"]),
    },
}


@pytest.mark.parametrize("parts", CORRECT.values(), ids=CORRECT)
def test_a_correct_program_is_proved(check_script, parts):
    result = check_script(program(**parts))
    assert_same(result)
    assert result.proof["steps"] >= 20
    assert result.proof["error"] < result.proof["tolerance"] < 1e-3


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        ("net[1].weight.register_hook(lambda g: g * 1.001)", "gradient of `1.weight`"),
        ("net[1].register_full_backward_hook(lambda m, given, taken: (given[0] * 1.001,))", "backward pass of `1`"),
        ("net[1].register_forward_hook(lambda m, given, made: made * torch.tensor(1.001))", "in `1` calls `mul`"),
    ],
)
def test_an_error_of_a_thousandth_is_placed_in_its_layer(check_script, fault, where):
    result = check_script(program(net=lines(LAYERS, f"if world > 1:\n    {fault}")))
    code = "model-mismatch" if "forward_hook" in fault else "step-mismatch"
    assert where in assert_names(result, code, "nn.Linear(16, 16)").message


def test_inputs_that_depend_on_the_rest_of_the_batch_are_coupled(check_script):
    result = check_script(program(loss="loss = F.cross_entropy(model(x - x.mean(0)), y)"))
    assert "input" in assert_names(result, "batch-coupling", "x.mean(0)").message
    assert result.is_exhaustive


NATIVE_NOISE = lines(
    PARTS["net"], "net[1].register_forward_hook(lambda layer, given, made: torch.ops.aten.dropout(made, 0.3, True))"
)


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"net": NATIVE_NOISE}, "cannot be made equal"),
        ({"loss": PARTS["loss"] + " * (1 + os.urandom(1)[0] + os.urandom(1)[0] / 7)"}, "does not repeat itself"),
    ],
    ids=["unknown noise", "unrepeatable"],
)
def test_what_cannot_be_verified_is_unproven_and_no_accusation(check_script, parts, reason):
    result = check_script(program(**parts))
    assert_clean(result)
    assert result.verdict == "unproven"
    assert reason in part(result, "step").reason


def test_the_samples_and_weights_are_removed_afterwards(check_script, tmp_path):
    (tmp_path / "scratch").mkdir()
    assert_same(check_script(program(), scratch=tmp_path / "scratch"))
    assert list((tmp_path / "scratch").iterdir()) == []
