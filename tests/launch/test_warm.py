import gzip
import json
import sys
import venv
from pathlib import Path

import pytest

from samerun._core.jobs import Job
from samerun._core.launch.leading_imports import preloads
from samerun._core.launch.python_target import PythonTarget
from samerun._driver.launch import Command, Launcher, script_command

IS_WARM = "'samerun._agent.warm_start.child' in __import__('sys').modules"


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """An interpreter without samerun or psutil, whose `torch` takes no time to import."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "torch.py").write_text(
        "import os, types\n"
        "SETTING = os.environ.get('SETTING')\n"
        "IMPORTED_IN = os.getpid()\n"
        "default_generator = types.SimpleNamespace(seed=lambda: None)\n"
    )
    (packages / "accelerate.py").write_text("import torch")
    (packages / "datasets.py").write_text("import importlib.util as u; FOUND = bool(u.find_spec('optional'))")
    (packages / "lightning.py").write_text("import os; print('cannot load'); os._exit(3)")
    return str(folder / "bin/python")


@pytest.fixture(scope="module")
def cold():
    with Launcher(warm=False) as launcher:
        yield launcher


DESCRIBE = f"""
    import atexit, multiprocessing, os, sys, threading
    import torch

    class Point:
        pass

    def worker(point):
        print("spawned", type(point).__name__, os.getcwd())

    def fail():
        raise KeyError("first")

    if __name__ == "__main__":
        print({IS_WARM})
        print(sys.argv, sys.orig_argv, sys.path, __file__, __package__, __spec__ and __spec__.name)
        print(sorted(globals()), sorted(os.environ), sorted(os.listdir("/dev/fd")), repr(sys.stdin.read()))
        process = multiprocessing.get_context("spawn").Process(target=worker, args=(Point(),))
        process.start()
        process.join()
        atexit.register(print, "at exit")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        try:
            fail()
        except KeyError as error:
            raise ValueError("second") from error
