"""Each part of a run: a difference in it is named with both values, and its look-alike is proved."""

import math

import pytest
from programs import AVERAGE_BY_HAND, BROADCAST_BY_HAND, PARTS, lines, program
from verdicts import alarms, assert_names, assert_same, part

AUGMENTED = """
class Rows(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y
    def __len__(self):
        return len(self.y)
    def __getitem__(self, index):
        row = self.x[index].flip(0) if random.random() < {chance} else self.x[index]
        return row + 0.1 * torch.randn(6), self.y[index]
dataset = Rows({rows})
random.seed(rank)
"""
SEED = "torch.manual_seed(7)"
OWN_SHARD = "loader = DataLoader(dataset, batch, shuffle=True)"
STREAM = """
class Stream(IterableDataset):
    def __iter__(self):
        for place in {places}:
            yield X[place % 240] + place // 240, Y[place % 240]
dataset = Stream()
"""
STREAMED = {"loader": "loader = DataLoader(dataset, batch)", "epoch": "pass"}
DROPOUT = "net = nn.Sequential(nn.Linear(6, 16), nn.Dropout({}), nn.Linear(16, 3))"
AVERAGE = {
    "scheduler": lines(PARTS["scheduler"], "shadow = [p.detach().clone() for p in net.parameters()]"),
    "step": lines(PARTS["step"], "for kept, p in zip(shadow, net.parameters()):\n    kept.lerp_(p.data, {})"),
}
BALANCED = """
dataset, epochs = TensorDataset(X, Y), 4
class Balanced(torch.utils.data.Sampler):
    def set_epoch(self, epoch):
        self.source = torch.Generator().manual_seed(100 * epoch + 10 * world + rank)
    def __len__(self):
        return 240 // world
    def __iter__(self):
        chances = torch.bincount(Y).float()[Y] ** ({power})
        return iter(torch.multinomial(chances, len(self), True, generator=self.source).tolist())
sampler = Balanced()
"""
TWO_OPTIMIZERS = "optimizer, second = (torch.optim.SGD(layer.parameters(), lr=0.1) for layer in net[::2])"
EVALUATION = """
net.eval()
with torch.no_grad():
    own_x, own_y = held_x[rank::world], held_y[rank::world]
    sums = torch.tensor([F.cross_entropy(net(own_x), own_y, reduction="sum"), len(own_y)])
    {reduction}
net.train()
mean_loss = loss.detach().clone()
dist.all_reduce(mean_loss)
if rank == 0:
    print(f"{{world}} ranks, {{time.time()}}: train {{loss:.4f}} held-out {{{value}:.4f}}")
"""
WHOLE = "sums = torch.tensor([F.cross_entropy({}, held_y).item(), 1])"


def evaluating(reduction="dist.all_reduce(sums)", value="sums[0] / sums[1]", **parts):
    end = EVALUATION.format(reduction=reduction, value=value)
    return program(group=lines(PARTS["group"], "import time"), end=end, **parts)


def averaging(rate):
    return program(scheduler=AVERAGE["scheduler"], step=AVERAGE["step"].format(rate))


def stream(places="range(rank, 240, world)", **parts):
    return program(dataset=STREAM.format(places=places), **STREAMED, **parts)


def augmented(chance, sharded=False):
    rows = "X[rank::world], Y[rank::world]" if sharded else "X, Y"
    parts = {"loader": OWN_SHARD, "epoch": "pass"} if sharded else {}
    return program(dataset=AUGMENTED.format(chance=chance, rows=rows), **parts)


def balanced(power):
    return program(dataset=BALANCED.format(power=power), loader="loader = DataLoader(dataset, batch, sampler=sampler)")


def plateau(metric):
    return program(
        dataset="dataset, epochs = TensorDataset(X, Y), 4",
        scheduler="plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)",
        epoch=lines(PARTS["epoch"], "total = 0"),
        step="optimizer.step()\ntotal += loss.detach()",
        end=f"dist.all_reduce(total)\nplateau.step({metric})",
    )


def growing(size):
    return program(
        epoch=lines(PARTS["epoch"], f"loader = DataLoader(dataset, {size}, sampler=sampler)"),
        loop="for x, y in itertools.islice(loader, 4):",
    )


