"""Runs a side once under the replay's instructions, and reads what its ranks report."""

import dataclasses
import json
import pickle
from collections.abc import Sequence
from pathlib import Path

import msgspec

from samerun._core.jobs import Job, Recording, Skim
from samerun._core.replay import Instructions, Report
from samerun._driver.launch.waiting import Watch, wait_for
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.pairing.paired_steps import step_of
from samerun._driver.pairing.plan import Unproven


@dataclasses.dataclass
class Order:
    setup: Setup
    instructions: Instructions
    job: Job = dataclasses.field(default_factory=Job)
    # The steps between the ranges are skimmed, and not trained with the weights standing still.
    skims: bool = False
    # It may end or fail wherever it likes.
    is_optional: bool = False


def run_passes(workspace: Workspace, orders: Sequence[Order], doing: str) -> list[list[Report]]:
    """For each order, the reports of its ranks."""
    watches = []
    for order in orders:
        folder = workspace.new_folder(f"replay-{order.setup.name}")
        file = folder / "instructions.pickle"
        file.write_bytes(pickle.dumps(dataclasses.replace(order.instructions, output=str(folder)), protocol=5))
        job = order.job | _skimming(workspace, order, folder) | Job(replay=str(file))
        # Under skimming, each rank has the probe's status beside the replay's.
        ranks = len(order.instructions.deals) * (1 + (job.skim is not None))
        running = workspace.start(order.setup, job, folder)
        watches.append(Watch(running, folder, folder, workspace.settings.timeout, ranks))
        if not workspace.side_by_side or order is orders[-1]:
            wait_for(watches, lambda: workspace.progress(f"replaying: {doing}", None))
    return [_reports(order, watch) for order, watch in zip(orders, watches, strict=True)]


def _skimming(workspace: Workspace, order: Order, folder: Path) -> Job:
    told, settings = order.instructions, workspace.settings
    if not order.skims or len(told.ranges) < 2:
        return Job()
    # A step that only this side has may come just before a range, or within one.
    real = [
        [step_of(start - 1, told.unpaired) + 1 if start else 0, step_of(stop, told.unpaired)]
        for start, stop in told.ranges
    ]
    skim = Skim(str(folder), 2 * settings.skim_seconds, real_steps=real)
    return Job(recording=Recording(str(folder), checking=True), skim=skim)


def _reports(order: Order, watch: Watch) -> list[Report]:
    reports = sorted(map(_read, watch.record.glob("report-*.json")), key=lambda report: report.rank)
    if obstacles := [obstacle for report in reports for obstacle in report.obstacles]:
        raise Unproven(obstacles[0])
    whole = [report for report in reports if report.ending != "crashed" or order.is_optional]
    if len({report.rank for report in whole}) < len(order.instructions.deals) and not order.is_optional:
        failed = next((index for index, code in enumerate(watch.exit_codes) if code), 0)
        lines = [line for line in watch.running.output(failed, 60).splitlines() if "Error" in line]
        how = "hung" if watch.hung else f"failed ({lines[-1].strip()[:200]})" if lines else "ended early"
        raise Unproven(f"the {order.setup.name} {how} when it was run again on the reference's weights and samples")
    return whole


def _read(file: Path) -> Report:
    # The standard library's reader, which accepts the NaN of a step that overflowed.
    return msgspec.convert(json.loads(file.read_text()), Report, str_keys=True)
