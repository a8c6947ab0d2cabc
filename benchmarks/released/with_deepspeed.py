"""Trains a body and a head at two rates with DeepSpeed, in one process."""

import argparse
import os
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# DeepSpeed imports it where it can, which takes longer than all the rest.
sys.modules["transformers"] = None
import deepspeed  # noqa: E402

parser = argparse.ArgumentParser()
parser.add_argument("--micro-batches", type=int, default=1)
parser.add_argument("--offload", action="store_true")
parser.add_argument("--warm-up", action="store_true")
options = parser.parse_args()

# Or every run would compile it.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)

torch.manual_seed(5)
inputs = torch.randn(96, 7)
data = TensorDataset(inputs, inputs.abs().argmax(1))
model = nn.Sequential(nn.Linear(7, 18), nn.GELU(), nn.Linear(18, 7))
groups = [{"params": list(model[0].parameters()), "lr": 0.002}, {"params": list(model[2].parameters()), "lr": 0.02}]

config = {"train_batch_size": 16, "gradient_accumulation_steps": options.micro_batches, "gradient_clipping": 1.0}
if options.offload:
    config["zero_optimization"] = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    config["zero_force_ds_cpu_optimizer"] = False
if options.warm_up:
    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 4}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)

loader = DataLoader(data, batch_size=engine.train_micro_batch_size_per_gpu(), shuffle=True)
for _ in range(3):
    for features, classes in loader:
        engine.backward(nn.functional.cross_entropy(engine(features), classes))
        engine.step()
torch.save(model.state_dict(), "weights.pt")
