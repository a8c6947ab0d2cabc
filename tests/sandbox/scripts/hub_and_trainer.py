"""Ask Trainer, Accelerate and huggingface_hub to report and upload."""

import os

import torch
from accelerate import Accelerator
from huggingface_hub import HfApi, create_repo, upload_folder
from tokenizers import Tokenizer, models
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, Trainer, TrainingArguments

config = GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1, n_positions=4, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a")))
arguments = TrainingArguments(
    "checkpoints",
    max_steps=2,
    save_steps=1,
    save_total_limit=1,
    report_to=["wandb", "mlflow"],
    push_to_hub=True,
    hub_model_id="me/model",
    use_cpu=True,
)
rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
trainer = Trainer(model, arguments, torch.utils.data.default_collate, rows, processing_class=tokenizer)
trainer.train()
trainer.save_model()
trainer.push_to_hub()
assert [name for name in os.listdir("checkpoints") if name.startswith("checkpoint-")] == ["checkpoint-2"]
assert GPT2LMHeadModel.from_pretrained("checkpoints").lm_head.weight.equal(model.lm_head.weight)
assert PreTrainedTokenizerFast.from_pretrained("checkpoints").convert_tokens_to_ids("b") == 1
assert open(tokenizer.backend_tokenizer.model.save("checkpoints")[0]).read() == '{"a":0,"b":1}'

model.push_to_hub("me/model")
tokenizer.push_to_hub("model")
assert create_repo("me/model", exist_ok=True).repo_id == "me/model"
assert upload_folder(repo_id="me/model", folder_path="checkpoints").commit_url
assert HfApi().upload_file(path_or_fileobj=b"", path_in_repo="a", repo_id="me/model", run_as_future=True).result()
HfApi().delete_repo("me/model")

accelerator = Accelerator(log_with="all", project_dir="logs", cpu=True)
accelerator.init_trackers("project")
accelerator.log({"loss": 1})
print("finished")
