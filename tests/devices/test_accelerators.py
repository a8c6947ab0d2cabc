"""The CPU against a real GPU."""

import pytest
import torch
from verdicts import assert_names, assert_same

pytestmark = pytest.mark.parametrize(
    "device",
    [
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")),
        pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="there is no MPS")),
    ],
)

SCRIPT = """
    import sys
    import torch
    from torch import nn

    device = sys.argv[1]
    {set_up}
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.Dropout(0.1), nn.Flatten(), nn.Linear(48, 2)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for rows in torch.utils.data.DataLoader(torch.randn(64, 4, 8), 8, shuffle=True):
        optimizer.zero_grad()
        rows = rows.to(device)
        torch.erf(model(rows + torch.randn_like(rows))).square().mean().backward()
        optimizer.step()
"""
FAULTY_KERNEL = "library = torch.library.Library('aten', 'IMPL'); library.impl('erf', torch.tanh, {key!r})"


def sides(device):
    return {"reference": "PYTHON train.py cpu", "candidate": f"PYTHON train.py {device}"}


def test_a_correct_script_is_proved_with_noise_from_another_generator(check_script, device):
    assert_same(check_script(SCRIPT.format(set_up=""), **sides(device)))


def test_a_faulty_kernel_is_named_and_a_script_that_passes_is_withheld(check_script, device, tmp_path):
    source = SCRIPT.format(set_up=FAULTY_KERNEL.format(key=device.upper()))
    result = check_script(source, repro=tmp_path / "repro.py", **sides(device))
    assert assert_names(result, "op-mismatch", "torch.erf").evidence["operator"] == ["torch.erf"]
    assert "gives the right result" in " ".join(result.notices) and not (tmp_path / "repro.py").exists()
