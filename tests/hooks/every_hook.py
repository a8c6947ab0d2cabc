"""Installs every part that has hooks, imports each installed module that one is for, and prints what became of them."""

import contextlib
import importlib
import json
import pickle
import sys
from pathlib import Path

from samerun._agent import manifest, start
from samerun._agent.hooks import intercept
from samerun._core import jobs, remedies
from samerun._core.replay import Deal, Instructions

folder = Path(sys.argv[1])
without_a_loader = Deal(loops=[], untrained=[], table=[], place=0, width=1, size=1)
told = Instructions(True, str(folder), str(folder), [(0, 1)], [], [], [], [[without_a_loader]], [], [], traced_turn=0)
told.widens, told.pipelines = True, [[0]]
(folder / "instructions").write_bytes(pickle.dumps(told))
(folder / "overlay").mkdir()
start.install(
    jobs.Job(
        sandbox=jobs.Sandbox(str(folder / "overlay"), passthrough=(str(folder),)),
        stand_in=jobs.StandIn(),
        runs_eagerly=True,
        keeps_process_groups=True,
        reseed=1,
        remedies=jobs.Remedies(remedies.CURABLE),
        arithmetic="bf16",
        recording=jobs.Recording(str(folder), checking=True),
        restart=jobs.RestartWatch(str(folder), 1),
        skim=jobs.Skim(str(folder), skim_seconds=1, samples=1),
        replay=str(folder / "instructions"),
    )
)
tried = set()
# An import may bring further requests.
while modules := {target.partition(":")[0] for target in (*manifest.NEEDED, *intercept.requests)} - tried:
    for name in sorted(modules):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    tried |= modules
layers = {target: request.layer.name for target, request in intercept.requests.items()}
print(json.dumps({"layers": layers, "attached": manifest.attached(), "missing": manifest.missing()}))
