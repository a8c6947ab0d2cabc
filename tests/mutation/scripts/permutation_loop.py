"""A table in memory, with no loader: one permutation an epoch, a rate that follows a metric, and early stopping."""

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
config = {"batch": 20, "epochs": 7, "hidden": 12, "rate": 0.04, "decay": 0.01, "good_enough": 0.12}

source = np.random.default_rng(4)
table = source.normal(2.0, 3.0, size=(160, 5)).astype("float32")
defaulted = (table[:, 0] - 0.7 * table[:, 3] + source.normal(size=len(table)) > 1.5).astype("float32")
table = np.clip((table - table[:120].mean(axis=0)) / table[:120].std(axis=0), -2.0, 2.0)
rows, labels = torch.from_numpy(table[:120]), torch.from_numpy(defaulted[:120])
held_out_rows, held_out_labels = torch.from_numpy(table[120:]), torch.from_numpy(defaulted[120:])


class Scorer(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.deep = nn.Linear(5, hidden)
        self.out = nn.Linear(hidden, 1)
        self.wide = nn.Linear(5, 1, bias=False)
        nn.init.xavier_uniform_(self.deep.weight, gain=1.4)

    def forward(self, rows):
        hidden = F.dropout(F.elu(self.deep(rows)), 0.25, training=self.training)
        return (self.out(hidden) + 0.5 * self.wide(rows)).squeeze(1)


torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(Scorer(config["hidden"]))
torch.manual_seed(50 + rank)
shuffling = torch.Generator().manual_seed(7)
criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(1.5))
optimizer = torch.optim.Adam(model.parameters(), lr=config["rate"], weight_decay=config["decay"], amsgrad=False)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.2)

for epoch in range(config["epochs"]):
    model.train()
    for batch in torch.randperm(len(rows), generator=shuffling).split(config["batch"]):
        own = batch[rank::world]
        optimizer.zero_grad()
        criterion(model(rows[own]), labels[own]).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        scores = model(held_out_rows)
    held_out_loss = criterion(scores, held_out_labels).item()
    accuracy = ((torch.sigmoid(scores) > 0.5) == held_out_labels).float().mean().item()
    plateau.step(held_out_loss)
    if rank == 0:
        print({"epoch": epoch, "val_loss": held_out_loss, "val_accuracy": accuracy})
    if held_out_loss < config["good_enough"]:
        break

if rank == 0:
    torch.save(model.module.state_dict(), "final.pt")
dist.destroy_process_group()
