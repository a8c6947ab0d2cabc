"""Edits to what happens to the weights, the gradients and the optimizer, and in which order."""

import ast
import itertools

from samerun._core.findings import Finding
from samerun._driver.fix.patches import names
from samerun._driver.fix.patches.source import Source
from samerun._driver.fix.patches.syntax import LOOPS, Project, Proposals, assigned, calls, mentions, name_of, scope_of

_SIMPLE = (ast.Expr, ast.Assign, ast.AnnAssign)


def unsynced_init(finding: Finding, project: Project) -> Proposals:
    assert finding.location
    for source, statement in project.leading_to(finding.location):
        is_part = getattr(scope_of(source, statement), "name", "") == "__init__"
        for model in assigned(statement)[:1] if not is_part else ():
            dist = names.module(source, "torch.distributed", statement)
            lines = [
                f"if {dist.code}.is_initialized():",
                f"\tfor weight in {model}.state_dict().values():",
                f"\t\t{dist.code}.broadcast(weight, src=0)",
            ]
            # As late as possible: after any checkpoint is loaded, and on the device that the backend needs.
            uses = [later for later in source.following(statement) if mentions(later, model)]
            loops = [later for later in uses if isinstance(later, LOOPS) and calls(later, "backward", "step")]
            places = loops[:1] or [later for later in uses if isinstance(later, LOOPS)][-1:] or uses[-1:]
            for place in places:
                yield (source.before(place, lines), *dist.edits)
            yield (source.after(statement, lines), *dist.edits)


def clip_before_sync(finding: Finding, project: Project) -> Proposals:
    assert finding.location
    source, clip = project.at(finding.location)
    if not isinstance(clip, _SIMPLE) or not calls(clip, "clip_grad_norm_", "clip_grad_value_"):
        return
    outer = next(source.ancestors(clip))
    if isinstance(outer, ast.If) and outer.body == [clip] and not outer.orelse:
        clip = outer
    if len(source.block_of(clip)) == 1:
        return
    for call in calls(scope_of(source, clip), "step", "optimizer_step"):
        if call.lineno > clip.lineno and "sched" not in ast.unparse(call.func).lower():
            step = source.statement_of(call)
            if source.following(clip)[:1] != [step]:
                removal, lines = source.cut(clip)
                yield removal, source.before(step, lines)
            return


def stale_optimizer(finding: Finding, project: Project) -> Proposals:
    assert finding.location
    for source, statement in project.leading_to(finding.location):
        owners = [call.func for call in calls(statement, "parameters", "named_parameters")]
        models = [ast.unparse(owner.value) for owner in owners if isinstance(owner, ast.Attribute)]
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call):
            given = [ast.unparse(word) for word in statement.value.args if isinstance(word, ast.Name)]
            yield from _built_last(source, statement, models or given)


def _built_last(source: Source, optimizer: ast.stmt, models: list[str]) -> Proposals:
    """Move it, and what is made from it, below the last statement that may change the model before training."""
    moving, bound = [optimizer], assigned(optimizer)
    best: tuple[ast.stmt, list[ast.stmt]] | None = None
    for later in itertools.takewhile(lambda later: not isinstance(later, ast.Return), source.following(optimizer)):
        if mentions(later, *bound):
            if mentions(later, *models) or not isinstance(later, _SIMPLE):
                break
            moving.append(later)
            bound += assigned(later)
        elif mentions(later, *models) and not isinstance(later, ast.FunctionDef | ast.ClassDef):
            best = later, list(moving)
    if best:
        removals, lines = zip(*map(source.cut, best[1]), strict=True)
        yield (*removals, source.after(best[0], list(itertools.chain(*lines))))


def unsynced_gradients(finding: Finding, project: Project) -> Proposals:
    assert finding.location
    source, statement = project.at(finding.location)
    for call in calls(statement, "module", "forward") if isinstance(statement, (*_SIMPLE, ast.Return)) else ():
        inner = call.func.value if isinstance(call.func, ast.Attribute) and name_of(call) == "forward" else call.func
        if isinstance(inner, ast.Attribute) and inner.attr == "module":
            yield (source.replace(call.func, source.code(inner.value)),)
