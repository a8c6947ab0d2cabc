"""Trains with noise everywhere in the framework that is named, and prints a digest of the result."""

import hashlib
import random
import sys
import tempfile

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __init__(self):
        self.rows, self.rng = torch.randn(48, 4, 8), np.random.default_rng(1)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": self.rows[index] * random.random() + self.rng.normal() + np.random.rand()}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return {"loss": (self.layer(x + torch.randn_like(x)) - x).square().mean()}


def by_hand(net, backward, model, optimizer, loader):
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            backward(model(**batch)["loss"])
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()


def plain(net, data):
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
    loader = DataLoader(data, 8, shuffle=True, num_workers=1)
    by_hand(net, torch.Tensor.backward, model, torch.optim.Adam(net.parameters()), loader)


def accelerate(net, data):
    from accelerate import Accelerator

    accelerator = Accelerator()
    prepared = accelerator.prepare(net, torch.optim.Adam(net.parameters()), DataLoader(data, 8, shuffle=True))
    by_hand(net, accelerator.backward, *prepared)


def trainer(net, data):
    from transformers import Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, gradient_accumulation_steps=2, save_strategy="no", disable_tqdm=True)
        Trainer(net, arguments, train_dataset=data).train()


def lightning(net, data):
    import lightning as L

    class Task(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch, _):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    L.Trainer(accelerator="cpu", max_epochs=2, **quiet).fit(Task(), DataLoader(data, 8, shuffle=True))


if __name__ == "__main__":
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(5)
    net = Net()
    globals()[sys.argv[1]](net, Noisy())
    with torch.no_grad():
        evaluated = net.eval().layer(torch.ones(2, 4, 8).cumsum(2))
    state = [*net.parameters(), evaluated, torch.rand(1), torch.tensor([random.random(), np.random.rand()])]
    print("digest", hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in state)).hexdigest())
