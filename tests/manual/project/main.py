from pathlib import Path

from train import train

train(int(Path("conf/config.yaml").read_text().removeprefix("batch_size:")))
