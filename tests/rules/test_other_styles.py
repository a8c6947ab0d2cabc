"""Faults and correct scripts in shapes that the other tests do not have."""

import pytest
from programs import AVERAGE_BY_HAND, BROADCAST_BY_HAND, PARTS, lines
from verdicts import assert_clean, assert_names, assert_same

pytestmark = pytest.mark.thorough

WORDS = """
texts = [[f"w{{int(value * 4) % 23}}" for value in row.tolist()] for row in X]
vocabulary = {{word: n for n, word in enumerate({order}({{word for text in texts for word in text}}))}}
dataset = [(torch.tensor([vocabulary[word] for word in text]), label) for text, label in zip(texts, Y)]
"""
BAG = "net = nn.Sequential(nn.EmbeddingBag(23, 8), nn.Linear(8, 3))"
COLUMNS = {
    "loader": "text = torch.randint(9, (41, 24), generator=source)[:, rank * batch : (rank + 1) * batch]",
    "net": "net = nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 8), nn.Linear(8, 9))",
    "epoch": "pass",
    "loop": "for start in range(0, 40, 5):",
    "loss": "loss = F.cross_entropy(model(text[start:start+5]).flatten(0, 1), text[start+1:start+6].flatten())",
}
LAYER_DROP = """
class Net(nn.Sequential):
    def forward(self, x):
        for layer in self[:-1]:
            x = x + layer(x) if coin.random() < 0.7 else x
        return self[-1](x)
coin = random.Random(0)
net = Net(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3))
"""
GRAPHS = """
dataset = [(X[i : i + 2 + i % 5], Y[i]) for i in range(216)]
def join(samples):
    owner = torch.cat([torch.full((len(nodes),), n) for n, (nodes, _) in enumerate(samples)])
    return (torch.cat([nodes for nodes, _ in samples]), owner), torch.stack([label for _, label in samples])
"""
CENTRED = """
class Centre(nn.Module):
    def forward(self, h):
        return h - h.mean({axis}, keepdim=True)
class Net(nn.Sequential):
    def forward(self, graphs):
        nodes, owner = graphs
        return torch.zeros(int(owner[-1]) + 1, 3).index_add(0, owner, super().forward(nodes))
net = Net(nn.Linear(6, 8),
          Centre(),
          nn.Tanh(), nn.Linear(8, 3))
"""
GATHER_WITHOUT_GRADIENT = """
own = model(x)
everyone = [torch.empty_like(own) for _ in range(world)]
dist.all_gather(everyone, own.detach())
everyone[rank] = own
features = torch.cat(everyone)
loss = F.cross_entropy(features @ features.roll(1, 1).T, torch.arange(24))
"""


def test_a_vocabulary_in_the_order_of_a_set(observe):
    assert_names(observe(dataset=WORDS.format(order="list"), net=BAG), "input-mismatch", "DataLoader")
    assert_clean(observe(dataset=WORDS.format(order="sorted"), net=BAG))


def test_a_time_first_loop_with_no_loader_is_proved(prove):
    assert_same(prove(**COLUMNS))


def test_layers_that_all_ranks_drop_together_are_proved(prove):
    assert_same(prove(net=LAYER_DROP, wrap="model = DDP(net, find_unused_parameters=True)"))


def test_a_gather_with_no_gradient_scales_it(prove):
    assert_names(prove(loss=GATHER_WITHOUT_GRADIENT), "gradient-scale", "cross_entropy")


def test_a_dice_loss_over_the_batch_couples_it(prove):
    loss = "p, t = model(x).sigmoid(), F.one_hot(y, 3)\nloss = 1 - 2 * (p * t).sum() / (p.sum() + t.sum())"
    assert_names(prove(loss=loss), "batch-coupling", "loss = 1")


def test_one_term_of_the_loss_that_is_divided_by_a_local_count(prove):
    loss = """
    out, found = model(x), y > 0
    loss = F.mse_loss(out[:, 0], found.float()) + (out[found, 1:] - x[found, :2]).square().sum() / found.sum()
    """
    assert_names(prove(loss=loss), "loss-weighting", "loss =")


def test_a_head_outside_the_wrapper(observe):
    result = observe(
        wrap="model = DDP(net)\ntorch.manual_seed(0)\nhead = nn.Linear(3, 3)",
        optimizer=PARTS["optimizer"].replace("model.parameters()", "[*model.parameters(), *head.parameters()]"),
        loss="loss = F.cross_entropy(head(model(x)), y)",
    )
    assert_names(result, "unsynced-gradients", "head = ")