DIFFERENT = {
    "a sampler's own weights": (balanced("3 * world - 4"), "sampling-mismatch", "DataLoader", "how often"),
    "a batch that grows later": (growing("batch * world**epoch"), "global-batch-changed", "DataLoader", "48 samples"),
    "a plateau scheduler's metric": (plateau("total * (3 - 2 * world)"), "evaluation-mismatch", "plateau.step", "goes"),
    "dropout in evaluation": (
        evaluating(WHOLE.format("F.dropout(net(held_x), 0.5, world > 1)")), "evaluation-mismatch", "", "`held-out`",
    ),
    "augmentation": (augmented("0.25 * world"), "input-mismatch", "DataLoader", "samples differ"),
    "augmentation of a shard": (augmented("0.3 * world", sharded=True), "input-mismatch", "DataLoader", "samples"),
    "half of an endless stream": (
        stream("itertools.count(rank, world * world)", loop="for x, y in itertools.islice(loader, 10):"),
        "missing-samples", "DataLoader", "the ranks get",
    ),
    "after the loader": (
        program(loss="loss = F.cross_entropy(model(x * (0.7 + 0.1 * world)), y)"), "input-mismatch", "0.7", "0.9 here",
    ),
    "a sampler that shuffles": (
        program(loader=PARTS["loader"].replace("world, rank)", "world, rank, shuffle=world > 1)")),
        "sampling-mismatch", "DataLoader", "shuffled here",
    ),
    "an initialiser": (
        program(net=lines(PARTS["net"], "nn.init.normal_(net[2].bias, std=0.02 + 0.001 * world)")),
        "init-mismatch", "nn.Linear", "`2.bias`",
    ),
    "a width": (
        program(net="net = nn.Sequential(nn.Linear(6, 8 * world), nn.Linear(8 * world, 3))"),
        "model-mismatch", "nn.Linear", "(16, 6) here, and of shape (8, 6)",
    ),
    "a width of the first of two models": (
        program(
            net="net, head = nn.Sequential(nn.Linear(6, 8 * world), nn.Linear(8 * world, 3)), nn.Linear(3, 3)",
            wrap="model, head = DDP(net), DDP(nn.Sequential(head, nn.Linear(3, 3)))",
            optimizer="optimizer = torch.optim.SGD([*net.parameters(), *head.parameters()], lr=0.1)",
            loss="loss = F.cross_entropy(head(model(x)), y)",
        ),
        "model-mismatch", "nn.Linear", "(16, 6) here, and of shape (8, 6)",
    ),
    "a width of zero": (
        program(net="net = nn.Sequential(nn.Linear(6, 16 - 8 * world), nn.Linear(16 - 8 * world, 3))"),
        "model-mismatch", "nn.Linear", "(0, 6) here",
    ),
    "one more drawn row": (
        program(dataset="X = torch.randn(6, 95 + world).T\ndataset = TensorDataset(X, X[:, :3].softmax(1))", seed=SEED),
        "input-mismatch", "DataLoader", "97 samples here, and 96",
    ),
    "one row fewer, with no loader": (
        program(
            epoch="rows = X[: 241 - world]\norder = torch.randperm(len(rows), generator=source).split(24)",
            loop="for x, y in ((rows[own[rank::world]], Y[own[rank::world]]) for own in order):",
        ),
        "missing-samples", "model(x)", "239 samples here, and 240",
    ),
    "a stream that ends a little early": (
        stream("range(rank, 244 - 4 * world, world)"), "missing-samples", "DataLoader", "236 samples here, and 240",
    ),
    "no bias, with gradients averaged by hand": (
        program(
            net="net = nn.Linear(6, 3, bias=world == 1)",
            wrap=BROADCAST_BY_HAND,
            backward=lines(PARTS["backward"], AVERAGE_BY_HAND),
        ),
        "model-mismatch", "nn.Linear", "not there here",
    ),
    "no backward pass": (
        program(
            loop="for x, y in zip(X[rank::world].split(batch), Y[rank::world].split(batch)):",
            backward="if world == 1:\n    loss.backward()",
        ),
        "optimizer-mismatch", "step()", "not computed here",
    ),
    "a teacher's bias": (
        program(
            net=lines(PARTS["net"], "torch.manual_seed(0)", "teacher = nn.Linear(6, 3, world > 1)"),
            loss="loss = F.mse_loss(model(x), teacher(x).detach())",
        ),
        "model-mismatch", "teacher", "(3,) here, and not there",
    ),
    "an activation": (
        program(net=PARTS["net"].replace("Tanh()", "Tanh() if world == 1 else nn.GELU()")),
        "model-mismatch", "GELU", "GELU here, and Tanh",
    ),
    "an average": (averaging("0.001 * world"), "state-mismatch", "lerp_", "0.002 here, and 0.001"),
    "an average that is copied into the model": (
        averaging("0.01 * world") + "for kept, p in zip(shadow, net.parameters()):\n    p.data.copy_(kept)\n",
        "state-mismatch", "lerp_", "0.02 here, and 0.01",
    ),
    "dropout": (program(net=DROPOUT.format("0.1 * world")), "noise-mismatch", "Dropout", "0.2 here, and 0.1"),
    "another kind of dropout": (
        program(net=DROPOUT.format(0.2).replace("nn.Dropout", "(nn.AlphaDropout if world > 1 else nn.Dropout)")),
        "noise-mismatch", "Dropout", "`alpha_dropout` here",
    ),
    "no dropout": (program(net=DROPOUT.format("0.1 * (world == 1)")), "noise-mismatch", "Dropout", "off here"),
    "a recurrent layer's dropout": (
        program(
            net="net = nn.GRU(6, 3, 2, dropout=0.1 * world)", loss="loss = F.cross_entropy(model(x[None])[0][0], y)"
        ),
        "noise-mismatch", "GRU", "0.2 here, and 0.1",
    ),
    "the strength of noise": (
        program(loss="loss = F.cross_entropy(model(x + (0.2 + 0.1 * world) * torch.randn_like(x)), y)"),
        "noise-mismatch", "randn_like", "0.4 here, and 0.3",
    ),
    "an optimizer that is never stepped": (
        program(optimizer=TWO_OPTIMIZERS, step=lines("if world == 1:\n    second.step()", PARTS["step"])),
        "optimizer-mismatch", "second.step", "no step here",
    ),
    "state that is reset": (
        program(end="if world > 1:\n    optimizer.state.clear()"), "optimizer-mismatch", "SGD", "empty here",
    ),
    "weights that are clamped": (
        program(step=lines(PARTS["step"], "if world > 1:\n    net[0].weight.data.clamp_(-0.3, 0.3)")),
        "optimizer-mismatch", "clamp_", "after the update",
    ),
    "clipping on one side": (
        program(step=lines("if world == 1:\n    nn.utils.clip_grad_norm_(net.parameters(), 0.1)", PARTS["step"])),
        "optimizer-mismatch", "clip_grad_norm_", "not at all here",
    ),
    "one rank left in evaluation mode": (
        program(net=DROPOUT.format(0.2), end="if rank == 1:\n    net.eval()"),
        "mode-mismatch", "eval()", "in evaluation",
    ),
    "a frozen layer": (
        program(net=lines(PARTS["net"], "net[0].requires_grad_(world == 1)")),
        "mode-mismatch", "requires_grad_", "frozen here",
    ),
    "epochs": (
        program(dataset="dataset, epochs = TensorDataset(X, Y), 4 // world"),
        "length-mismatch", "for x, y", "20 steps here, and 40",
    ),
    "no step": (program(step="if world == 1:\n    optimizer.step()"), "length-mismatch", "step()", "no step"),
    "a shard's loss, beside a reduced training loss": (evaluating("pass"), "partial-evaluation", "net(own_x)", ""),
    "another number": (
        evaluating(WHOLE.format("net(held_x)"), "sums[0] / (sums[1] + world)"),
        "evaluation-mismatch", "print", "`held-out`",
    ),
}  # fmt: skip

