"""A recurrent tagger over padded sentences. Its loss is a mean over the tokens of all ranks."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
IGNORED = -100


@dataclass
class Config:
    words: int = 20
    tags: int = 4
    width: int = 8
    longest: int = 7
    batch: int = 12
    epochs: int = 3
    rate: float = 0.03
    dropout: float = 0.15
    clip: float = 0.4


def sentences(count, seed):
    source = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 10, (count,), generator=source).tolist()
    drawn = [torch.randint(1, config.words, (length,), generator=source) for length in lengths]
    return [(words, words % config.tags) for words in drawn]


def collate(pairs):
    words = pad_sequence([words[: config.longest] for words, _ in pairs], batch_first=True)
    tags = pad_sequence([tags[: config.longest] for _, tags in pairs], batch_first=True, padding_value=IGNORED)
    return words, tags


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(config.words, config.width, padding_idx=0)
        self.recurrence = nn.GRU(config.width, config.width, num_layers=1, batch_first=True)
        self.dropout = nn.Dropout(config.dropout)
        self.classify = nn.Linear(config.width, config.tags)

    def forward(self, words):
        states, _ = self.recurrence(self.embedding(words))
        return self.classify(self.dropout(states))


def summed_loss(logits, tags):
    return F.cross_entropy(logits.transpose(1, 2), tags, ignore_index=IGNORED, reduction="sum")


def evaluate():
    model.eval()
    loss = hits = tokens = 0
    with torch.no_grad():
        for words, tags in DataLoader(held_out[rank::world], batch_size=5, collate_fn=collate):
            logits = model.module(words)
            loss += summed_loss(logits, tags).item()
            hits += (logits.argmax(dim=-1) == tags).sum().item()
            tokens += (tags != IGNORED).sum().item()
    model.train()
    gathered = [None] * world
    dist.all_gather_object(gathered, (loss, hits, tokens))
    loss, hits, tokens = map(sum, zip(*gathered, strict=True))
    return loss / tokens, 100 * hits / tokens


config = Config()
training, held_out = sentences(96, seed=1), sentences(25, seed=2)
torch.manual_seed(60 + rank)
model = nn.parallel.DistributedDataParallel(Tagger())
optimizer = torch.optim.Adam(model.parameters(), lr=config.rate)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 4, (4 / (step + 1)) ** 0.5))
sampler = DistributedSampler(training)
loader = DataLoader(training, config.batch // world, sampler=sampler, collate_fn=collate)

for epoch in range(config.epochs):
    sampler.set_epoch(epoch)
    for words, tags in loader:
        tokens = (tags != IGNORED).sum()
        dist.all_reduce(tokens)
        optimizer.zero_grad()
        (summed_loss(model(words), tags) * world / tokens).backward()
        nn.utils.clip_grad_norm_(model.parameters(), config.clip)
        optimizer.step()
        scheduler.step()
    loss, accuracy = evaluate()
    if rank == 0:
        print(f"| epoch {epoch:2d} | valid_loss {loss:8.6f} | valid_accuracy {accuracy:6.2f}% |")

if rank == 0:
    torch.save(model.module.state_dict(), "final.pt")
dist.destroy_process_group()
