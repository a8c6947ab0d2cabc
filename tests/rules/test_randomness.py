import pytest
import torch
from programs import AVERAGE_BY_HAND, BROADCAST_BY_HAND, PARTS, lines
from verdicts import assert_clean, assert_names

ONE_SEED = "torch.manual_seed(7)\nnp.random.seed(7)\nrandom.seed(7)"
NOISY = """
class Noisy(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(rank)
    def __len__(self):
        return len(X)
    def __getitem__(self, i):
        return X[i] + {noise}, Y[i]
dataset = Noisy()
"""
WORKERS = "sampler = DistributedSampler(dataset)\nloader = DataLoader(dataset, batch, sampler=sampler, num_workers=2)"


@pytest.mark.parametrize(
    ("noisy", "at"),
    [
        ("F.dropout(x, 0.2)", "torch.manual_seed(7)"),
        ("x + torch.from_numpy(np.random.normal(size=x.shape)).float()", "np.random.seed"),
        ("x * torch.tensor([[random.random()] for _ in x])", "random.seed"),
    ],
)
def test_shared_noise_is_placed_at_its_seed(observe, noisy, at):
    assert_names(observe(seed=ONE_SEED, loss=f"loss = F.cross_entropy(model({noisy}), y)"), "shared-noise", at)


def test_shared_noise_is_placed_at_a_later_seed_that_overwrites_the_ranks_own(observe):
    parts = {"dataset": "dataset, epochs = TensorDataset(X, Y), 4", "end": "torch.manual_seed(epoch)"}
    result = observe(loss="loss = F.cross_entropy(model(F.dropout(x, 0.2)), y)", **parts)
    assert_names(result, "shared-noise", "manual_seed(epoch)")


def test_shared_noise_is_found_where_padding_makes_the_states_differ(observe):
    loss = "wide = x.repeat(1, 2 + int(y[0] + y[1]))\nloss = F.cross_entropy(model(F.dropout(wide, 0.2)[:, :6]), y)"
    assert_names(observe(seed=ONE_SEED, loss=loss), "shared-noise", "manual_seed")


def test_draws_that_ranks_must_share_are_not_shared_noise(observe):
    loss = """
    gain = 1 + torch.rand(()) + random.random()
    whole = torch.randn(24, 6)[rank * batch : (rank + 1) * batch]
    loss = F.cross_entropy(model(gain * x[torch.randperm(batch).sort().values] + whole), y)
    """
    assert_clean(observe(seed=ONE_SEED, loss=loss))


def test_workers_that_copy_a_generator_repeat_their_augmentation(observe):
    result = observe(dataset=NOISY.format(noise="self.rng.normal()"), loader=WORKERS)
    finding = assert_names(result, "shared-augmentation", "self.rng.normal()")
    assert "loader workers and epochs" in finding.message
    assert finding.evidence["reference"] == "has the same fault"


def test_one_seed_repeats_augmentation_across_ranks(observe):
    result = observe(seed=ONE_SEED, dataset=NOISY.format(noise="random.random()"))
    assert assert_names(result, "shared-augmentation", "random.random()").message.endswith("across ranks")


def test_augmentation_keyed_by_sample_is_correct(observe):
    assert_clean(observe(seed=ONE_SEED, dataset=NOISY.format(noise="np.random.default_rng(i).normal()")))


def test_a_seed_inside_the_loop_freezes_the_noise(observe):
    loss = "torch.manual_seed(rank)\nloss = F.cross_entropy(model(x + torch.randn_like(x)), y)"
    assert_names(observe(loss=loss), "frozen-noise", "randn_like")


def test_fixed_noise_for_progress_pictures_is_not_frozen_noise(observe):
    picture = "with torch.no_grad():\n    net(torch.randn(batch, 6, generator=torch.Generator().manual_seed(0)))"
    assert_clean(observe(step=lines(PARTS["step"], picture)))


def test_a_seed_for_each_rank_without_a_broadcast_starts_replicas_apart(observe):
    result = observe(wrap="model = net", step=lines(AVERAGE_BY_HAND, PARTS["step"]))
    assert_names(result, "unsynced-init", "nn.Sequential")


def test_different_seeds_followed_by_a_broadcast_are_correct(observe):
    assert_clean(observe(wrap=BROADCAST_BY_HAND, step=lines(AVERAGE_BY_HAND, PARTS["step"])))


def test_a_random_buffer_that_ddp_is_told_not_to_broadcast(observe):
    net = lines(PARTS["net"], "net.register_buffer('features', torch.randn(6))")
    finding = assert_names(observe(net=net, wrap="model = DDP(net, broadcast_buffers=False)"), "unsynced-init", "net =")
    assert "`features`" in finding.evidence["candidate"]
    assert_clean(observe(net=net))


def test_the_picture_shows_the_real_mask_even_after_a_relu(observe):
    net = "net = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 3))"
    loss = lines("torch.manual_seed(epoch * 100 + scheduler.last_epoch)", PARTS["loss"])
    rows = assert_names(observe(net=net, loss=loss), "shared-noise", "manual_seed").evidence["draws"]["rows"]
    torch.manual_seed(1)
    assert rows == [(torch.nn.functional.dropout(torch.ones(12 * 16))[:64] / 2).tolist()] * 2