"""


@pytest.mark.parametrize("target", [("package/train.py",), ("-m", "package.train")])
def test_a_warm_script_cannot_tell(target, run, cold, write, bare_python, tmp_path):
    write("package/train.py", DESCRIBE)
    command = Command((bare_python, *target, "--flag", "a b"))
    warm = run(command, cwd=tmp_path)
    plain = run(command, cwd=tmp_path, through=cold)
    assert warm.exit_codes() == plain.exit_codes() == [1]
    assert warm.output(0, 99).split("\n") == ["True", *plain.output(0, 99).split("\n")[1:]]
    assert plain.output(0, 99).startswith("False\n")
    assert plain.output(0).endswith("ValueError: second\nthread\nat exit")


@pytest.mark.parametrize(
    "ending", ["pass", "exit(3)", "exit('why')", "exit(-1)", "raise KeyboardInterrupt", "import missing_module"]
)
def test_endings_match(ending, run, cold, write, bare_python):
    command = Command((bare_python, write("train.py", f"import torch\n{ending}")))
    warm, plain = run(command), run(command, through=cold)
    assert (warm.exit_codes(), warm.output(0)) == (plain.exit_codes(), plain.output(0))


@pytest.mark.parametrize(
    ("source", "env", "printed"),
    [
        ("import torch", {}, "True None"),
        ("import torch", {"UNRELATED": "1"}, "True None"),
        ("import torch", {"SETTING": "1"}, "False 1"),
        ("import os; os.environ['SETTING'] = '2'; import torch", {}, "False 2"),
        ("import setup; setup.put('SETTING'); import torch", {}, "False put"),
        ("import setup; setup.put('UNRELATED'); import torch", {}, "True None"),
        ("import torch, setup; setup.put('SETTING'); import torch", {}, "True None"),
        ("import sys; sys.path.insert(0, 'vendored'); import torch", {}, "False vendored"),
    ],
)
def test_a_script_that_prepares_an_import_starts_cold(source, env, printed, run, write, bare_python, tmp_path):
    run(Command((bare_python, write("first.py", "import torch"))))
    write("setup.py", "import os\ndef put(name): os.environ[name] = 'put'")
    write("vendored/torch.py", "SETTING = 'vendored'")
    script = write("train.py", f"print('once')\n{source}\nprint({IS_WARM}, torch.SETTING)")
    assert run(Command((bare_python, script), env), cwd=tmp_path).output(0) == f"once\n{printed}"


def test_files_left_open_are_written_out(run, write, bare_python, tmp_path):
    source = f"""
        import gzip, torch
        plain, packed = open("plain.txt", "w"), gzip.open("packed.gz", "wt")
        plain.write("never closed")
        packed.write("never closed")
        print({IS_WARM})
    """
    assert run(Command((bare_python, write("train.py", source))), cwd=tmp_path).output(0) == "True"
    assert (tmp_path / "plain.txt").read_text() == "never closed"
    assert gzip.decompress((tmp_path / "packed.gz").read_bytes()) == b"never closed"


def test_the_users_module_wins_over_a_loaded_one(run, write, bare_python):
    write("shlex.py", "MINE = True")
    script = write("train.py", "import torch, shlex; print(shlex.MINE)")
    assert run(Command((bare_python, script))).output(0) == "True"


def test_a_parent_that_dies_importing_shows_why(run, write, bare_python):
    running = run(Command((bare_python, write("train.py", "import lightning"))))
    assert (running.exit_codes(), running.output(0)) == ([3], "cannot load")


def test_parents_are_shared_by_rank_and_framework(run, write, bare_python):
    def parents(imports, n):
        script = write("train.py", f"import sys, {imports}; print(torch.IMPORTED_IN, 'accelerate' in sys.modules)")
        running = run(Command((bare_python, script), {}, n))
        return [running.output(rank) for rank in range(n)]

    with_framework, one, two = parents("torch, accelerate", 1), parents("torch", 1), parents("torch", 2)
    assert one[0] == two[0] != two[1]
    assert with_framework[0].endswith("True")
    assert one[0].endswith("False")


def test_parents_are_bounded_and_a_retired_one_still_serves(run, write, bare_python, monkeypatch, until, alive):
    monkeypatch.setattr("samerun._driver.launch.pool._MOST_PARENTS", 3)
    script = write("train.py", "import torch; print(torch.IMPORTED_IN)")
    with Launcher() as launcher:
        commands = [Command((bare_python, script), {"TORCH_ANY": str(index)}) for index in range(5)]
        runs = [launcher.start(c, Job(), logs=Path(script).parent / str(i)) for i, c in enumerate(commands)]
        until(lambda: all(running.done() for running in runs))
        parents = [int(running.output(0)) for running in runs]
        until(lambda: list(map(alive, parents)) == [False, False, True, True, True])
    assert not any(map(alive, parents))


def test_each_fork_starts_its_own_job_once_before_the_script(run, write, bare_python, tmp_path):
    script = write("train.py", f"import random, torch; random.seed(0); print(random.random(), {IS_WARM})")
    outputs = [run(Command((bare_python, script), {}), Job(reseed=seed)).output(0).split() for seed in (1, 2, 1)]
    assert outputs[0] == outputs[2] != outputs[1]
    assert [warm for _, warm in outputs] == ["True"] * 3


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import numpy, os", None),
        ("def broken(:", None),
        ("import os\nos.environ.setdefault('A', '1')\nimport torch", None),
        ("def main():\n import transformers", []),
        ("import os\nprint(os.environ['A'])\nfrom transformers import Trainer", ["transformers:Trainer"]),
        ("import torch.nn, os\nos.environ['A'] = '1'\nimport accelerate", ["torch.nn"]),
        ("from mine import model\nfrom torch.utils import tensorboard", ["lightning"]),
        ("\ufeffimport torch.nn\r\nimport accelerate as é\r\n", ["torch.nn", "accelerate"]),
    ],
)
def test_leading_imports(source, found, write, tmp_path):
    write("mine/model.py", "from . import layers")
    write("mine/layers.py", "import lightning, mine.model")
    targets = preloads(PythonTarget(write("train.py", source), False, ()), tmp_path, [])
    assert ([target for target in targets[1:] if "?" not in target] if targets else None) == found


def test_a_library_installed_on_pythonpath_is_preloaded_and_the_users_folder_of_that_name_is_not(write, tmp_path):
    target = PythonTarget(write("train.py", "import torch, datasets"), False, ())
    write("extra/datasets/__init__.py", "")
    assert "datasets" not in preloads(target, tmp_path, ["extra", "missing"])
    write("extra/datasets-3.6.0.dist-info/METADATA", "")
    assert "datasets" in preloads(target, tmp_path, ["extra", "missing"])


def test_real_ranks_form_a_group_with_fresh_generators(run, write):
    script = write(
        "train.py",
        f"""
        import json, os, random
        import numpy, torch
        import torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        loaded = list(torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1))
        draws = [torch.rand(2).tolist(), numpy.random.rand(), random.random()]
        print(json.dumps([{IS_WARM}, total.item(), len(loaded), torch.get_num_threads(), hash("a"), draws]))
        dist.barrier()
        """,
    )
    runs = [run(script_command([script], n), env={"OMP_NUM_THREADS": "1"}) for n in (1, 2)]
    results = [json.loads(runs[index].output(rank, 1)) for index, rank in ((0, 0), (1, 0), (1, 1))]
    assert [result[:4] for result in results] == [[True, 1, 2, 1], [True, 3, 2, 1], [True, 3, 2, 1]]
    assert results[1][4] != results[2][4]
    assert all(first != second for first, second in zip(results[0][5], results[1][5], strict=True))


@pytest.mark.thorough
def test_lightning_relaunches_a_warm_script(run, write, tmp_path):
    script = write(
        "train.py",
        f"""
        import lightning, torch
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        fabric.print("gathered", fabric.all_gather(torch.tensor({IS_WARM})).tolist())
        fabric.barrier()
        """,
    )
    assert "gathered [True, False]" in run(Command((sys.executable, script)), cwd=tmp_path).output(0)


def test_an_optional_package_beside_the_script_is_found(run, write, bare_python):
    write("optional.py", "")
    assert run(Command((bare_python, write("train.py", "import datasets; print(datasets.FOUND)")))).output(0) == "True"
