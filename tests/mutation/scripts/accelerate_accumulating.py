"""A bag-of-words classifier under Accelerate, with accumulation and a prepared scheduler."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True)
world = accelerator.num_processes
accelerator.gradient_accumulation_steps = 4 // world
EPOCHS, WORDS = 3, 24


def reviews(count, seed):
    texts = torch.randint(WORDS, (count, 6), generator=torch.Generator().manual_seed(seed))
    return [{"words": words, "label": ((words < 8).sum() >= 2).long()} for words in texts]


class BagOfWords(nn.Module):
    def __init__(self, width=10):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, width)
        self.norm = nn.LayerNorm(width, elementwise_affine=True)
        self.dropout = nn.Dropout(p=0.1)
        self.classifier = nn.Linear(width, 2)

    def forward(self, words):
        return self.classifier(self.dropout(torch.tanh(self.norm(self.embedding(words).mean(dim=1)))))


def share_of_rate(scheduler_step):
    # A prepared scheduler steps once for each process.
    step = scheduler_step / world
    return min((step + 1) / 4, max(0.1, (24 - step) / 20))


set_seed(0)
model = BagOfWords()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03, weight_decay=0.05)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_rate)
loader = DataLoader(reviews(128, seed=1), batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(5))
held_out = DataLoader(reviews(27, seed=2), batch_size=8)
model, optimizer, scheduler, loader, held_out = accelerator.prepare(model, optimizer, scheduler, loader, held_out)
set_seed(90, device_specific=True)

for epoch in range(EPOCHS):
    model.train()
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(batch["words"]), batch["label"], label_smoothing=0.05))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.6)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    model.eval()
    losses, hits = [], []
    for batch in held_out:
        with torch.no_grad():
            logits, labels = accelerator.gather_for_metrics((model(batch["words"]), batch["label"]))
        losses.append(F.cross_entropy(logits, labels, reduction="none"))
        hits.append(logits.argmax(dim=-1) == labels)
    metrics = {"eval_loss": torch.cat(losses).mean().item(), "eval_accuracy": torch.cat(hits).float().mean().item()}
    accelerator.print(f"epoch {epoch}:", metrics)

if accelerator.is_main_process:
    torch.save(accelerator.unwrap_model(model).state_dict(), "final.pt")
accelerator.end_training()
