"""What a trial runs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from samerun._core.jobs import Job
from samerun._core.launch.python_target import python_target
from samerun._driver.launch import Command
from samerun._driver.launch.placeholders import expand_template
from samerun._driver.text import count

# With seeds 1, 2, 3, `seed + rank` or `seed + epoch` would give one trial the noise of the next. A prime
# also steps clear of `seed + 1000 * epoch`.
_SEED_STRIDE = 10_007
_PROCESSES = re.compile(r"--nproc[-_]per[-_]node[= ](\d+)\b")
_FIXED_PORT = re.compile(r"--(?:master[-_]port|rdzv[-_]endpoint)[= ]\S*[1-9]")


def trial_seeds(count: int) -> list[int]:
    """The seeds of a study. A longer study starts with those of a shorter one."""
    return [_SEED_STRIDE * trial for trial in range(1, count + 1)]


@dataclass(frozen=True)
class Setup:
    """A command, and the job to install in its processes.

    `command` may be a function of the seed, such as `lambda seed: parse_command(text, seed=seed)`. If neither it
    nor a template depends on the seed, or `reseed` is set, the script's own seeds are moved from inside instead.
    Runs are stored under `name`, so give a setup the same name wherever its runs should be shared.
    """

    name: str
    command: Command | Callable[[int], Command]
    job: Job = field(default_factory=Job, hash=False)
    reseed: bool = False
    templates: tuple[Path, ...] = ()

    def at(self, seed: int) -> Command:
        return self.command if isinstance(self.command, Command) else self.command(seed)

    def configuration(self, seed: int) -> dict[str, bytes]:
        """By absolute path, what a run reads in place of each template."""
        command = self.at(seed)
        n = command.processes or command.n
        return {str(path.resolve()): expand_template(path, n=n, seed=seed) for path in self.templates}

    @property
    def is_reseeded(self) -> bool:
        first, second = ((self.at(seed), self.configuration(seed)) for seed in trial_seeds(2))
        return self.reseed or first == second

    @property
    def processes(self) -> int | None:
        """How many processes a run keeps busy. None if that, or whether two runs would collide, is not known."""
        command = self.at(_SEED_STRIDE)
        text = " ".join(command.argv)
        if command.processes is not None:
            return command.processes
        target = python_target(command.argv)
        if Path(command.argv[0]).name == "torchrun" or (target and target.name.startswith("torch.distributed.")):
            asked = _PROCESSES.search(text)
            return int(asked[1]) if asked and not _FIXED_PORT.search(text) else None
        return 1 if target and not target.name.startswith("accelerate.") else None

    def __str__(self) -> str:
        seed = 10**12 + _SEED_STRIDE
        command = self.at(seed)
        ranks = f" ({count(command.processes, 'process')})" if command.processes else ""
        return str(command).replace(str(seed), "{seed}") + ranks
