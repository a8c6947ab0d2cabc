"""The guard in real jobs: what it reports, what it lets pass, and that it changes nothing."""

from pathlib import Path

import pytest
from invariant.ranks import run_script

FAULTY = {
    "dropout": {"shared-noise"},
    "dropout, padded": {"shared-noise"},
    "dropout, short": {"shared-noise"},
    "dropout, sharded": {"shared-noise"},
    "dropout, restarted": {"shared-noise"},
    "latent": {"shared-noise"},
    "actions": {"shared-noise"},
    "compiled": {"shared-noise"},
    "teacher": {"shared-noise"},
    "same batches": {"duplicate-samples"},
    "never reduced": {"replica-drift"},
    "unsynced late": {"replica-drift"},
    "local update": {"replica-drift"},
    "other weights": {"unsynced-init", "replica-drift"},
    "rate per rank": {"schedule-pace", "replica-drift"},
    "trainer, faulty": {"shared-noise", "schedule-horizon"},
    "lightning, faulty": {"shared-noise", "schedule-horizon"},
}
CORRECT = [
    "seed per rank",
    "keyed",
    "shared choices",
    "fixed latent",
    "busy",
    "replacement",
    "swapped shards",
    "equal rows",
    "one graph",
    "batch norm",
    "subgroups",
    "dropout, ignored",
    "trainer, correct",
    "lightning, correct",
]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return run_script(Path(__file__).with_name("frameworks.py"), tmp_path_factory.mktemp("jobs"))


@pytest.mark.parametrize("name", FAULTY)
def test_every_rank_learns_of_a_fault(jobs, name):
    for rank in jobs[name]:
        assert (set(rank["faults"]), rank["unchecked"]) == (FAULTY[name], [])


@pytest.mark.parametrize("name", CORRECT)
def test_a_look_alike_passes(jobs, name):
    for rank in jobs[name]:
        assert (rank["faults"], rank["unchecked"]) == ({}, [])


def test_ranks_that_each_shuffle_all_the_data_are_found(jobs):
    assert all("within one pass" in rank["faults"]["duplicate-samples"] for rank in jobs["own order"])


@pytest.mark.parametrize("name", ["dropout", "compiled", "function", "teacher"])
def test_weights_and_generator_are_those_of_an_unguarded_run(jobs, name):
    assert [rank["state"] for rank in jobs[name]] == [rank["state"] for rank in jobs[f"{name}, unguarded"]]


def test_one_rank_warns_once_and_names_the_line(jobs):
    first, second = jobs["dropout"]
    (warning,) = first["warnings"]
    assert warning.startswith("[shared-noise] ranks 0 and 1 draw the same noise for different samples: dropout at ")
    assert "jobs.py:" in warning
    assert not second["warnings"]


@pytest.mark.parametrize(("name", "text"), [("dropout, raising", "shared-noise"), ("one twin", "ranks 2 and 3")])
def test_all_ranks_raise_at_the_same_step(jobs, name, text):
    ((step, message),) = {rank["raised"] for rank in jobs[name]}
    assert step <= 5
    assert text in message


@pytest.mark.parametrize(("name", "text"), [("one guard", "has not answered"), ("split by hand", "parts of one model")])
def test_what_cannot_be_checked_is_said_and_holds_nobody_up(jobs, name, text):
    first = jobs[name][0]
    (warning,) = first["warnings"]
    assert text in warning
    assert not first["faults"]
