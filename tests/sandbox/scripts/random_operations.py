"""Do seeded random things to the folders under the working one, and print what each returned or raised."""

import errno
import os
import random
import shutil
import sys
from pathlib import Path

NAMES = ("a", "b", "c")


def pick(rng):
    parts = rng.choices(NAMES, k=rng.choice((1, 1, 1, 2, 2, 3)))
    if rng.random() < 0.1:
        parts = [rng.choice(NAMES), "..", *parts]
    return "/".join(parts)


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)
        return file.name


def inside(folder, action):
    start = os.getcwd()
    os.chdir(folder)
    try:
        return os.path.relpath(os.getcwd(), start), action()
    finally:
        os.chdir(start)


def through_descriptor(folder, name):
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.mkdir(name, dir_fd=descriptor)
        return sorted(os.listdir(descriptor))
    finally:
        os.close(descriptor)


def tree():
    found = []
    for folder, folders, files in os.walk("."):
        for path in (Path(folder, name) for name in folders + files):
            contents = path.is_file() and (path.read_text(), path.stat().st_mode)
            found.append((str(path), path.is_symlink() and os.readlink(path), path.is_dir(), contents))
    return sorted(found)


OPERATIONS = {
    "write": lambda p, q, text: write(p, "w", text),
    "append": lambda p, q, text: write(p, "a", text),
    "update": lambda p, q, text: write(p, "r+", text),
    "create": lambda p, q, text: write(p, "x", text),
    "read": lambda p, q, text: Path(p).read_text(),
    "mkdir": lambda p, q, text: os.mkdir(p),
    "makedirs": lambda p, q, text: os.makedirs(p, exist_ok=True),
    "remove": lambda p, q, text: os.remove(p),
    "rmdir": lambda p, q, text: os.rmdir(p),
    "rmtree": lambda p, q, text: shutil.rmtree(p) if ".." not in p else None,
    "rename": lambda p, q, text: os.rename(p, q),
    "replace": lambda p, q, text: str(Path(p).replace(q)),
    "copy": lambda p, q, text: shutil.copy2(p, q),
    "symlink": lambda p, q, text: os.symlink(q, p),
    "truncate": lambda p, q, text: os.truncate(p, 1),
    "chmod": lambda p, q, text: os.path.isfile(p) and os.chmod(p, 0o700),
    "touch": lambda p, q, text: Path(p).touch(),
    "list": lambda p, q, text: sorted(os.listdir(os.fsencode(p))),
    "scan": lambda p, q, text: sorted((entry.path, entry.is_symlink()) for entry in os.scandir(p)),
    "exists": lambda p, q, text: (os.path.exists(p), os.path.lexists(p), os.access(p, os.R_OK), os.path.isdir(p + "/")),
    "realpath": lambda p, q, text: os.path.relpath(os.path.realpath(p)),
    "chdir": lambda p, q, text: inside(p, lambda: (write(q, "a", text), sorted(os.listdir()))),
    "dir_fd": lambda p, q, text: through_descriptor(p, q),
}


def play(rng, names, steps):
    for step in range(steps):
        name, first, second = rng.choice(names), pick(rng), pick(rng)
        if name == "symlink":
            second = rng.choice(NAMES)
        try:
            result = OPERATIONS[name](first, second, str(step))
        except OSError as error:
            # With two paths at fault, which one the kernel names first is its own affair.
            result = "failed" if name in ("rename", "replace") else (errno.errorcode.get(error.errno), error.filename)
        print(name, first, second, result)


root = os.getcwd()
for seed in range(int(sys.argv[2])):
    os.makedirs(f"{root}/{seed}", exist_ok=True)
    os.chdir(f"{root}/{seed}")
    if sys.argv[1] == "fill":
        play(random.Random(-seed - 1), ["makedirs", "makedirs", "write", "write", "symlink"], 12)
    else:
        play(random.Random(seed), list(OPERATIONS), 60)
        print(seed, tree())
