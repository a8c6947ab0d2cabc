"""Faults that libraries shipped, each checked on its last faulty release and on its first repaired one.

The faults and their scripts are in released/. Releases are installed into --cache, and the environment is left alone.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tomllib
from common import ENV

from samerun._driver.launch.ranks import Port, rank_environments

SCRIPTS = Path(__file__).with_name("released")
CATALOGUE = tomllib.loads((SCRIPTS / "faults.toml").read_text())
OFFLINE = {**ENV, "HF_HUB_OFFLINE": "1"}
# Between plain runs, rounding moves the final weights by less, and each fault by more.
ROUNDING = 1e-4


@dataclass
class Fault:
    name: str
    package: str
    faulty: str
    repaired: str
    script: str
    codes: Sequence[str]
    also: Sequence[str] = ()
    beside: Sequence[str] = ()
    micro_batches: int | None = None
    processes: int = 1
    resume_at: int | None = None
    later: str | None = None

    def arguments(self, is_candidate: bool) -> list[str]:
        split = ["--micro-batches", str(self.micro_batches)] if self.micro_batches and is_candidate else []
        return [*self.script.split(), *split]

    def path(self, version: str, cache: Path) -> str:
        others = [requirement for group in self.beside for requirement in CATALOGUE["needs"][group]]
        return ":".join(str(installed(one, cache)) for one in [f"{self.package}=={version}", *others])


def installed(requirement: str, cache: Path) -> Path:
    """Without what it depends on, which would bring a second torch."""
    folder = cache / requirement.replace("==", "-")
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as partial:
            flags = ["--quiet", "--disable-pip-version-check", "--no-deps", "--no-compile", "--no-build-isolation"]
            pip = [sys.executable, "-m", "pip", "install", *flags, "--target", f"{partial}/new", requirement]
            if subprocess.run(pip).returncode:
                sys.exit(f"could not install {requirement}")
            # Another run may have been quicker.
            if not folder.exists():
                Path(partial, "new").rename(folder)
    return folder


@contextmanager
def copy_of_the_scripts() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield shutil.copytree(SCRIPTS, Path(folder, "project"))


def output_of(arguments: list[str], folder: Path, ranks: Sequence[Mapping[str, str]]) -> str:
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, *arguments]
        for process in [subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log) for env in ranks]:
            process.wait()
        log.seek(0)
        return log.read()


def plain_gap(fault: Fault, version: str, cache: Path) -> float:
    """How far apart the sides' final weights are without samerun, relative to their size."""
    import torch

    weights = []
    with copy_of_the_scripts() as folder:
        # In one folder, so that a candidate that resumes finds the reference's checkpoint.
        for release, is_candidate in ((fault.later or version, False), (version, True)):
            variables = {**OFFLINE, "PYTHONPATH": fault.path(release, cache)}
            port, is_several = Port(), is_candidate and fault.processes > 1
            ranks = rank_environments(fault.processes, port, variables) if is_several else [variables]
            output = output_of(fault.arguments(is_candidate), folder, ranks)
            port.release()
            saved = folder / "weights.pt"
            if not saved.exists():
                sys.exit(f"{fault.script} fails on {fault.package} {release}:\n{output}")
            weights.append(torch.cat([tensor.flatten() for _, tensor in sorted(torch.load(saved).items())]))
            saved.unlink()
    return float(torch.dist(*weights) / weights[0].norm())


def sides(fault: Fault, cache: Path) -> list[str]:
    if fault.resume_at:
        return ["-n", "1", "--resume-at", str(fault.resume_at), *fault.arguments(True)]
    if fault.processes > 1:
        return ["-n", str(fault.processes), *fault.arguments(True)]
    later = [f"PYTHONPATH={fault.path(fault.later, cache)}"] if fault.later else []
    reference, candidate = [*later, sys.executable, *fault.arguments(False)], [sys.executable, *fault.arguments(True)]
    return ["--reference", shlex.join(reference), "--candidate", shlex.join(candidate)]


def check(fault: Fault, version: str, cache: Path) -> tuple[dict, str]:
    with copy_of_the_scripts() as folder:
        command = ["-m", "samerun", "check", "--json", "result.json", *sides(fault, cache)]
        output = output_of(command, folder, [{**OFFLINE, "PYTHONPATH": fault.path(version, cache)}])
        result = folder / "result.json"
        return json.loads(result.read_text()) if result.exists() else {"verdict": "no answer", "findings": []}, output


def shortcomings(fault: Fault, alarms: list[dict]) -> list[str]:
    """A fault is named by its code, with a fix and the release, and with no code that is untrue of it."""
    hits = [finding for finding in alarms if finding["code"] in fault.codes]
    strays = {finding["code"] for finding in alarms} - {*fault.codes, *fault.also}
    problems = [f"stray {code}" for code in sorted(strays)]
    if not hits:
        return [f"no {' or '.join(fault.codes)}", *problems]
    if not all(finding.get("fix") for finding in hits):
        problems.append("no fix")
    if f"{fault.package} {fault.faulty}" not in json.dumps(hits):
        problems.append("the release is not named")
    return problems


def run_checks(faults: list[Fault], cache: Path, verbose: bool) -> bool:
    named = proved = accused = 0
    for fault in faults:
        for version in (fault.faulty, fault.repaired):
            result, output = check(fault, version, cache)
            alarms = [finding for finding in result["findings"] if finding["severity"] != "note"]
            told = " ".join([result["verdict"], *sorted({finding["code"] for finding in alarms})])
            if version == fault.faulty:
                problems = shortcomings(fault, alarms)
                named += not problems
                told += f" ({'; '.join(problems) or 'named'})"
            else:
                proved += result["verdict"] == "same"
                accused += bool(alarms)
            print(output * verbose, end="")
            print(f"{fault.name:24} {f'{fault.package} {version}':30} {told}", flush=True)
    print(f"of {len(faults)} faults, {named} named; of their repaired releases, {proved} proved and {accused} accused")
    return named == proved == len(faults)


def run_plainly(faults: list[Fault], cache: Path) -> bool:
    shown = 0
    for fault in faults:
        faulty, repaired = (plain_gap(fault, version, cache) for version in (fault.faulty, fault.repaired))
        shown += repaired < ROUNDING < faulty
        print(f"{fault.name:24} {faulty:.1e} on {fault.faulty}, {repaired:.1e} on {fault.repaired}", flush=True)
    print(f"of {len(faults)} faults, {shown} change the weights on the faulty release alone")
    return shown == len(faults)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these faults")
    parser.add_argument("--plain", action="store_true", help="compare the sides' final weights, without samerun")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/samerun-benchmarks")
    parser.add_argument("-v", "--verbose", action="store_true", help="show each report")
    options, known = parser.parse_args(), CATALOGUE["faults"]
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no fault is called {unknown[0]}; there are {', '.join(known)}")
    faults, cache = [Fault(name, **known[name]) for name in options.names or known], options.cache.resolve()
    return int(not (run_plainly(faults, cache) if options.plain else run_checks(faults, cache, options.verbose)))


if __name__ == "__main__":
    sys.exit(main())
