"""The same model from 1, 2 and 4 real processes."""

from pathlib import Path

import pytest
import torch
from invariant.ranks import run_script


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return run_script(Path(__file__).with_name("training.py"), tmp_path_factory.mktemp("training"))


def distance(first, second):
    first, second = (torch.cat([value.flatten() for value in run["model"].values()]) for run in (first, second))
    return (first - second).norm() / first.norm()


@pytest.mark.parametrize("count", [2, 4])
def test_fifty_steps_end_with_the_same_weights(runs, count):
    reference = runs[1][0]["whole"]
    assert reference["steps"] == 50
    assert distance(reference, runs[1][0]["part"]) > 0.05
    assert distance(reference, runs["next seed"]) > 0.05
    assert all(distance(reference, rank["whole"]) < 1e-5 for rank in runs[count])


@pytest.mark.parametrize("count", [1, 4])
def test_a_run_stopped_mid_epoch_on_two_processes_resumes_on_another_count(runs, count):
    assert distance(runs[2][0]["whole"], runs[count][0]["resumed"]) < 1e-5


@pytest.mark.parametrize("count", [1, 2, 4])
def test_evaluation_counts_each_sample_once(runs, count):
    for rank in runs[count]:
        assert rank["evaluation"] == (list(range(1, 12)), 66, pytest.approx(3 + 8 + 11))


@pytest.mark.parametrize("count", [1, 2, 4])
def test_the_mean_is_over_unequal_and_empty_shares(runs, count):
    assert runs[count][0]["gradient"] == pytest.approx(4.5)


def test_a_seed_per_rank_is_refused_on_every_rank(runs):
    for alone, error in (rank["seed per rank"] for rank in runs[4]):
        assert alone == [0, 1, 2, 3]
        assert "ranks 0 and 1 differ in seed" in error
