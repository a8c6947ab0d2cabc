import copy
import os
import random

import torch
import torch.nn.functional as F
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

del os.environ["ACCELERATE_USE_CPU"]
torch.manual_seed(0)
X, Y = torch.randn(8, 4), torch.tensor([0, -100, -100, -100, 1, 0, 1, 1])


class Model(torch.nn.Module):
    """As a library's is: it takes any keyword, and still makes a plain mean."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def forward(self, x, labels=None, **rest):
        logits = self.layer(x)
        return {"logits": logits} if labels is None else {"loss": F.cross_entropy(logits, labels), "logits": logits}


def assert_steps_as_one_process(labels, kind=Trainer, given=None, parts=2, **settings):
    torch.manual_seed(0)
    alone = Model()
    settings |= {"per_device_train_batch_size": 4 // parts, "gradient_accumulation_steps": parts}
    settings |= {"max_steps": 1, "optim": "sgd"}
    args = TrainingArguments("out", use_cpu=True, learning_rate=1, max_grad_norm=0, save_strategy="no", **settings)
    rows = [{"x": x, "labels": label} for x, label in zip(X, labels, strict=True)]
    trainer = kind(copy.deepcopy(alone), args, train_dataset=rows, eval_dataset=rows, **given or {})
    if kind is not Trainer:
        trainer.model_accepts_loss_kwargs = True
    trainer.train()
    assert args.world_size == 2 and "eval_loss" in trainer.evaluate()
    alone(X, labels)["loss"].backward()
    step = alone.layer.weight - trainer.model.layer.weight
    torch.testing.assert_close(step, alone.layer.weight.grad)


class Summing(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs, labels = model(inputs["x"]), inputs["labels"]
        loss_sum, count = F.cross_entropy(outputs["logits"], labels, reduction="sum"), (labels >= 0).sum()
        loss = loss_sum * self.args.world_size / num_items_in_batch if num_items_in_batch else loss_sum / count
        return (loss, outputs) if return_outputs else loss


def summed(outputs, labels, num_items_in_batch=None):
    loss_sum, count = F.cross_entropy(outputs["logits"], labels, reduction="sum"), (labels >= 0).sum()
    return loss_sum / (num_items_in_batch or count)


class Reseeding(TrainerCallback):
    def on_train_begin(self, args, state, control, **rest):
        torch.manual_seed(args.seed * args.world_size + args.process_index)

    def on_step_end(self, args, state, control, **rest):
        drawn = [torch.rand(1), torch.rand(1)]
        torch.distributed.all_gather(drawn, torch.rand(1))
        assert drawn[0] != drawn[1]


class ReseedingAll(TrainerCallback):
    def on_train_begin(self, args, state, control, **rest):
        transformers.set_seed(args.seed * args.world_size + args.process_index)

    def on_step_end(self, args, state, control, **rest):
        drawn = [None, None]
        torch.distributed.all_gather_object(drawn, random.random())
        assert drawn[0] != drawn[1]


assert_steps_as_one_process(Y, Summing, {"callbacks": [Reseeding]})
assert_steps_as_one_process(Y, given={"compute_loss_func": summed, "callbacks": [ReseedingAll]})
assert_steps_as_one_process(Y.clamp(min=0), parts=1, average_tokens_across_devices=False)
torch.distributed.barrier()
os._exit(0)
