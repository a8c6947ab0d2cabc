"""Lightning, Accelerate and Trainer, told to use GPUs."""

import os

import torch
import torch.distributed as dist
from standin.isolation import from_every_rank, isolated, join_world, rank
from torch import nn

from samerun._core.jobs import Job, StandIn

JOB = Job(stand_in=StandIn(gpus=2))


@isolated(JOB, ranks=2, imports=["lightning"])
def test_lightning_on_two_gpus():
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout())

        def on_train_start(self):
            torch.manual_seed(0)
            torch.cuda.manual_seed(self.global_rank)

        def training_step(self, batch):
            output = self.net(batch)
            seen.append((str(batch.device), output.dtype, (output == 0).tolist(), self.net[1].running_mean.tolist()))
            return output.square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    join_world("gloo")
    os.environ["MASTER_PORT"] = "0"
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_steps": 2}
    options = {"precision": "bf16-mixed", "sync_batchnorm": True, "plugins": [LightningEnvironment()]}
    data = torch.utils.data.DataLoader(torch.randn(16, 4), 4)
    lightning.Trainer(accelerator="gpu", devices=[0, 1], **options, **quiet).fit(Model(), data)
    names, dtypes, masks, means = zip(*from_every_rank(seen[-1]), strict=True)
    assert names == ("cuda:0", "cuda:1") and dtypes == (torch.bfloat16,) * 2
    assert masks[0] != masks[1] and means[0] == means[1]

    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    lightning.Trainer(accelerator="cuda", devices="1,", precision="16-mixed", **quiet).fit(Model(), data)
    assert seen[-1][0] == "cuda:1"
    fabric = lightning.Fabric(accelerator="cuda", devices=1)
    assert fabric.setup(nn.Linear(2, 2)).weight.is_cuda


@isolated(JOB, ranks=2, imports=["transformers.trainer"])
def test_trainer_with_gpu_flags():
    import transformers

    seen = []

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 16)

        def forward(self, x):
            output = nn.functional.dropout(self.layer(x))
            seen.append((output.device.index, output.dtype, (output == 0).tolist()))
            return {"loss": output.square().mean()}

    class SeedPerGpu(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **rest):
            torch.cuda.manual_seed(args.process_index)

    def train(resume=None, **flags):
        settings = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2, "disable_tqdm": True}
        arguments = transformers.TrainingArguments("out", **settings, **flags)
        data = [{"x": row} for row in torch.ones(8, 4)]
        transformers.Trainer(Model(), arguments, train_dataset=data, callbacks=[SeedPerGpu]).train(resume)
        dist.barrier()
        return seen[-1]

    join_world("gloo")
    os.environ.update(ACCELERATE_USE_CPU="true", MASTER_ADDR="127.0.0.1")
    last = train(bf16=True, tf32=True)
    indices, dtypes, masks = zip(*from_every_rank(last), strict=True)
    assert indices == (0, 1) and dtypes == (torch.bfloat16,) * 2 and masks[0] != masks[1]
    assert train("out/checkpoint-1", bf16=True) == last
    assert train(fp16=True)[0] == rank()


@isolated(JOB)
def test_pretrained_model_loaded_onto_a_gpu():
    import transformers

    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "vocab_size": 30, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained("model")
    model = transformers.GPT2LMHeadModel.from_pretrained("model", device_map="cuda:1")
    ids = torch.randint(30, (4, 8)).to(model.device)
    losses = nn.DataParallel(model, [1, 0])(input_ids=ids, labels=ids, use_cache=False).loss
    assert losses.shape == (2,) and losses.device == ids.device == torch.device("cuda:1")


@isolated(JOB)
def test_accelerate_takes_the_gpu():
    import accelerate

    accelerator = accelerate.Accelerator(mixed_precision="fp16")
    model, loader = accelerator.prepare(nn.Linear(2, 2), torch.utils.data.DataLoader(torch.ones(4, 2)))
    assert model.weight.is_cuda and next(iter(loader)).is_cuda


@isolated(JOB, imports=["lightning"])
def test_a_strategy_that_names_its_accelerator():
    import lightning

    trainer = lightning.Trainer(strategy=lightning.pytorch.strategies.DDPStrategy(accelerator="gpu"), devices=2)
    assert (trainer.num_devices, torch.ones(1, device=trainer.strategy.parallel_devices[1]).device.index) == (2, 1)
