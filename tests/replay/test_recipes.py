"""Proof through what ordinary recipes do, and faults that are still found behind it."""

import pytest
from programs import AVERAGE_BY_HAND, lines, program
from verdicts import alarms, assert_names, assert_same, part

thorough = pytest.mark.thorough


@pytest.fixture
def prove(check_script):
    return lambda n=2, **parts: check_script(program(**parts), n=n)


def mixup(partners, reduction="mean"):
    return f"""
        share, partners = np.random.beta(2, 2), {partners}
        out = model(share * x + (1 - share) * x[partners])
        losses = [F.cross_entropy(out, target, reduction="{reduction}") for target in (y, y[partners])]
        loss = share * losses[0] + (1 - share) * losses[1]
    """


MIRROR = "list(range(len(x)))[::-1]"
SEEDS = "torch.manual_seed(7 + rank)\nnp.random.seed(rank)\nrandom.seed(rank)"


@pytest.mark.parametrize(
    ("partners", "n"),
    [
        (MIRROR, 2),
        ("torch.randperm(len(x))", 3),
        pytest.param("torch.arange(len(x)).roll(1)", 2, marks=thorough),
        pytest.param("np.random.permutation(len(x))", 2, marks=thorough),
    ],
)
def test_mixup_is_only_another_draw(prove, partners, n):
    assert_same(prove(n, seed=SEEDS, loss=mixup(partners)))


@thorough
def test_a_summed_loss_behind_mixup(prove):
    result = prove(seed=SEEDS, loss=mixup(MIRROR, "sum"))
    assert assert_names(result, "gradient-scale", "cross_entropy").tried
    assert result.is_exhaustive


@thorough
def test_batch_norm_behind_mixup(prove):
    net = "net = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3))"
    result = prove(seed=SEEDS, net=net, loss=mixup(MIRROR))
    assert_names(result, "batch-coupling", "BatchNorm1d")
    assert result.is_exhaustive


def test_neighbours_in_ordered_data_are_no_draw(prove):
    loader = (
        "sampler = DistributedSampler(dataset, shuffle=False)\nloader = DataLoader(dataset, batch, sampler=sampler)"
    )
    result = prove(loader=loader, loss="loss = F.cross_entropy(model(x - x.roll(1, 0)), y)")
    assert alarms(result) == ["batch-coupling"]


ERASING = """
    def erased(x, chance):
        x = x.clone()
        for row in x:
            if random.random() < chance:
                while (start := random.randint(0, 5)) > 3:
                    pass
                row[start : start + 2] = torch.randn(2)
        return x
"""
AHEAD_IN_A_GENERATOR = """
    def batches():
        previous = None
        for x, y in loader:
            following = erased(x, CHANCE), y.clone()
            if previous is not None:
                yield previous
            previous = following
        yield previous
"""
AHEAD_IN_A_THREAD = """
    import queue, threading
    def batches():
        ready = queue.Queue()
        def read():
            for x, y in loader:
                ready.put((erased(x, CHANCE), y.clone()))
            ready.put(None)
        threading.Thread(target=read).start()
        return iter(ready.get, None)
"""


def prefetched(ahead, chance="0.5"):
    net = "net = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 3))"
    return {
        "seed": SEEDS,
        "net": lines(net, ERASING, ahead.replace("CHANCE", chance)),
        "loop": "for x, y in batches():",
    }


@pytest.mark.parametrize("ahead", [AHEAD_IN_A_GENERATOR, AHEAD_IN_A_THREAD], ids=["generator", "thread"])
def test_a_prefetcher_that_erases_at_random(prove, ahead):
    result = prove(**prefetched(ahead))
    assert_same(result)
    assert result.reference.samples == result.candidate.samples == 480


@thorough
def test_a_prefetcher_that_erases_more_often(prove):
    assert prove(**prefetched(AHEAD_IN_A_GENERATOR, "0.4 * world")).verdict == "different"


def test_a_changed_batch_behind_a_thread(check_script):
    loader = "sampler = DistributedSampler(dataset)\nloader = DataLoader(dataset, 24, sampler=sampler)"
    result = check_script(program(loader=loader, **prefetched(AHEAD_IN_A_THREAD)), replay=False)
    assert "48 samples, against 24" in assert_names(result, "global-batch-changed", "DataLoader").message


OVERFLOWING = {
    "scheduler": """
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 20)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    """,
    "loss": """
        with torch.autocast("cpu", dtype=torch.float16):
            out = model(x)
        loss = F.cross_entropy(out.float(), y)
    """,
    "backward": "optimizer.zero_grad()\nscale = scaler.get_scale()\nscaler.scale(loss).backward()",
}


@pytest.mark.parametrize("condition", ["True", "scaler.get_scale() >= scale"])
def test_a_scaler_that_skips_its_first_steps(prove, condition):
    step = f"scaler.step(optimizer)\nscaler.update()\nif {condition}:\n    scheduler.step()"
    result = prove(**OVERFLOWING, step=step)
    assert_same(result)
    assert result.reference.steps == result.candidate.steps == 20


