"""Aligns a tiny language model with TRL's ORPOTrainer.

All answers have one length. The trainer averages over each micro-batch's tokens, in the repaired release too.
"""

import argparse

import torch
import toy_language
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM
from trl import ORPOConfig, ORPOTrainer

parser = argparse.ArgumentParser()
parser.add_argument("--micro-batches", type=int, default=1)
options = parser.parse_args()

tokenizer, phrase = toy_language.tokenizer(), toy_language.phrase
pairs = [{"prompt": phrase(4), "chosen": f" {phrase(5)}", "rejected": f" {phrase(5)}"} for _ in range(32)]
torch.manual_seed(7)
sizes = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 3}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))

arguments = ORPOConfig(
    output_dir="run",
    per_device_train_batch_size=8 // options.micro_batches,
    gradient_accumulation_steps=options.micro_batches,
    num_train_epochs=2,
    learning_rate=3e-3,
    max_length=32,
    max_prompt_length=16,
    remove_unused_columns=False,
    bf16=False,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
)
ORPOTrainer(model, arguments, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer).train()
torch.save(model.state_dict(), "weights.pt")
