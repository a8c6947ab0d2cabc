import shlex

import pytest

from samerun._driver.launch import Command
from samerun._driver.launch.process_count import asked_processes


@pytest.fixture
def asked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text, n=None: asked_processes(Command(tuple(shlex.split(text)), {"HF_HOME": str(tmp_path)}, n=n))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("accelerate launch --num_processes 2 train.py", 2),
        ("/venv/bin/accelerate launch --cpu --mixed_precision no --num-processes=4 train.py --num_processes 9", 4),
        ("accelerate launch --multi_gpu train.py", 2),
        ("python -m accelerate.commands.launch --num_processes 3 -m package.train", 3),
        ("env A=1 uv run accelerate-launch --num_processes 2 train.py", 2),
        ("torchrun --standalone --nproc_per_node=4 --nnodes 2:8 train.py", 8),
        ("python -m torch.distributed.run --nproc 2 train.py", 2),
        ("deepspeed --num_gpus 2 train.py", 2),
        ("deepspeed --include a:0,1@b:2 train.py", 3),
        ("mpirun --allow-run-as-root --mca btl self -x A=1 -np 4 python train.py -n 9", 4),
        ("srun -n2 python train.py", 2),
        ("srun -N 2 --ntasks-per-node=4 python train.py", 8),
        ("srun -n 1 torchrun --nproc-per-node 4 train.py", 4),
        ("accelerate launch --num_processes 1 train.py --num_processes 2", 1),
        ("accelerate launch train.py --num_processes 2 --multi_gpu", None),
        ("accelerate launch -m package.train --num_processes 2", None),
        ("accelerate launch --a_new_switch train.py --num_processes 2", None),
        ("accelerate launch --config_file missing.yaml train.py", None),
        ("torchrun --nproc-per-node gpu train.py", None),
        ("srun --unbuffered python train.py -n 4", None),
        ("python train.py torchrun --nproc-per-node 2", None),
        ("python -m package.train -n 2", None),
        ("env", None),
    ],
)
def test_only_a_launchers_own_flags_count(asked, text, expected):
    assert asked(text) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("distributed_type: MULTI_CPU\nnum_processes: 4  # one for each core\n", 4),
        ('{"use_cpu": true,\n "num_processes": 4}', 4),
        ("num_processes: {n}", 3),
        ("# num_processes: 4\nother:\n  num_processes: 4", None),
    ],
)
def test_accelerates_file(asked, tmp_path, content, expected):
    (tmp_path / "given").write_text(content)
    assert asked("accelerate launch --config_file given train.py", n=3) == expected
    assert asked("accelerate launch --config_file given --num_processes 1 train.py") == 1


def test_accelerates_default_file_is_not_read_with_cpu(asked, tmp_path):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_text("num_processes: 8")
    assert (asked("accelerate launch train.py"), asked("accelerate launch --cpu train.py")) == (8, None)