def test_a_policy_that_samples_its_own_data_is_proved(prove):
    loss = """
    states = torch.randn(batch, 6)
    with torch.no_grad():
        actions = torch.distributions.Categorical(logits=net(states)).sample()
    reward = (actions == (states[:, 0] > 0)).float()
    loss = (F.cross_entropy(model(states), actions, reduction="none") * reward).mean()
    """
    assert_same(prove(loader="", epoch="pass", loop="for _ in range(10):", loss=loss))


def test_statistics_of_a_shard_that_are_applied_in_the_loop(prove):
    loss = "loss = F.cross_entropy(model(x - X[{}].mean(0)), y)"
    finding = assert_names(prove(loss=loss.format("rank::world")), "input-mismatch", "in loader")
    assert len(finding.related) == 1
    assert_same(prove(loss=loss.format(":")))


def test_files_that_are_listed_in_the_order_of_a_set(observe):
    dataset = "dataset = [(X[int(name)], Y[int(name)]) for name in {}(set(map(str, range(240))))]"
    assert_names(observe(dataset=dataset.format("list")), "split-mismatch", "DataLoader")
    assert_clean(observe(dataset=dataset.format("sorted")))


def test_a_split_by_a_random_mask(observe):
    dataset = """
    held = torch.rand(240, generator=torch.Generator().manual_seed({})).argsort() < 48
    dataset, held_x, held_y = TensorDataset(X[~held], Y[~held]), X[held], Y[held]
    """
    end = """
    net.eval()
    with torch.no_grad():
        sum(net(x).sum() for x, _ in DataLoader(TensorDataset(held_x, held_y), 16))
    net.train()
    """
    assert_names(observe(dataset=dataset.format("rank"), end=end), "split-mismatch", "DataLoader")
    assert_clean(observe(dataset=dataset.format(0), end=end))


def test_time_first_windows_of_random_length_with_a_mask_for_each_column(prove):
    loss = """
    span = coin.randint(3, 7)
    logits = model(text[start : start + span]) * torch.empty(1, batch, 9).bernoulli_(0.8)
    loss = F.cross_entropy(logits.flatten(0, 1), text[start + 1 : start + span + 1].flatten())
    """
    parts = {**COLUMNS, "dataset": "coin = random.Random(1)", "loop": "for start in range(0, 30, 5):", "loss": loss}
    result = prove(**parts)
    assert_same(result)
    assert result.reference.samples == result.candidate.samples == 2 * 6 * 24


def test_a_collate_function_that_draws_once_for_each_word_is_proved(prove):
    dataset = """
    random.seed(rank)
    dataset = [(row[: 3 + n % 4].tolist(), label) for n, (row, label) in enumerate(zip(X, Y))]
    def collate(samples):
        rows = [[value * (random.random() > 0.2) for value in row] + [0.0] * (6 - len(row)) for row, _ in samples]
        return torch.tensor(rows), torch.stack([label for _, label in samples])
    """
    loader = PARTS["loader"].replace("sampler=sampler", "sampler=sampler, collate_fn=collate")
    assert_same(prove(dataset=dataset, loader=loader))


def test_graphs_that_are_joined_into_one_tensor(prove):
    parts = {"dataset": GRAPHS, "loader": PARTS["loader"].replace("=sampler", "=sampler, collate_fn=join")}
    assert_names(prove(net=CENTRED.format(axis=0), **parts), "batch-coupling", "Centre(),")
    assert_same(prove(net=CENTRED.format(axis=1), **parts))


def test_clipping_each_sample_alone_is_no_fault(prove):
    backward = """
    sums = [torch.zeros_like(p) for p in net.parameters()]
    for one, label in zip(x.split(1), y.split(1)):
        net.zero_grad()
        F.cross_entropy(net(one), label).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        sums = [total + p.grad for total, p in zip(sums, net.parameters())]
    for total, p in zip(sums, net.parameters()):
        p.grad = total / batch
    """
    assert_same(prove(wrap=BROADCAST_BY_HAND, loss="", backward=backward, step=lines(AVERAGE_BY_HAND, PARTS["step"])))