def test_weights_that_are_not_contiguous(prove):
    net = """
        net = nn.Sequential(nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 4, (2, 1)), nn.Flatten(), nn.Linear(8, 3))
        net = net.to(memory_format=torch.channels_last)
        nn.init.orthogonal_(net[3].weight)
    """
    loss = "loss = F.cross_entropy(model(x), y, label_smoothing=0.1 * world)"
    assert_names(prove(net=net, loss=loss), "objective-mismatch", "label_smoothing")


def test_lazy_layers(prove):
    net = "net = nn.Sequential(nn.LazyLinear(16), nn.Tanh(), nn.Linear(16, 3))"
    backward = lines("optimizer.zero_grad()\nloss.backward()", AVERAGE_BY_HAND)
    assert_same(prove(seed="torch.manual_seed(7)", net=net, wrap="model = net", backward=backward))


AVERAGE = """
    import copy
    class Task(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net, self.average = net, copy.deepcopy(net).requires_grad_(False)
        def forward(self, x):
            return self.net(x) + READ
    net = Task(nn.Linear(6, 3))
"""


@pytest.mark.parametrize(("read", "found"), [("0", []), ("self.average(x)", ["unsynced-init"])])
def test_an_average_that_is_overwritten_at_the_first_step(check_script, read, found):
    step = """
        optimizer.step()
        for mean, weight in zip(net.average.parameters(), net.net.parameters()):
            mean.lerp_(weight.detach(), 0.1) if hasattr(net, "begun") else mean.copy_(weight.detach())
        net.begun = True
    """
    parts = {
        "wrap": "model = net\nnet.net = DDP(net.net)",
        "optimizer": "optimizer = torch.optim.SGD(net.net.parameters(), 0.1)",
    }
    assert alarms(check_script(program(net=AVERAGE.replace("READ", read), step=step, **parts), replay=False)) == found


STREAM = """
    class Rows(IterableDataset):
        def __iter__(self):
            for start in range(rank * 40, 240, world * 40):
                yield [X[start : start + 40], Y[start : start + 40]]
"""
OWN_FETCHER = """
    class Fetching(torch.utils.data.dataloader._BaseDataLoaderIter):
        def __init__(self, loader):
            super().__init__(loader)
            self.batches = zip(X[rank::world].split(batch), Y[rank::world].split(batch))
        def _next_data(self):
            return next(self.batches)
    class Loader(DataLoader):
        def _get_iterator(self):
            return Fetching(self)
    loader = Loader(Rows(), batch_size=None)
"""
REBATCHED = """
    import webdataset
    loader = webdataset.WebLoader(Rows(), batch_size=None).unbatched().batched(SIZE)
"""


@pytest.mark.parametrize("loader", [REBATCHED.replace("SIZE", "batch"), OWN_FETCHER], ids=["webdataset", "own fetcher"])
def test_batches_that_are_not_a_fetchers(prove, loader):
    result = prove(dataset=STREAM, loader=loader, epoch="pass")
    assert_same(result)
    assert "samples" in part(result, "data").extent


def test_a_rebatched_loader_that_keeps_its_size(check_script):
    source = program(dataset=STREAM, loader=REBATCHED.replace("SIZE", "24"), epoch="pass")
    assert (
        "48 samples, against 24"
        in assert_names(check_script(source, replay=False), "global-batch-changed", "WebL").message
    )


def test_a_network_in_which_rounding_tips_relus_in_every_step(prove):
    net = """
        class OnTheKink(nn.Linear):
            def forward(self, x):
                wide = super().forward(x)
                return wide[:, :3] + (wide - wide.detach().mul(3).div(3).add(1).sub(1)).relu()[:, 3:6]
        net = OnTheKink(6, 16)
    """
    result = prove(net=net)
    assert_same(result)
    assert any("ReLU" in item for item in result.proof["neutralised"])


def test_a_loss_over_two_views_is_placed_in_the_loss(prove):
    loss = """
        one, other = model(torch.cat([x, x + 1])).chunk(2)
        loss = F.cross_entropy(one @ other.T, torch.arange(len(x)))
    """
    assert "the loss of a sample" in assert_names(prove(loss=loss), "batch-coupling", "cross_entropy").message


def test_a_frozen_encoder_on_the_training_batch_is_no_evaluation(prove):
    net = """
        torch.manual_seed(0)
        encoder = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)]).eval()
        net = nn.Linear(6, 3)
    """
    loss = """
        with torch.no_grad():
            x = encoder[1](encoder[0](x.clone()))
        loss = F.cross_entropy(model(x), y)
    """
    assert_same(prove(net=net, loss=loss))


def test_a_weight_that_is_read_before_the_model_is_initialised(prove):
    net = """
        net = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(6, 16)), nn.Tanh(), nn.Linear(16, 3))
        net[2].weight.data.fill_(os.getpid())
        net[2].weight.data.copy_(torch.eye(3, len(net[0].weight)))
    """
    assert_same(prove(net=net))


NORMALISED = "net = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 3))"


