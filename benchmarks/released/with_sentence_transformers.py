"""Trains a tiny embedding model against in-batch negatives from all processes, which a guide model filters."""

import os

import torch
import toy_language
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import GISTEmbedLoss
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from transformers import BertConfig, BertModel

RANK, PROCESSES = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def encoder(name):
    folder, tokenizer = f"{name}-{RANK}", toy_language.tokenizer()
    sizes = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 3}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    BertModel(BertConfig(vocab_size=len(tokenizer), **sizes, **no_dropout)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return SentenceTransformer(modules=[Transformer(folder), Pooling(sizes["hidden_size"])], device="cpu")


torch.manual_seed(8)
model, guide = encoder("student"), encoder("guide")
questions = [toy_language.phrase(5) for _ in range(32)]
answers = [f"{question.split()[0]} {toy_language.phrase(4)}" for question in questions]

# Anchors are never gathered, so comparing them with each other would depend on the number of processes by design.
loss = GISTEmbedLoss(model, guide, temperature=0.1, contrast_anchors=False, gather_across_devices=True)
arguments = SentenceTransformerTrainingArguments(
    output_dir="run",
    per_device_train_batch_size=8 // PROCESSES,
    num_train_epochs=2,
    learning_rate=1e-3,
    ddp_find_unused_parameters=True,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
)
pairs = Dataset.from_dict({"anchor": questions, "positive": answers})
SentenceTransformerTrainer(model=model, args=arguments, train_dataset=pairs, loss=loss).train()
if RANK == 0:
    torch.save(model.state_dict(), "weights.pt")
