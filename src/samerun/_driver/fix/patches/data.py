"""Edits to how samples are dealt out and counted."""

import ast

from samerun._core.findings import Finding
from samerun._driver.fix.patches import names
from samerun._driver.fix.patches.source import Edit, Source
from samerun._driver.fix.patches.syntax import (
    Project,
    Proposals,
    assigned,
    calls,
    keyword,
    loops_around,
    mentions,
    name_of,
    operand,
    scope_of,
)

_WRAPPERS = ("enumerate", "tqdm", "track", "iter", "islice", "zip")
_EVALUATION_HOOKS = ("validation_step", "test_step")


def repeated_order(finding: Finding, project: Project) -> Proposals:
    assert finding.location
    source, loop = project.at(finding.location)
    if not isinstance(loop, ast.For):
        return
    loader = _unwrapped(source, loop.iter)
    if not isinstance(loader, ast.Name | ast.Attribute):
        return
    function = scope_of(source, loop)
    parameters = [parameter.arg for parameter in function.args.args] if isinstance(function, ast.FunctionDef) else []
    if "epoch" in parameters and not loops_around(source, loop):
        yield (source.before(loop, _set_epoch(source, loader, "epoch")),)
        return
    for outer, statement in project.leading_to(finding.location):
        if statement is not loop and isinstance(function, ast.FunctionDef) and ast.unparse(loader) in parameters:
            passed = [_argument(call, parameters, ast.unparse(loader)) for call in calls(statement, function.name)]
            if not passed or not isinstance(passed[0], ast.Name | ast.Attribute):
                return
            loader = passed[0]
        for epochs in loops_around(outer, statement)[:1]:
            if counter := _counter(outer, epochs):
                yield (outer.before(statement, _set_epoch(outer, loader, counter[0])), *counter[1])
            return


def _unwrapped(source: Source, node: ast.expr) -> ast.expr:
    while True:
        values = _values(source, ast.unparse(node))
        if len(values) == 1 and name_of(values[0]) in _WRAPPERS and not mentions(values[0], ast.unparse(node)):
            node = values[0]
        if not (isinstance(node, ast.Call) and name_of(node) in _WRAPPERS and node.args):
            return node
        node = node.args[0]


def _values(source: Source, name: str) -> list[ast.expr]:
    return [node.value for node in ast.walk(source.tree) if isinstance(node, ast.Assign) and name in assigned(node)]


def _argument(call: ast.Call, parameters: list[str], name: str) -> ast.expr | None:
    position = parameters.index(name) - (parameters[0] == "self")
    return call.args[position] if position < len(call.args) else keyword(call, name)


def _counter(source: Source, epochs: ast.For | ast.While) -> tuple[str, tuple[Edit, ...]] | None:
    if not isinstance(epochs, ast.For) or not isinstance(epochs.target, ast.Name):
        return None
    if epochs.target.id != "_":
        return epochs.target.id, ()
    return None if mentions(source.tree, "epoch") else ("epoch", (source.replace(epochs.target, "epoch"),))


def _set_epoch(source: Source, loader: ast.expr, epoch: str) -> list[str]:
    """Guarded, unless the loader has this kind of sampler however the script is started."""
    built = _values(source, ast.unparse(loader))
    given = keyword(built[0], "sampler") if len(built) == 1 and isinstance(built[0], ast.Call) else None
    samplers = [] if given is None else _values(source, ast.unparse(given)) or [given]
    sampler = f"{ast.unparse(loader)}.sampler"
    if [name_of(value) for value in samplers] == ["DistributedSampler"]:
        return [f"{sampler}.set_epoch({epoch})"]
    return [f'if hasattr({sampler}, "set_epoch"):', f"\t{sampler}.set_epoch({epoch})"]


def global_batch_changed(finding: Finding, project: Project) -> Proposals:
    assert finding.location
    source, statement = project.at(finding.location)
    for call in calls(statement, "DataLoader"):
        size = call.args[1] if len(call.args) > 1 else keyword(call, "batch_size")
        if size is not None and call.lineno <= finding.location.line <= (call.end_lineno or 0):
            processes = names.processes(source, statement)
            yield (source.replace(size, f"{operand(source, size)} // {processes.code}"), *processes.edits)


def partial_evaluation(finding: Finding, project: Project) -> Proposals:
    assert finding.location
    source, statement = project.at(finding.location)
    # Predictions and labels are often gathered on a line each, and must lose the same rows.
    region = next(iter(loops_around(source, statement)), statement)
    gathers = [call.func for call in calls(region, "gather") if len(call.args) == 1 and not call.keywords]
    if edits := [source.rename_attribute(f, "gather_for_metrics") for f in gathers if isinstance(f, ast.Attribute)]:
        yield tuple(edits)
    logs = [
        other.add_keyword(call, "sync_dist=True")
        for other in project.sources()
        for call in calls(other.tree, "log", "log_dict")
        if ast.unparse(call.func).startswith("self.log")
        and getattr(scope_of(other, call), "name", "") in _EVALUATION_HOOKS
        and keyword(call, "sync_dist") is None
    ]
    if logs:
        yield tuple(logs)