STRICT = """
class Strict(torch.optim.Optimizer):
    def step(self):
        for tensor in self.param_groups[0]["params"]:
            tensor.data -= self.param_groups[0]["lr"] * tensor.grad
"""
EARLY_STOPPING = """
with torch.no_grad():
    if F.cross_entropy(net(X), Y) < 0.55:
        break
"""
GROUPS = """
class Groups(torch.utils.data.Sampler):
    source = np.random.default_rng([rank, world])
    def __iter__(self):
        for _ in range(8):
            groups = self.source.choice(24, batch // 6, replace=False)
            yield [int(10 * group + k) for group in groups for k in self.source.choice(10, 6, replace=False)]
loader = DataLoader(dataset, batch_sampler=Groups())
"""
SAME = {
    "a sampler that draws groups": program(loader=GROUPS, epoch="pass"),
    "a sampler that draws at random": balanced(-1),
    "a batch that grows on both sides": growing("batch * 2**epoch"),
    "a plateau scheduler's metric, summed over the ranks": plateau("total"),
    "a file that is never closed, and a strict optimizer at a padded batch": program(
        dataset="dataset = TensorDataset(X[:49], Y[:49])",
        optimizer=lines(STRICT, "optimizer = Strict(model.parameters(), {'lr': 0.1})"),
        end="open(f'{rank}.txt', 'w').write('epoch 1')\nassert open(f'{rank}.txt').read() == 'epoch 1'",
    ),
    "augmentation, in workers": augmented(0.5).replace("sampler=sampler)", "sampler=sampler, num_workers=1)"),
    "augmentation of a shard, and a dry run": augmented(0.5, sharded=True).replace(
        "for epoch in", "with torch.no_grad():\n    net(X)\nfor epoch in"
    ),
    "an endless stream": stream("itertools.count(rank, world)", loop="for x, y in itertools.islice(loader, 10):"),
    "dropout and clipping in a last step that one side drops": program(
        dataset="dataset = TensorDataset(X[:49], Y[:49])", net=DROPOUT.format(0.2),
        loader=PARTS["loader"].replace("sampler=sampler", "sampler=sampler, drop_last=world == 1"),
        step=lines("nn.utils.clip_grad_norm_(net.parameters(), 0.1)", PARTS["step"]),
    ),
    "a data set that is cut to divide evenly": program(
        dataset="dataset = Subset(TensorDataset(X, Y), range(239 - 239 % world))"
    ),
    "no seed at all": program(seed="pass", net=DROPOUT.format(0.2)),
    "another seed": program(seed="torch.manual_seed(7 * world + rank)", net=DROPOUT.format(0.2)),
    "an average that only the first rank keeps": averaging(0.01).replace("(shadow,", "(shadow * (rank == 0),"),
    "times, counts and a rank's training loss": evaluating(),
    "early stopping": program(
        dataset="dataset, epochs = TensorDataset(X, Y), 30", net=DROPOUT.format(0.5),
        end=lines("net.eval()", EARLY_STOPPING, "net.train()")
    ),
    "a fused rule": program(optimizer="optimizer = torch.optim.AdamW(model.parameters(), fused=world > 1)"),
    "a layer without a mode in evaluation mode": program(end="net.train(world == 1)"),
}  # fmt: skip