@thorough
@pytest.mark.parametrize(("gpus", "found"), [("0,1,2,3", ["batch-coupling"]), ("0,1", [])])
def test_batch_norm_in_the_parts_of_dataparallel(check_script, gpus, found):
    source = program(
        group='os.environ.setdefault("RANK", "0")\nif os.environ.setdefault("WORLD_SIZE", "1") != "1":\n'
        '    dist.init_process_group("nccl")',
        net=NORMALISED,
        wrap="model = DDP(net.cuda()) if world > 1 else nn.DataParallel(net).cuda()",
        loss="loss = F.cross_entropy(model(x.cuda()), y.cuda())",
    )
    reference = f"CUDA_VISIBLE_DEVICES={gpus} PYTHON train.py"
    candidate = "PYTHON -m torch.distributed.run --standalone --nproc-per-node 2 train.py"
    result = check_script(source, reference=reference, candidate=candidate)
    assert alarms(result) == found and result.is_exhaustive
    assert f"{len(gpus.split(','))} for the reference and 2 for the candidate" in result.notices[0]


def test_micro_batches_that_are_cut_from_a_moved_batch(prove):
    loss = """
        optimizer.zero_grad()
        for rows, labels in zip(x.clone().chunk(2), y.chunk(2)):
            (F.cross_entropy(model(rows), labels) / 2).backward()
    """
    net = "net = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.3), nn.Tanh(), nn.Linear(16, 3))"
    assert_same(prove(net=net, loss=loss, backward="pass"))


SCALING = """
    class Scaling:
        def __init__(self, most):
            self.most, self.ranks, self.rank, self.batch = most, world, rank, batch
        def __call__(self, rows):
            return default_collate([(x * self.most, y) for x, y in rows])
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch, sampler=sampler, collate_fn=Scaling(0.5 + world))
"""


def test_the_setting_behind_other_inputs_is_named(prove):
    (finding,) = prove(loader=SCALING).findings
    assert finding.evidence["settings"] == "`Scaling.most` is 2.5 here, and 1.5 on the reference"


@pytest.mark.parametrize(
    "loss",
    [
        "p, q = torch.randperm(len(x)), torch.randperm(len(x))\n"
        "loss = F.cross_entropy(model(x + 0.5 * x[p] + 0.2 * x[q]), y[p if world == 1 else q])",
        pytest.param(
            "x[torch.randperm(len(x))[: len(x) // 4], 0] = 0\nloss = F.cross_entropy(model(x), y)", marks=thorough
        ),
    ],
    ids=["two permutations", "a share of the rows"],
)
def test_permutations_that_make_no_pairs_are_unproven(prove, loss):
    result = prove(loss=loss)
    assert (result.verdict, alarms(result)) == ("unproven", [])


def test_a_rare_fault_behind_a_relu_is_no_flip(prove):
    loss = """
        loss, weight = F.cross_entropy(model(x), y), net[2].weight
        if epoch and scheduler.last_epoch % 4 == 0:
            loss = loss + 0.001 * (world == 1) * F.relu(weight.abs() - weight.detach().abs() + 1e-5).sum()
    """
    assert prove(loss=loss).verdict == "different"


def test_a_scaler_that_skips_for_ever(check_script):
    loss = lines(OVERFLOWING["loss"], "loss = loss * (math.inf if epoch and world > 1 else 1)")
    parts = {**OVERFLOWING, "loss": loss, "step": "scaler.step(optimizer)\nscaler.update()"}
    result = check_script(program(**parts), replay=False)
    assert "skips 10 steps in a row, from step 11" in assert_names(result, "lost-updates", "scaler.step").message


@thorough
def test_two_loaders_that_each_have_a_thread(prove):
    ahead = AHEAD_IN_A_THREAD.replace("batches()", "batches(loader)").replace("erased(x, CHANCE)", "x.clone()")
    other = "other = DataLoader(TensorDataset(2 * X, Y), batch, sampler=sampler)"
    result = prove(
        net=lines("net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))", ahead, other),
        loop="for (x, y), (u, v) in zip(batches(loader), batches(other)):",
        loss="loss = F.cross_entropy(model(torch.cat([x, u])), torch.cat([y, v]))",
    )
    assert_same(result)
    assert result.reference.samples == result.candidate.samples == 960


@thorough
def test_a_mean_over_tokens_whose_padding_is_zeroed_inside_the_model(prove):
    parts = {
        "dataset": "dataset = [X[row, : 1 + row * row % 97 // 17, None] for row in range(240)]",
        "loader": "sampler = DistributedSampler(dataset)\npad = lambda rows: nn.utils.rnn.pad_sequence(rows, True)\n"
        "loader = DataLoader(dataset, batch // 4, sampler=sampler, collate_fn=pad)",
        "net": """
            class Scores(nn.Sequential):
                def forward(self, x):
                    return super().forward(x).square().sum(2) * (x[..., 0] != 0)
            net = Scores(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 2))
        """,
        "loop": "for x in loader:",
        "loss": "loss = model(x).sum() / (x != 0).sum()",
    }
    assert_names(prove(**parts), "loss-weighting", "model(x).sum()")
