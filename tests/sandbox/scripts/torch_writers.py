"""Overwrite each of the user's files through a native writer, and read the new contents back."""

import os
import sys
import tempfile

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from PIL import Image

ones = torch.ones(4)

for name in ("checkpoints/last.pt", "checkpoints/é.pt"):
    torch.save({"w": ones}, name)
    assert torch.load(name)["w"].equal(ones) and torch.load(name, mmap=True)["w"].equal(ones)
torch.save(ones, "checkpoints/old/first.pt", _use_new_zipfile_serialization=False)
assert torch.load("checkpoints/old/first.pt").equal(ones)

model = torch.nn.Linear(4, 1)
torch.jit.save(torch.jit.script(model), "scripted.pt")
assert torch.jit.load("scripted.pt")(ones) == model(ones)

assert safetensors.torch.load_file("model.safetensors")["w"].sum() == 0
safetensors.torch.save_file({"w": ones}, "model.safetensors")
assert safetensors.torch.load_file("model.safetensors")["w"].equal(ones)
os.makedirs("new")
safetensors.numpy.save_file({"w": ones.numpy()}, "new/model.safetensors")
with safetensors.safe_open("new/model.safetensors", framework="np") as file:
    assert file.get_tensor("w").sum() == 4

os.remove("checkpoints/last.pt")
os.remove("model.safetensors")
for load, name in ((torch.load, "checkpoints/last.pt"), (safetensors.torch.load_file, "model.safetensors")):
    try:
        load(name)
        sys.exit(f"{name} is still there")
    except FileNotFoundError:
        pass

torch.from_file("tensor.bin", shared=True, size=1, dtype=torch.uint8)[0] = ord("X")
assert open("tensor.bin").read() == "Xriginal"
mapped = np.memmap("array.bin", dtype=np.uint8, mode="r+")
mapped[0] = ord("Y")
mapped.flush()
assert open("array.bin").read() == "Yriginal"
np.save("array.npy", ones.numpy())
np.savetxt("array.txt", ones.numpy())
ones.numpy().tofile("array.bin")
assert np.load("array.npy", mmap_mode="r").sum() == np.loadtxt("array.txt").sum() == 4
assert np.fromfile("array.bin", np.float32).sum() == 4
Image.new("L", (2, 3)).save("sample.png")
assert Image.open("sample.png").size == (2, 3)

with torch.profiler.profile() as profile:
    model(ones)
profile.export_chrome_trace("trace.json")
assert "traceEvents" in open("trace.json").read()

dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/new/rendezvous", rank=0, world_size=1)
dcp.save({"w": ones}, checkpoint_id="checkpoints/old")
state = {"w": torch.zeros(4)}
dcp.load(state, checkpoint_id="checkpoints/old")
assert state["w"].equal(ones)

with tempfile.NamedTemporaryFile(dir="checkpoints") as file:
    torch.save(ones, file.name)
    assert torch.load(file).equal(ones)
assert sum(torch.utils.data.DataLoader(ones, num_workers=1)) == 4
print("warm" if "samerun._agent.warm_start.child" in sys.modules else "cold")
