"""How far apart a transformers model ends under Trainer at 1, 2 and 4 processes, against its rounding floor.

The script is a small GPT-2 with its default dropout, trained for 50 steps of 16 samples with AdamW. It runs under the
job that `samerun run --fix` gives it. The floor is the distance that one process ends from itself when its initial
weights are moved by one unit in the last place. Distances are relative, over the whole weight vector.

Run: python benchmarks/cure.py
"""

import json
import math
import tempfile
import time
from pathlib import Path

from samerun._core.jobs import Job, Remedies
from samerun._driver.launch import Launcher, script_command

SCRIPT = """
import json, sys, time
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

batch, nudged = int(sys.argv[1]), sys.argv[2] == "nudged"
set_seed(0)
tokens = (torch.randint(64, (400, 1)) + torch.randint(3, (400, 32)).cumsum(1)) % 64
config = GPT2Config(vocab_size=64, n_positions=32, n_embd=48, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
for weight in model.parameters() if nudged else ():
    weight.data.mul_(1 + 2.0**-23 * torch.randn_like(weight).sign())
arguments = TrainingArguments(
    "out", per_device_train_batch_size=batch, num_train_epochs=2, learning_rate=1e-3, save_strategy="no",
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens])
start = time.process_time()
steps = trainer.train().global_step
if trainer.is_world_process_zero():
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    with open("result.json", "w") as file:
        json.dump({"weights": weights, "steps": steps, "seconds": time.process_time() - start}, file)
"""


def train(launcher: Launcher, folder: Path, n: int, *, cured: bool = True, nudged: bool = False) -> list[float]:
    command = script_command([str(folder / "train.py"), "{16/n}", "nudged" if nudged else "plain"], n)
    job = Job(remedies=Remedies() if cured else None)
    running = launcher.start(command, job, logs=folder / "logs", cwd=folder)
    while not running.done() and not any(running.exit_codes()):
        time.sleep(0.1)
    if any(running.exit_codes()):
        raise SystemExit("\n".join(running.output(rank) for rank in range(n)))
    result = json.loads((folder / "result.json").read_text())
    if n == 1 and not nudged:
        print(f"{'cured' if cured else 'as it is'}: {result['steps']} steps in {result['seconds']:.2f} CPU seconds")
    weights: list[float] = result["weights"]
    return weights


def apart(one: list[float], other: list[float]) -> float:
    return math.dist(one, other) / math.hypot(*one)


def main() -> None:
    with tempfile.TemporaryDirectory() as name, Launcher() as launcher:
        folder = Path(name)
        (folder / "train.py").write_text(SCRIPT)
        alone = train(launcher, folder, 1)
        floor = apart(alone, train(launcher, folder, 1, nudged=True))
        print(f"rounding floor: {floor:.1e}")
        for n in (2, 4):
            distance = apart(alone, train(launcher, folder, n))
            print(f"cured, {n} processes: {distance:.1e}, {distance / floor:.2f} times the floor")
        distance = apart(*(train(launcher, folder, n, cured=False) for n in (1, 2)))
        print(f"as it is, 2 processes: {distance:.1e}, {distance / floor:,.0f} times the floor")


if __name__ == "__main__":
    main()
