"""A small transformer with no loader: it draws windows of a text with `randint`, and sets its rate by hand."""

import math
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()

VOCABULARY, CONTEXT, WIDTH = 13, 8, 16
STEPS, WARMUP, BATCH = 30, 5, 8
PEAK_RATE, LAST_RATE = 0.01, 0.001

text = torch.randint(4, (3000,), generator=torch.Generator().manual_seed(1)).cumsum(0) % VOCABULARY
training_text, held_out_text = text[:2800], text[2800:]


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.attention_norm, self.last_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.feed_forward = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH), nn.Dropout(0.1))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.1)

    def forward(self, tokens, targets):
        hidden = self.tokens(tokens) + self.positions
        query, key, value = self.query_key_value(self.attention_norm(hidden)).chunk(3, dim=-1)
        hidden = hidden + F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.feed_forward(hidden)
        return F.cross_entropy(self.head(self.last_norm(hidden)).flatten(0, 1), targets.flatten())


def windows(tokens, starts):
    inputs = torch.stack([tokens[start : start + CONTEXT] for start in starts])
    targets = torch.stack([tokens[start + 1 : start + 1 + CONTEXT] for start in starts])
    return inputs, targets


def rate_at(step):
    if step < WARMUP:
        return PEAK_RATE * (step + 1) / WARMUP
    progress = (step - WARMUP) / (STEPS - WARMUP)
    return LAST_RATE + 0.5 * (PEAK_RATE - LAST_RATE) * (1 + math.cos(math.pi * progress))


torch.manual_seed(1000 + rank)
network = LanguageModel()
model = nn.parallel.DistributedDataParallel(network)
matrices = [parameter for parameter in network.parameters() if parameter.dim() >= 2]
vectors = [parameter for parameter in network.parameters() if parameter.dim() < 2]
optimizer = torch.optim.AdamW(
    [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}], betas=(0.9, 0.95)
)

for step in range(STEPS):
    began = time.perf_counter()
    for group in optimizer.param_groups:
        group["lr"] = rate_at(step)
    loss = model(*windows(training_text, torch.randint(len(training_text) - CONTEXT, (BATCH // world,))))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    if rank == 0 and step % 5 == 0:
        print(f"step {step}: loss {loss.item():.4f} in {(time.perf_counter() - began) * 1000:.1f} ms")
    if rank == 0 and (step + 1) % 10 == 0:
        network.eval()
        with torch.no_grad():
            held_out_loss = network(*windows(held_out_text, range(0, 160, CONTEXT)))
        network.train()
        print(f"step {step}: val_perplexity {held_out_loss.exp().item():.5f}")

if rank == 0:
    torch.save(network.state_dict(), "final.pt")
dist.destroy_process_group()
