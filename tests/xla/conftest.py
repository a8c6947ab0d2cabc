"""These tests need torch_xla, which has its own version of torch: `make test-xla` builds an environment for them."""

import importlib.util

import pytest


@pytest.fixture(autouse=True)
def xla_on_the_cpu(monkeypatch):
    if importlib.util.find_spec("torch_xla") is None:
        pytest.skip("torch_xla is not installed; run `make test-xla`")
    # Without these, importing torch_xla looks for a TPU over the network.
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
