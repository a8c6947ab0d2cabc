from programs import AVERAGE_BY_HAND, BROADCAST_BY_HAND, PARTS, lines, program
from verdicts import alarms, assert_clean, assert_names, assert_same

STEP = PARTS["step"]
CLIP = "nn.utils.clip_grad_norm_(net.parameters(), 0.05)"
ADAM = "optimizer = torch.optim.Adam(model.parameters(), lr=0.01)"
GATHERED = """
features = model(x)
everyone = {gather}
labels = torch.arange(len(everyone))
loss = F.cross_entropy(everyone @ everyone.roll(1, 1).T, labels)
"""


def test_going_round_the_wrapper_leaves_gradients_unreduced(observe):
    assert_names(observe(loss="loss = F.cross_entropy(model.module(x), y)"), "unsynced-gradients", "model.module(x)")


def test_an_epochs_last_and_shorter_step_must_be_reduced_too(observe):
    loss = """
    with contextlib.nullcontext() if {synced} else model.no_sync():
        F.cross_entropy(model(x), y).backward()
    """
    parts = {
        "dataset": "dataset, batch = TensorDataset(X, Y), 12 // world",
        "loop": "for n, (x, y) in enumerate(loader, 1):",
        "backward": "",
        "step": "if n % 3 == 0 or n == 20:\n    optimizer.step()\n    optimizer.zero_grad()",
    }
    finding = assert_names(observe(loss=loss.format(synced="n % 3 == 0"), **parts), "unsynced-gradients", "backward")
    assert "step 7" in finding.message and "2 micro-batches and not 3" in finding.evidence["candidate"]
    assert_clean(observe(loss=loss.format(synced="n % 3 == 0 or n == 20"), **parts))


def test_no_sync_must_leave_out_the_last_micro_batch(prove, observe):
    backward = """
    optimizer.zero_grad()
    parts = 4 // world
    for part, (xs, ys) in enumerate(zip(x.chunk(parts), y.chunk(parts))):
        with model.no_sync() if part < {last} else contextlib.nullcontext():
            (F.cross_entropy(model(xs), ys) / parts).backward()
    """
    assert (
        "no_sync"
        in assert_names(observe(loss="", backward=backward.format(last="parts")), "unsynced-gradients", "backward").fix
    )
    assert_same(prove(loss="", backward=backward.format(last="parts - 1")))


def test_a_parameter_that_each_rank_moves_by_itself_drifts(observe):
    net = lines(PARTS["net"], "net.centre = nn.Parameter(torch.zeros(6), requires_grad=False)")
    assert_names(observe(net=net, step=lines(STEP, "net.centre.lerp_(x.mean(0), 0.1)")), "replica-drift", "centre")


def test_a_summed_loss_scales_the_gradient(prove):
    result = prove(loss='loss = F.cross_entropy(model(x), y, reduction="sum") / 24')
    assert "1/2 of" in assert_names(result, "gradient-scale", "cross_entropy").message


def test_a_divisor_that_is_off_by_another_factor_in_each_step_is_no_constant_scale(check_script):
    loss = """
    counted = y.numpy() > int(sys.argv[1] == "few") - 1
    loss = F.cross_entropy(model(x), y, reduction="sum") / torch.from_numpy(counted).sum()
    """
    source = program(loss=loss, group='os.environ.update(RANK="0", WORLD_SIZE="1")', wrap="model = net")
    result = check_script(source, reference="PYTHON train.py all", candidate="PYTHON train.py few")
    assert "changes from step to step" in assert_names(result, "objective-mismatch", "cross_entropy").message


def test_a_scale_is_found_behind_clipping_and_adam(prove):
    result = prove(optimizer=ADAM, loss="loss = world * F.cross_entropy(model(x), y)", step=lines(CLIP, STEP))
    assert "2 times" in assert_names(result, "gradient-scale", "cross_entropy").message


def test_a_rate_that_makes_up_for_the_scale_is_only_a_note(prove):
    optimizer = PARTS["optimizer"].replace("0.1", "0.1 * world")
    assert_clean(prove(optimizer=optimizer, loss="loss = F.cross_entropy(model(x), y) / world"))


def test_class_weights_make_a_mean_of_means(prove):
    loss = "loss = F.cross_entropy(model(x), y, weight=torch.tensor([1.0, 3.0, 9.0]))"
    assert_names(prove(loss=loss), "loss-weighting", "cross_entropy")


def test_a_sum_over_the_global_count_is_proved(prove):
    loss = """
    weight = torch.tensor([1.0, 3.0, 9.0])
    count = weight[y].sum()
    dist.all_reduce(count)
    loss = F.cross_entropy(model(x), y, weight=weight, reduction="sum") * world / count
    """
    assert_same(prove(loss=loss))


def test_batch_norm_couples_the_samples_of_a_rank(prove):
    net = "net = nn.Sequential(\n    nn.Linear(6, 16),\n    nn.BatchNorm1d(16),\n    nn.Tanh(),\n    nn.Linear(16, 3))"
    assert assert_names(prove(net=net), "batch-coupling", "BatchNorm1d").severity == "warning"
    assert_same(prove(net=net, wrap="model = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(net))"))


def test_in_batch_negatives_couple_unless_they_are_gathered(prove):
    assert_names(prove(loss=GATHERED.format(gather="features")), "batch-coupling", "cross_entropy")
    gather = "torch.cat(torch.distributed.nn.all_gather(features))"
    assert_same(prove(seed="import torch.distributed.nn", loss=GATHERED.format(gather=gather)))


def test_clipping_must_follow_the_reduction(observe):
    assert_names(
        observe(wrap=BROADCAST_BY_HAND, step=lines(CLIP, AVERAGE_BY_HAND, STEP)), "clip-before-sync", "clip_grad"
    )
    assert_clean(observe(wrap=BROADCAST_BY_HAND, step=lines(AVERAGE_BY_HAND, CLIP, STEP)))


def test_clipping_by_hand_is_found_by_the_replay(prove):
    clip = "norm = torch.cat([p.grad.flatten() for p in net.parameters()]).norm()\n"
    clip += "for p in net.parameters():\n    p.grad /= norm"
    assert alarms(prove(wrap=BROADCAST_BY_HAND, step=lines(clip, AVERAGE_BY_HAND, STEP))) == ["clip-before-sync"]


def test_a_mean_of_means_that_both_sides_make_is_still_reported(prove):
    backward = """
    optimizer.zero_grad()
    for xs, ys in zip(x.chunk(2 // world), y.chunk(2 // world)):
        (F.cross_entropy(model(xs), ys, weight=torch.tensor([1.0, 3.0, 9.0])) / (2 // world)).backward()
    """
    finding = assert_names(prove(loss="", backward=backward), "loss-weighting", "cross_entropy")
    assert "same fault" in finding.evidence["reference"]
