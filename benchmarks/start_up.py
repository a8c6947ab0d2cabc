"""`import samerun` and `samerun --help`, against `import torch`."""

import subprocess
import sys
import time


def seconds_and_imports(*arguments: str) -> tuple[float, set[str]]:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True)
    return time.perf_counter() - start, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


torch_seconds, _ = seconds_and_imports("-c", "import torch")
for name, arguments in {"import samerun": ("-c", "import samerun"), "--help": ("-m", "samerun", "--help")}.items():
    seconds, imported = seconds_and_imports(*arguments)
    print(f"{name}: {seconds / torch_seconds:.2f} of `import torch`; imports torch: {'torch' in imported}")
