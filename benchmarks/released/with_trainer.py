"""Fine-tunes a tiny model with Trainer."""

import argparse

import torch
from torch import nn
from transformers import Qwen2Config, Qwen2ForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("model", choices=["qwen", "regressor"])
parser.add_argument("--micro-batches", type=int, default=1)
parser.add_argument("--examples", type=int, default=48)
parser.add_argument("--smoothing", type=float, default=0.0)
parser.add_argument("--decay", type=float, default=0.0)
options = parser.parse_args()

WORDS, LENGTH = 32, 14
TINY = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}
source = torch.Generator().manual_seed(1)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 12), nn.GELU(), nn.Linear(12, 1))

    def forward(self, features, labels):
        return {"loss": nn.functional.smooth_l1_loss(self.layers(features)[:, 0], labels)}


def measurement():
    features = torch.randn(5, generator=source)
    return {"features": features, "labels": features.cumsum(0).cos().sum()}


def sentence():
    is_word = torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (), generator=source)
    words = torch.randint(3, WORDS, (LENGTH,), generator=source) * is_word
    return {"input_ids": words, "attention_mask": is_word.long(), "labels": words.where(is_word, -100)}


torch.manual_seed(2)
if options.model == "qwen":
    config = Qwen2Config(vocab_size=WORDS, num_key_value_heads=1, **TINY)
    model, example = Qwen2ForCausalLM(config), sentence
else:
    model, example = Regressor(), measurement

arguments = TrainingArguments(
    output_dir="run",
    per_device_train_batch_size=12 // options.micro_batches,
    gradient_accumulation_steps=options.micro_batches,
    num_train_epochs=3,
    learning_rate=3e-3,
    weight_decay=options.decay,
    label_smoothing_factor=options.smoothing,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
)
trainer = Trainer(model=model, args=arguments, train_dataset=[example() for _ in range(options.examples)])
trainer.train()
torch.save(model.state_dict(), "weights.pt")
