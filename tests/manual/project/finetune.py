import argparse

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int)
batch_size = parser.parse_args().batch_size

dist.init_process_group("gloo")
torch.manual_seed(0)
rows = torch.randint(1000, (96, 8))
model = torch.nn.parallel.DistributedDataParallel(LlamaForCausalLM(LlamaConfig(vocab_size=1000)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for tokens in DataLoader(rows, batch_size, sampler=DistributedSampler(rows)):
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
