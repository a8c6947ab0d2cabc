"""What a record keeps of a setting, and what counts as a difference."""

import enum
import json
from dataclasses import replace

import pytest
from direct import built
from hypothesis import given, settings
from hypothesis import strategies as st
from report.results import same

from samerun._agent.recorder.setting_values import digest_of_arguments, shareable
from samerun._core.findings import SetupDifference
from samerun._core.record import schema
from samerun._driver.evidence.setups import differences
from samerun._driver.report.html.result import to_html
from samerun._driver.report.json import to_json
from samerun._driver.report.markdown import to_markdown
from samerun._driver.report.terminal import to_text

quick = settings(derandomize=True, deadline=None, max_examples=100)


class Kind(enum.Enum):
    FUSED = "adamw_fused"


def test_what_is_kept_and_what_is_not():
    values = {
        "optim": Kind.FUSED,
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "nvme_path": "/scratch/1"}},
        "average_tokens_across_devices": True,
        "betas": (0.9, 0.95),
        "lora_rank": 8,
        **{"local_rank": 1, "main_process_port": 29500, "output_dir": "out", "run_name": "a", "tag": "2026-01-02"},
        **{"hub_token": "x", "pin": 1234, "wandb": {"team": "x"}, "credentials": {"mode": "x"}, "model": object()},
        "mode": "hf_" + "a" * 30,
    }
    assert shareable(values) == {
        "optim": "adamw_fused",
        "zero_optimization.stage": "2",
        "zero_optimization.offload_optimizer.device": "cpu",
        "average_tokens_across_devices": "True",
        "betas": "[0.9, 0.95]",
        "lora_rank": "8",
    }


@pytest.mark.parametrize(("one", "other"), [(0, 0.0), ([], None), ("", None), ({}, None), ([1, 2], (1.0, 2.0))])
def test_releases_may_spell_one_value_in_two_ways(one, other):
    assert shareable({"value": one}) == shareable({"value": other})


names = st.sampled_from(["prompt", "note", "extra", "api_key", "args", "database"])
private = st.text("abc123 -", max_size=8).map("hunter2{}".format)
nested = st.recursive(private, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3))


@quick
@given(st.dictionaries(names, nested, max_size=4))
def test_free_text_is_never_kept(values):
    assert "hunter" not in json.dumps(shareable(values))


def test_free_text_still_shows_that_it_differs():
    assert shareable({"prompt": "one"}) != shareable({"prompt": "two"})


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("--size 8 --output_dir a", "--size=4 --parts 2 --output-dir b", True),
        ("--token a", "--token b", True),
        ("--layout a", "--layout b", False),
        ("--config a.yaml", "--config b.yaml", False),
        ("--samples 100000", "--samples 200000", False),
    ],
)
def test_the_digest_of_the_arguments(one, other, is_same):
    assert (digest_of_arguments(one.split()) == digest_of_arguments(other.split())) == is_same


def between(theirs, own):
    found = differences(*(built.run(built.stream(*events, passes=[range(8)])) for events in (theirs, own)))
    return {one.name: (one.reference, one.candidate) for one in found}


def test_a_setting_that_a_release_lacks_is_no_difference_and_a_key_that_a_configuration_lacks_is():
    theirs = schema.Setup("3.11.7", settings={"DeepSpeed": {"dropped": "1", "zero.stage": "2"}, "Trainer": {"a": "1"}})
    added = {"added": "1", "zero.stage": "2", "zero.offload.device": "cpu", "zero.new": "False"}
    assert between([theirs], [schema.Setup("3.12.1", settings={"DeepSpeed": added})]) == {
        "Python": ("3.11.7", "3.12.1"),
        "DeepSpeed.zero.offload.device": (None, "cpu"),
    }
    assert between([], [theirs]) == between([theirs], []) == between([theirs], [theirs]) == {}


def test_a_long_list_is_cut_in_the_terminal_and_whole_elsewhere():
    many = tuple(SetupDifference("package", f"package{number}x", "1.0", "2.0") for number in range(60))
    result = replace(same(), setup_differences=many)
    text = to_text(result)
    assert len(text.splitlines()) - len(to_text(same()).splitlines()) < 20 and "and 48 more: package12x" in text
    for render in (to_json, to_markdown, to_html):
        assert all(one.name in render(result) for one in many)