def differences():
    """All but the first of each code are further variants."""
    codes = set()
    for name, case in DIFFERENT.items():
        yield pytest.param(*case, id=name, marks=[pytest.mark.thorough] * (case[1] in codes))
        codes.add(case[1])


@pytest.mark.parametrize(("source", "code", "line", "words"), list(differences()))
def test_a_difference_is_named_with_both_values(check_script, source, code, line, words):
    assert words in assert_names(check_script(source), code, line).message


@pytest.mark.parametrize("source", SAME.values(), ids=SAME)
def test_a_look_alike_is_proved(check_script, source):
    assert_same(check_script(source))


def test_causes_are_peeled_until_nothing_else_differs(check_script):
    loss = "loss = world * F.cross_entropy(model(x), y, torch.tensor([1.0, 2, 9]))"
    optimizer = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.01 * world)"
    step = lines("nn.utils.clip_grad_norm_(net.parameters(), 0.1)", PARTS["step"])
    result = check_script(program(net=DROPOUT.format("0.1 * world"), loss=loss, optimizer=optimizer, step=step))
    assert sorted(alarms(result)) == ["gradient-scale", "loss-weighting", "noise-mismatch", "optimizer-mismatch"]
    assert result.is_exhaustive
    first = result.first_steps[0]
    assert first.candidate_loss / first.reference_loss == pytest.approx(2, rel=0.2)
    assert first.candidate_norm / first.reference_norm == pytest.approx(2, rel=0.3)


def test_the_first_losses_are_shown_without_a_loss_scale(check_script):
    scheduler, backward = "scaler = torch.amp.GradScaler('cpu')", "scaler.scale(loss).backward()"
    result = check_script(
        program(scheduler=scheduler, backward=backward, step="scaler.step(optimizer); scaler.update()")
    )
    assert_same(result)
    assert result.first_steps[0].candidate_loss == pytest.approx(math.log(3), rel=0.2)


def test_the_rest_is_proved_behind_an_accepted_batch_norm(check_script):
    net = "net = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))"
    result = check_script(program(net=net), accept=("batch-coupling",))
    assert (result.verdict, result.is_exhaustive) == ("unproven", True)
    assert [row.part for row in result.coverage if row.status == "different"] == ["step"]


def test_the_rest_is_proved_behind_another_global_batch(check_script):
    result = check_script(evaluating(loader=PARTS["loader"].replace("dataset, batch", "dataset, 24")))
    assert (alarms(result), result.is_exhaustive) == (["global-batch-changed"], True)
    assert part(result, "evaluation").extent.startswith("with the reference's batch")


def test_two_files_pair_their_noise_by_module_and_not_by_line(check_script, tmp_path):
    source = program(net=DROPOUT.format(0.3), loss="loss = F.cross_entropy(model(x + torch.randn_like(x)), y)")
    (tmp_path / "other.py").write_text("\n\n\n" + source)
    launch = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=0 PYTHON"
    assert_same(check_script(source, reference=f"{launch} train.py", candidate=f"{launch} other.py"))


def test_no_rule_passes_without_something_to_compare(check_script):
    result = check_script(program(), n=1)
    statuses = {check.name: check.status for check in result.checks}
    assert {statuses[code] for code in ("shared-noise", "unsynced-gradients", "evaluation-mismatch")} == {"skipped"}
    assert [row.part for row in result.coverage if row.status == "absent"] == ["state", "noise", "evaluation"]
    assert result.verdict == "same"
