"""The flags that override settings. None stands for a flag that was not given."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from samerun._core.jobs import Arithmetic
from samerun._driver.settings import Settings, chosen_settings


@Parameter(name="*", group=Group("Verdict", sort_key=2))
@dataclass(frozen=True)
class VerdictFlags:
    accept: Annotated[
        list[str] | None,
        Parameter(negative=(), help="Show findings with this code as notes. Repeat it, or use commas."),
    ] = None
    require_proof: Annotated[
        bool | None, Parameter(negative="--no-require-proof", help='Whether "unproven" exits 1.')
    ] = None


@Parameter(name="*", group=Group("How to run it", sort_key=1))
@dataclass(frozen=True)
class RunFlags:
    templates: Annotated[
        list[Path] | None,
        Parameter(
            name="--template",
            negative=(),
            help="Expand the placeholders in a copy of this file, which the script reads.",
        ),
    ] = None
    max_samples: Annotated[
        int | None,
        Parameter(help=f"Train each side on this many samples; 0 is no limit. Default: {Settings.max_samples}."),
    ] = None
    train_seconds: Annotated[
        float | None,
        Parameter(help=f"Or for about this long; 0 is no limit. Default: {Settings.train_seconds}."),
    ] = None
    skim_seconds: Annotated[
        float | None,
        Parameter(help=f"Then skim the rest for at most this long; 0 stops there. Default: {Settings.skim_seconds}."),
    ] = None
    max_processes: Annotated[
        int | None,
        Parameter(help="With a larger -n, run three ranks in a simulated group. Default: what this machine holds."),
    ] = None
    timeout: Annotated[
        float | None,
        Parameter(help=f"Seconds without progress before a side counts as hung. Default: {Settings.timeout}."),
    ] = None
    time_limit: Annotated[
        float | None, Parameter(help="After this many seconds, stop and report what is known. Default: no limit.")
    ] = None
    replay: Annotated[
        bool | None,
        Parameter(negative="--no-replay", help='Compare steps on equal weights and samples, which "same" needs.'),
    ] = None
    replay_steps: Annotated[
        int | None, Parameter(help=f"The fewest steps of each optimizer to replay. Default: {Settings.replay_steps}.")
    ] = None
    shrink: Annotated[
        bool | None,
        Parameter(
            negative="--no-shrink",
            help="Build transformers, diffusers and timm models narrow and shallow, and download no weights.",
        ),
    ] = None
    scratch: Annotated[Path | None, Parameter(help="The folder for temporary files.")] = None


@Parameter(name="*", group=Group("Going further", sort_key=3))
@dataclass(frozen=True)
class CheckFlags:
    fix: Annotated[bool | None, Parameter(negative="--no-fix", help="Apply the remedies, and report what remains.")] = (
        None
    )
    diff: Annotated[
        bool | None,
        Parameter(negative="--no-diff", help="Print a patch on standard output, and the report on standard error."),
    ] = None
    try_fixes: Annotated[
        bool | None,
        Parameter(negative="--no-try-fixes", help="Run the candidate once more, to see that the fixes work."),
    ] = None
    compiled: Annotated[
        bool | None,
        Parameter(negative="--no-compiled", help="Compare the steps of torch.compile with eager ones."),
    ] = None
    precision: Annotated[
        Arithmetic | None, Parameter(help="Emulate this arithmetic, and say how far the step moves.")
    ] = None
    resume_at: Annotated[
        int | None, Parameter(help="Stop the candidate at this step's checkpoint, and check how it resumes.")
    ] = None
    repro: Annotated[
        Path | None, Parameter(help="Write a small standalone script that shows a mismatch to this file.")
    ] = None
    keep: Annotated[Path | None, Parameter(help="Keep both sides' records in this folder.")] = None


def settings_from(*groups: VerdictFlags | RunFlags | CheckFlags) -> Settings:
    return Settings(**chosen_by(*groups))


def chosen_by(*groups: VerdictFlags | RunFlags | CheckFlags) -> dict[str, Any]:
    flags: dict[str, Any] = {name: value for group in groups for name, value in asdict(group).items()}
    if flags.get("accept") is not None:
        flags["accept"] = [code for listed in flags["accept"] for code in listed.replace(",", " ").split()]
    return chosen_settings(Path.cwd(), **flags)
