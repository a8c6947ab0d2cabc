"""Batches, streams and plans, within one process."""

import random

import pytest
import torch

from samerun import invariant
from samerun._core.errors import SamerunError
from samerun.invariant import streams
from samerun.invariant.sampler import Sampler, steps_per_epoch

RECIPE = {"samples": 1000, "global_batch": 32, "learning_rate": 0.1, "epochs": 3, "warmup_share": 0.25}


class Augmented:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random()])


def rows(loader):
    return torch.cat([batch for step in loader for batch in step if not step.is_filler])


def test_global_batches_are_the_same_however_they_are_dealt():
    chance = random.Random(0)
    for _ in range(40):
        samples, drop_last = chance.randint(12, 40), chance.random() < 0.5
        size, processes, accumulation = chance.randint(1, 12), chance.choice([2, 3, 64]), chance.randint(1, 3)
        per_epoch = steps_per_epoch(samples, size, drop_last)
        whole = [deal.indices for deal in Sampler(samples, size, 5, drop_last, range(2 * per_epoch), 1, 0, 1)]
        steps = range(chance.randrange(2 * per_epoch), 2 * per_epoch)
        dealt = {step: [] for step in steps}
        for rank in range(processes):
            deals = list(Sampler(samples, size, 5, drop_last, steps, accumulation, rank, processes))
            assert len(deals) == len(steps) * accumulation
            for deal in deals:
                assert deal.indices
                dealt[deal.step] += [] if deal.is_filler else deal.indices
        assert list(dealt.values()) == whole[steps.start :]
        epoch = [index for batch in whole[:per_epoch] for index in batch]
        assert len(epoch) == len(set(epoch)) == samples - drop_last * (samples % size)
        assert whole[:per_epoch] != whole[per_epoch:]


def test_augmentation_belongs_to_the_sample_and_the_epoch():
    invariant.seed(0)
    first = rows(invariant.Loader(Augmented(), 4, epochs=2))
    after_loading = torch.rand(3)
    invariant.seed(0)
    assert torch.equal(torch.rand(3), after_loading)
    assert torch.equal(rows(invariant.Loader(Augmented(), 5, epochs=2, accumulation=2)), first)
    assert len(first[:, 1:].unique()) == 24
    invariant.seed(1)
    assert not torch.equal(rows(invariant.Loader(Augmented(), 4, epochs=2))[:, 0], first[:, 0])


def test_steps_know_their_place():
    invariant.seed(0)
    loader = invariant.Loader(range(5), 3, epochs=2, start=1)
    places = [(step.number, step.epoch, step.size, step.ends_epoch) for step in loader]
    assert places == [(1, 0, 2, True), (2, 1, 3, False), (3, 1, 2, True)]
    assert len(loader) == 3
    with pytest.raises(SamerunError, match="second pass"):
        list(loader)
    evaluation = invariant.Loader(range(5), 3, shuffle=False)
    assert rows(evaluation).tolist() == rows(evaluation).tolist() == [0, 1, 2, 3, 4]


def test_means_refuse_a_reduced_loss_and_survive_extremes():
    invariant.seed(0)
    (step,) = invariant.Loader(range(4), 4)
    for _ in step:
        assert step.mean(torch.zeros(4, 3), total=torch.tensor(0)) == 0
        assert step.mean(torch.full((4, 100), 1000.0).half()) == 1000
        with pytest.raises(SamerunError, match='reduction="none"'):
            step.mean(torch.tensor(1.0))
    with pytest.raises(SamerunError, match="inside `for batch in step`"):
        step.mean(torch.ones(4))
    assert invariant.mean(torch.ones(3), count=12) == 0.25


@pytest.mark.parametrize(("processes", "accumulation", "micro_batch"), [(1, 4, 8), (3, 2, 6), (4, 1, 8), (32, 1, 1)])
def test_a_plan_keeps_the_recipe_by_accumulation(processes, accumulation, micro_batch):
    plan = invariant.plan(**RECIPE, device_batch=8, processes=processes)
    assert plan == invariant.Plan(32, accumulation, micro_batch, 0.1, 3, 32, 96, 24)


@pytest.mark.parametrize(("scaling", "learning_rate"), [("linear", 0.4), ("sqrt", 0.2)])
def test_a_plan_scales_by_a_named_rule(scaling, learning_rate):
    plan = invariant.plan(**RECIPE, scaling=scaling, processes=4)
    assert plan == invariant.Plan(128, 1, 32, learning_rate, 3, 8, 24, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: invariant.plan(**RECIPE, processes=64), "name a scaling rule"),
        (lambda: invariant.plan(**RECIPE, scaling="cubic"), "'cubic'"),
        (lambda: invariant.plan(**RECIPE | {"warmup_share": 100}), "share of the run"),
        (lambda: invariant.Loader(iter([]), 2), "length and an index"),
        (lambda: invariant.Loader(range(4), 32 / 4), "global_batch must be a whole number"),
        (lambda: invariant.Loader(range(4), 8, drop_last=True), "do not fill"),
        (lambda: invariant.Loader(range(4), 2, batch_size=2), "leave out batch_size"),
        (lambda: invariant.Loader(range(4), 2, start=3), "have 2 steps"),
        (lambda: invariant.seed("1"), "must be an integer"),
    ],
)
def test_bad_input_is_named(call, message):
    invariant.seed(0)
    with pytest.raises(SamerunError, match=message):
        call()


def test_a_missing_seed_or_group_is_named(monkeypatch):
    monkeypatch.setattr(streams, "_root", None)
    with pytest.raises(SamerunError, match=r"invariant\.seed"):
        invariant.Loader(range(4), 2)
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(SamerunError, match="init_process_group"):
        invariant.plan(**RECIPE)
