"""Programs that change things on other machines, where no overlay reaches. Each gets a gate in front of it on PATH."""

import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from samerun._agent.sandbox import trust

_ALWAYS = ("",)
# Also behind switches that are joined to them, as in -sSX.
_CURL_SENDING = tuple(f"-{'[#0-6BfgGiIjJkLlMnNOpqRsSvVZa]' * joined}[XdFT]" for joined in range(8))
# Each with the beginnings of the arguments that are refused.
_REFUSED = {
    **dict.fromkeys(("aws", "az", "azcopy", "gcloud", "gsutil", "rclone", "s3cmd", "s5cmd", "scp", "sftp"), _ALWAYS),
    **dict.fromkeys(("docker", "kubectl", "mail", "mysql", "psql", "sbatch", "scancel", "sendmail"), _ALWAYS),
    "curl": (*_CURL_SENDING, "--request", "--data", "--json", "--form", "--upload-file"),
    "git": ("push",),
    "rsync": ("*:",),
    "scontrol": ("hold", "requeue", "suspend", "update"),
    "wget": ("--method", "--post-"),
}
_GATE = """#!/bin/sh
for word in "$@" ""; do
    case $word in {patterns}) echo {refusal} >&2; exit 126;; esac
done
exec {program} "$@"
"""


def gated(folder: Path, env: Mapping[str, str]) -> dict[str, str]:
    """The variable that makes every process of the run, a shell too, find the gates first."""
    path = env.get("PATH", os.defpath)
    folder.mkdir(exist_ok=True)
    for name in _REFUSED.keys() - trust.trusted(env):
        if program := shutil.which(name, path=path):
            gate = _GATE.format(
                patterns="|".join(f"{start}*" for start in _REFUSED[name]),
                refusal=shlex.quote(trust.remote_refusal(f"this call of {name}", name)),
                program=shlex.quote(str(Path(program).absolute())),
            )
            (folder / name).write_bytes(os.fsencode(gate))
            (folder / name).chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{path}"}
