"""TRL's own script, with a 7B Llama configuration, LoRA, bfloat16, gradient checkpointing and FSDP, under --shrink.

It needs trl and peft, which `make bench-large` installs.
"""

import json
import random
import shlex
import sys
import tempfile
from pathlib import Path

from common import samerun
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

RECIPE = """
    -m trl.scripts.sft --model_name_or_path llama --dataset_name data --output_dir out --report_to none
    --use_peft --lora_dropout 0 --dtype bfloat16 --bf16 True --gradient_checkpointing
    --num_train_epochs 2 --learning_rate 2e-4 --save_strategy no
"""
LAUNCH = "-m torch.distributed.run --standalone --nproc-per-node 4"
SHARDED = "--per_device_train_batch_size 4 --fsdp --fsdp_config fsdp.json"
WORDS = [f"w{number}" for number in range(500)]


def prepare(folder: Path, version: int) -> None:
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<s>", "</s>", "<unk>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder / "llama")
    # The defaults are those of the model with 7 billion weights.
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder / "llama")
    source = random.Random(0)
    rows = ({"text": " ".join(source.choices(WORDS, k=source.randint(4, 40)))} for _ in range(96))
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (folder / "fsdp.json").write_text(json.dumps({"version": version}))


def check(name: str, version: int, *arguments: str) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        prepare(folder, version)
        reference = [sys.executable, *RECIPE.split(), "--per_device_train_batch_size", "16"]
        candidate = [sys.executable, *LAUNCH.split(), *RECIPE.split(), *SHARDED.split(), *arguments]
        sides = ["--reference", shlex.join(reference), "--candidate", shlex.join(candidate)]
        cost = samerun(["check", "--shrink", "--json", "result.json", *sides], folder)
        assert (folder / "result.json").exists(), cost.output
        result = json.loads((folder / "result.json").read_text())
        codes = [finding["code"] for finding in result["findings"]]
        print(f"{name}: {result['verdict']} {codes}; {cost.cpu_seconds:.0f} CPU s, {cost.peak_megabytes:.0f} MB")
        print(cost.output * ("-v" in sys.argv), end="", flush=True)


CASES = {
    "FSDP1": (1,),
    "FSDP2": (2,),
    "weighting": (1, "--average_tokens_across_devices", "False"),
}
for name in [word for word in sys.argv[1:] if word in CASES] or CASES:
    check(name, *CASES[name])
