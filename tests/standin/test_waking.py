"""What turns the stand-in on, and what must not."""

import copy
import json
import os
import pickle
import sys
import threading
from pathlib import Path

import pytest
import torch
from standin.isolation import isolated
from torch import nn

from samerun._agent.emulation import gpu
from samerun._core.errors import SamerunError
from samerun._core.jobs import Job, StandIn

JOB = Job(stand_in=StandIn(gpus=4, marker="marker.json", hint="hint.json"))
EAGER = Job(stand_in=StandIn(gpus=4, marker="marker.json", eager=True))
MARKER = Path("marker.json")


def within_device_context():
    with torch.device("cuda:2"):
        return torch.ones(2)


def with_default_device():
    torch.set_default_device("cuda:2")
    return nn.Linear(2, 2).weight


def with_default_type():
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    return torch.ones(2)


def loaded(map_location):
    torch.save(torch.ones(2), "saved.pt")
    return torch.load("saved.pt", map_location=map_location)


def after_set_device():
    torch.cuda.set_device(3)
    return torch.ones(2).cuda()


def within_cuda_device():
    with torch.cuda.device(1):
        return torch.ones(2, device="cuda")


REQUESTS = {
    "cuda": (lambda: torch.ones(2).cuda(), 0),
    "cuda-index": (lambda: torch.ones(2).cuda(7, non_blocking=True), 7),
    "to": (lambda: torch.ones(2).to("cuda:3", torch.float64), 3),
    "to-keyword": (lambda: torch.ones(2).to(device=torch.device("cuda", 1)), 1),
    "module-to-number": (lambda: nn.Linear(2, 2).to(1).weight, 1),
    "factory": (lambda: torch.arange(3, device="cuda:2"), 2),
    "new": (lambda: torch.ones(2).new_zeros(3, device=1), 1),
    "legacy-class": (lambda: torch.cuda.FloatTensor([1, 2]), 0),
    "legacy-type": (lambda: torch.ones(2).type(torch.cuda.LongTensor), 0),
    "context": (within_device_context, 2),
    "default-device": (with_default_device, 2),
    "default-type": (with_default_type, 0),
    "load": (lambda: loaded("cuda:1"), 1),
    "load-mapping": (lambda: loaded({"cpu": "cuda:2"}), 2),
    "load-function": (lambda: loaded(lambda storage, _: storage.cuda(3)), 3),
    "set-device": (after_set_device, 3),
    "cuda-device": (within_cuda_device, 1),
    "generator": (lambda: torch.rand(2, generator=torch.Generator("cuda").manual_seed(1), device="cuda"), 0),
    "pinned": (lambda: torch.ones(2, pin_memory=True).pin_memory().to(1, non_blocking=True), 1),
}


@pytest.mark.parametrize("name", REQUESTS)
@isolated(JOB)
def test_first_request_turns_it_on(name):
    request, index = REQUESTS[name]
    assert not torch.cuda.is_available()
    tensor = request()
    assert (tensor.device, (tensor * 2).is_cuda, tensor.get_device()) == (torch.device("cuda", index), True, index)
    assert (torch.cuda.is_available(), torch.cuda.device_count()) == (True, 4)
    assert json.loads(MARKER.read_text())["file"] == __file__


@isolated(JOB)
def test_marker_keeps_the_first_request_and_its_line():
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    line = sys._getframe().f_lineno + 1
    nn.Linear(1, 1).to("cuda:3")
    torch.cuda.synchronize()
    marker = json.loads(("../" / MARKER).read_text())
    assert marker == {"asked_for": ".to('cuda:3')", "file": __file__, "line": line}