def test_an_optimizer_that_is_sharded_by_hand(prove):
    parts = {
        "wrap": BROADCAST_BY_HAND,
        "optimizer": "optimizer = torch.optim.Adam(list(net.parameters())[rank::world], lr=0.01)",
        "backward": lines("net.zero_grad()\nloss.backward()", AVERAGE_BY_HAND),
    }
    step = "optimizer.step()\nfor n, p in enumerate(net.parameters()):\n    dist.broadcast(p.data, {})"
    assert_same(prove(step=step.format("n % world"), **parts))
    assert_names(prove(step=step.format(0), **parts), "lost-updates", "optimizer.step()")


def test_noise_from_numpy_in_a_given_type_is_proved(prove):
    loss = "loss = F.cross_entropy(model(x + torch.from_numpy(rng.standard_normal(x.shape, dtype=np.float32))), y)"
    assert_same(prove(seed=lines(PARTS["seed"], "rng = np.random.default_rng(rank)"), loss=loss))


def test_layers_that_are_called_before_they_are_part_of_the_model(prove):
    net = """
    body = nn.Sequential(*(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)) for _ in range(2)))
    net = nn.Sequential(body, nn.Linear(body(torch.zeros(1, 6)).shape[1], 3))
    """
    assert_same(prove(net=net))


@pytest.mark.parametrize("wrap", [PARTS["wrap"], BROADCAST_BY_HAND], ids=["DDP", "by hand"])
def test_a_dry_run_before_the_weights_are_sent_is_not_the_start(prove, wrap):
    net = "net = nn.Sequential(nn.LazyLinear(16), nn.Tanh(), nn.Linear(16, 3))\nnet(torch.zeros(2, 6))"
    assert_same(prove(net=net, wrap=wrap, step=lines(AVERAGE_BY_HAND, PARTS["step"])))


def test_noise_that_starts_again_after_each_validation(observe):
    parts = {
        "loss": "loss = F.cross_entropy(model(x + torch.randn_like(x)), y)",
        "dataset": PARTS["dataset"] + "; epochs = 3",
    }
    finding = assert_names(observe(end="torch.manual_seed(rank)", **parts), "frozen-noise", "randn_like")
    assert "every 10 steps" in finding.message
    assert_clean(observe(end="torch.manual_seed(100 + epoch * world + rank)", **parts))


def test_a_model_that_takes_a_list_of_samples_is_proved(prove):
    net = """
    class Net(nn.Linear):
        def forward(self, images):
            return super().forward(torch.stack(images))
    net = Net(6, 3)
    """
    assert_same(prove(net=net, loss="loss = F.cross_entropy(model(list(x)), y)"))


def test_results_that_are_handed_over_in_files(observe):
    end = """
    with torch.no_grad():
        rows = TensorDataset(held_x[rank::world], held_y[rank::world])
        torch.save(sum((net.eval()(x).argmax(1) == y).sum() for x, y in DataLoader(rows, 8)), f"{{rank}}.pt")
    dist.barrier()
    right = sum(torch.load(f"{{other}}.pt") for other in range({}))
    dist.barrier()
    net.train()
    """
    assert_clean(observe(end=end.format("world")))
    assert_names(observe(end=end.format(0)), "partial-evaluation", "DataLoader")


def test_a_seed_that_is_set_inside_fork_rng_is_not_the_trainings(observe):
    seed = "torch.manual_seed(7 + rank)\nwith torch.random.fork_rng(enabled={}):\n    torch.manual_seed(0)"
    loss = "loss = F.cross_entropy(model(F.dropout(x, 0.2)), y)"
    assert_clean(observe(seed=seed.format(True), loss=loss))
    assert_names(observe(seed=seed.format(False), loss=loss), "shared-noise", "manual_seed(0)")


def test_a_reduced_training_loss_does_not_stand_for_the_evaluation(observe):
    end = """
    with torch.no_grad():
        rows = TensorDataset(held_x[rank::world], held_y[rank::world])
        right = sum((net.eval()(x).argmax(1) == y).sum() for x, y in DataLoader(rows, 8))
    dist.all_reduce(torch.tensor([loss.item(), len(sampler)]))
    net.train()
    """
    assert_names(observe(end=end), "partial-evaluation", "DataLoader")
    assert_clean(observe(end=lines(end, "dist.all_reduce(right)")))


def test_a_loaders_seed_is_no_noise_even_where_epochs_are_short(prove):
    parts = {"dataset": "dataset, epochs = TensorDataset(X[:72], Y[:72]), 5", "loss": PARTS["loss"] + " * world"}
    assert_names(prove(**parts), "gradient-scale", "cross_entropy")
