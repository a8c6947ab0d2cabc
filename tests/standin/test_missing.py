"""Explanations of a missing device, from the errors that PyTorch really raises."""

import importlib.util
import traceback

import pytest
import torch

from samerun._driver.checking.failures import explain_missing_device


def failure_of(request):
    try:
        request()
    except Exception:
        return traceback.format_exc()
    pytest.skip("this machine has the device")


@pytest.mark.parametrize(
    ("device", "advice"),
    [("mps", "Apple silicon"), ("xpu", "XPU build"), ("xla", "Install torch_xla"), ("npu", "torch_npu")],
)
def test_absent_devices_are_named(device, advice):
    for request in (lambda: torch.ones(1).to(device), lambda: torch.zeros(1, device=device)):
        text = failure_of(request)
        labelled = "".join(f"[rank1]: {line}\r\n" for line in text.splitlines())
        assert advice in explain_missing_device(text)
        assert explain_missing_device(f"{labelled}ChildFailedError: \n") == explain_missing_device(text)


@pytest.mark.parametrize("package", ["torch_xla", "flash_attn"])
def test_absent_packages_are_named(package):
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")
    assert package in explain_missing_device(failure_of(lambda: importlib.import_module(f"{package}.core")))


def test_cuda_that_was_not_emulated_is_named():
    assert "CUDA build" in explain_missing_device(failure_of(lambda: torch.ones(1).cuda()))


def test_other_failures_get_no_explanation():
    assert explain_missing_device(failure_of(lambda: torch.ones(2) @ torch.ones(3))) is None
    assert explain_missing_device(failure_of(lambda: {}["RuntimeError: no xla here"])) is None
    assert explain_missing_device("  raise RuntimeError: Torch not compiled with XPU enabled\nKeyError: 3") is None
    assert explain_missing_device("") is None
