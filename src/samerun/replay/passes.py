"""Runs a side once under the replay's instructions, and reads what its ranks report."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from samerun.replay.exchange import Instructions, Report
from samerun.replay.plan import Unproven
from samerun.staging.watching import Watch, wait_for
from samerun.staging.workspace import Setup, Workspace


@dataclasses.dataclass
class Order:
    setup: Setup
    instructions: Instructions
    layers: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)


def run_passes(workspace: Workspace, orders: Sequence[Order], doing: str) -> list[list[Report]]:
    """For each order, the reports of its ranks."""
    watches = []
    for order in orders:
        folder = workspace.new_folder(f"replay-{order.setup.name}")
        file = folder / "instructions.json"
        file.write_bytes(msgspec.json.encode(dataclasses.replace(order.instructions, output=str(folder))))
        running = workspace.start(order.setup, {**order.layers, "samerun.replay.inside": {"file": str(file)}}, folder)
        watches.append(Watch(running, folder, folder, workspace.settings.timeout))
        if not workspace.side_by_side or order is orders[-1]:
            wait_for(watches, lambda: workspace.progress(f"replaying: {doing}", None))
    return [_reports(order, watch) for order, watch in zip(orders, watches, strict=True)]


def _reports(order: Order, watch: Watch) -> list[Report]:
    reports = [_read(file) for file in watch.record.glob("report-*.json")]
    obstacles = [obstacle for report in reports for obstacle in report.obstacles]
    if obstacles:
        raise Unproven(obstacles[0])
    complete = [report for report in reports if len(report.steps) == order.instructions.steps]
    if len(complete) < len(order.instructions.deals):
        failed = next((index for index, code in enumerate(watch.exit_codes) if code), 0)
        lines = [line for line in watch.running.output(failed, 60).splitlines() if "Error" in line]
        how = "hung" if watch.hung else f"failed ({lines[-1].strip()[:200]})" if lines else "ended early"
        raise Unproven(f"the {order.setup.name} {how} when it was run again on the reference's weights and samples")
    return sorted(complete, key=lambda report: report.rank)


def _read(file: Path) -> Report:
    # The standard library's reader, which accepts the NaN of a step that overflowed.
    return msgspec.convert(json.loads(file.read_text()), Report, str_keys=True)
