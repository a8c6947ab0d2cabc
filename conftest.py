import pytest


@pytest.fixture(autouse=True)
def shell_scripts_that_write_for_real(request, monkeypatch):
    """Studies of `score.sh` count and steer its runs through real files, which the kernel would not let it write."""
    if request.path.parent.name == "trials" and request.path.name != "test_torch.py":
        monkeypatch.setenv("SAMERUN_SANDBOX", "python")
        monkeypatch.setenv("SAMERUN_TRUST", "sh")
