"""What asks for the stand-in while it is off, what must not, and who sees it when it is on."""

import copy
import importlib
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

OFF = Job(stand_in=StandIn(gpus=4, on=False, marker="marker.json"))
ON = Job(stand_in=StandIn(gpus=4))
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
@isolated(ON)
def test_a_request_gets_its_gpu(name):
    request, index = REQUESTS[name]
    tensor = request()
    assert (tensor.device, (tensor * 2).is_cuda, tensor.get_device()) == (torch.device("cuda", index), True, index)


@pytest.mark.parametrize("name", REQUESTS)
@isolated(OFF)
def test_while_it_is_off_a_request_is_only_noted(name):
    with pytest.raises((AssertionError, AttributeError, RuntimeError, TypeError, ValueError)):
        REQUESTS[name][0]()
    assert json.loads(MARKER.read_text())["file"] == __file__ and not torch.cuda.is_available()


@isolated(OFF)
def test_marker_keeps_the_first_request_and_its_line():
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    line = sys._getframe().f_lineno + 1
    for request in (lambda: nn.Linear(1, 1).to("cuda:3"), torch.cuda.synchronize):
        with pytest.raises((AssertionError, RuntimeError)):
            request()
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
def test_a_run_with_it_off_is_bit_identical():
    plain = train_with_fallback()
    gpu.install(OFF.stand_in)
    assert all(map(torch.equal, plain, train_with_fallback()))
    assert not torch.overrides._get_current_function_mode_stack()
    assert not list(Path().glob("*.json"))


def shifted(x):
    return x.to(torch.float64) + torch.ones(2, device=x.device) + x.new_zeros(2)


@isolated(OFF)
def test_its_wrappers_leave_pytorch_whole():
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


def installed(name, source):
    Path("site-packages").mkdir(exist_ok=True)
    Path(f"site-packages/{name}.py").write_text(f"import torch\n{source}")
    sys.path.append(str(Path("site-packages").resolve()))
    importlib.invalidate_caches()
    return importlib.import_module(name)


@isolated(OFF)
def test_a_library_that_feels_for_a_gpu_asks_for_none():
    source = (
        "try:\n    torch.zeros(1, device='cuda')\nexcept Exception:\n    name = lambda: torch.cuda.get_device_name()"
    )
    with pytest.raises((AssertionError, RuntimeError)):
        installed("feeler", source).name()
    assert not MARKER.exists()


@isolated(ON)
def test_libraries_see_what_the_script_sees_unless_they_would_start_kernels():
    source = "AT_IMPORT = torch.cuda.is_available()\nview = lambda x: (torch.cuda.is_available(), x.device.type)\n"
    plain, with_kernels = installed("plain", source), installed("with_kernels", source + "triton = None")
    x = torch.ones(1).cuda(2)
    assert (plain.AT_IMPORT, plain.view(x), with_kernels.view(x)) == (False, (True, "cuda"), (True, "cpu"))


@isolated(ON)
def test_inside_other_modes_and_threads():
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


@isolated(ON)
def test_it_is_on_from_the_start():
    assert torch.cuda.is_available() and torch.cuda.device_count() == torch.accelerator.device_count() == 4
    assert torch.device(2) == torch.device("cuda:2") and torch.accelerator.current_accelerator().type == "cuda"
    os.environ["CUDA_VISIBLE_DEVICES"] = "5,6"
    assert torch.cuda.device_count() == 2


@isolated(OFF)
def test_a_seed_for_the_gpu_alone_is_a_request():
    torch.manual_seed(5)
    torch.cuda.manual_seed_all(5)
    assert not MARKER.exists()
    torch.cuda.manual_seed(6)
    assert json.loads(MARKER.read_text())["file"] == __file__


@isolated(Job(stand_in=StandIn(on=False, marker="log/marker.json")))
def test_marker_that_cannot_be_written_is_an_error():
    with pytest.raises(SamerunError, match="cannot record"):
        torch.ones(1).cuda()