def train_with_fallback():
    torch.manual_seed(0)
    torch.cuda.manual_seed_all(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.DataParallel(nn.Sequential(nn.LazyLinear(8).to(device, torch.float32), layer)).to(device)
    loader = torch.utils.data.DataLoader(torch.randn(8, 3, 5), 4, shuffle=True, pin_memory=True)
    model(torch.zeros(1, 3, 5))
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cuda")
    for batch in loader:
        with torch.autocast("cuda"), torch.cuda.stream(None), torch.cuda.device_of(batch):
            assert not torch.is_autocast_enabled()
            loss = model(batch.to(device)).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        torch.cuda.empty_cache()
    with torch.no_grad():
        scores = model.eval()(torch.rand(2, 3, 5))
    return [scores, *model.parameters(), torch.get_rng_state(), torch.tensor(torch.cuda.max_memory_allocated())]


@isolated()
def test_dormant_run_is_bit_identical():
    plain = train_with_fallback()
    gpu.install(JOB.stand_in)
    assert all(map(torch.equal, plain, train_with_fallback()))
    assert not torch.overrides._get_current_function_mode_stack()
    assert not list(Path().glob("*.json"))


def shifted(x):
    return x.to(torch.float64) + torch.ones(2, device=x.device) + x.new_zeros(2)


@isolated(JOB)
def test_dormant_wrappers_leave_pytorch_whole():
    x = torch.ones(2)
    for function in (torch.jit.script(shifted), torch.compile(shifted, backend="eager", fullgraph=True)):
        assert function(x).tolist() == [2, 2]
    with torch.device("meta"):
        assert torch.zeros(2).is_meta
    generator = torch.Generator().manual_seed(3)
    assert isinstance(torch.default_generator, torch.Generator) and type(generator) is torch._C.Generator
    assert pickle.loads(pickle.dumps(generator)).initial_seed() == copy.deepcopy(generator).initial_seed() == 3
    assert not isinstance(x, torch.cuda.FloatTensor) and x.type() == "torch.FloatTensor"
    assert not torch.cuda.is_available()


@isolated(JOB)
def test_library_feeling_for_a_gpu_finds_none():
    Path("site-packages").mkdir()
    Path("site-packages/feeler.py").write_text(
        "import torch\n"
        "try:\n    torch.zeros(1, device='cuda')\n    FOUND = True\nexcept Exception:\n    FOUND = False\n"
        "def name():\n    return torch.cuda.get_device_name()\n"
        "def view(x):\n    return torch.cuda.is_available(), x.is_cuda, x.device.type, torch.ones(1, device=x.device)\n"
    )
    sys.path.append(str(Path("site-packages").resolve()))
    import feeler

    with pytest.raises((AssertionError, RuntimeError)):
        feeler.name()
    assert not feeler.FOUND and not MARKER.exists()
    *view, made = feeler.view(torch.ones(1).cuda(2))
    assert view == [False, False, "cpu"] and made.device.index == 2


@isolated(JOB)
def test_turning_on_inside_other_modes_and_threads():
    class Counting(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(1).cuda(1) + 1))
    thread.start()
    thread.join()
    torch.set_default_device("cpu")
    with Counting() as counting, torch.device("meta"):
        assert torch.ones(1, device="cuda").is_cuda and torch.ones(1).is_meta
    calls = counting.calls
    torch.set_default_device(None)
    assert (made[0] * 2).device.index == 1 and counting.calls == calls


@isolated(EAGER)
def test_eager_is_on_from_the_start_and_marks_only_when_asked():
    assert torch.ones(1).is_cpu and not MARKER.exists()
    assert torch.cuda.is_available() and torch.cuda.device_count() == torch.accelerator.device_count() == 4
    assert json.loads(MARKER.read_text())["asked_for"] == "torch.cuda.is_available()"
    assert torch.device(2) == torch.device("cuda:2") and torch.accelerator.current_accelerator().type == "cuda"
    os.environ["CUDA_VISIBLE_DEVICES"] = "5,6"
    assert torch.cuda.device_count() == 2


@isolated(JOB)
def test_a_seed_for_the_gpu_alone_leaves_a_hint():
    torch.manual_seed(5)
    torch.cuda.manual_seed_all(5)
    assert not Path("hint.json").exists()
    torch.cuda.manual_seed(6)
    assert json.loads(Path("hint.json").read_text())["file"] == __file__
    assert not torch.cuda.is_available() and not MARKER.exists()


@isolated(Job(stand_in=StandIn(marker="log/marker.json")))
def test_marker_that_cannot_be_written_is_an_error():
    with pytest.raises(SamerunError, match="cannot record that it is on"):
        torch.ones(1).cuda()
