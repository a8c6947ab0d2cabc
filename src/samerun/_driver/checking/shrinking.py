"""What a check makes of its models' sizes: a run that cannot go on, another way to shrink, and the report's part."""

import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.findings import Finding, Location, Result
from samerun._core.jobs import Shrink
from samerun._core.model_size import Built, Refusal, left_in
from samerun._driver.launch.workspace import Setup

_LIBRARIES = "a transformers, diffusers or timm configuration"
_LIMITS = (
    "A shrunk model checks the recipe. It cannot show what depends on the real weights or size: "
    "their values, overflow, running out of memory, a wrap policy that goes by size, or what only a later layer gets."
)
_WRONG_DEPTH = re.compile(r"IndexError: .*out of range|(?:Key|Attribute)Error: .*(?:layer|block)", re.IGNORECASE)
_WRONG_WIDTH = re.compile(r"(?:Runtime|Value|Assertion|Validation)Error\b.*(?:shape|size|dim|divisible|channels)")


def shrunk_in(folder: Path) -> list[Built]:
    return [model for model in _built_in(folder) if model.sizes]


def _built_in(folder: Path) -> list[Built]:
    """Each once, however many ranks built it."""
    return list({(one.name, one.source, json.dumps(one.sizes)): one for one in left_in(folder, Built)}.values())


def refused(setup: Setup, refusal: Refusal, how: Shrink | None) -> SamerunError:
    if not refusal.is_for_memory:
        advice = ""
    elif how is None:
        advice = f" With --shrink, a model from {_LIBRARIES} is built small, and no weights are downloaded."
    else:
        kept = "" if how.narrow and how.shallow else f"The script needs its model's real {_kept(how)}. "
        advice = f" {kept}--shrink can make it no smaller. Use fewer processes, or a smaller model of its family."
    return SamerunError(f"The {setup.name} ({setup.command}) cannot be checked here. {refusal.reason}{advice}")


def nothing_to_shrink(setup: Setup, folder: Path) -> SamerunError:
    names = ", ".join(dict.fromkeys(model.name for model in _built_in(folder)))
    why = (
        f"{names} is small already, or has no sizes that samerun knows"
        if names
        else f"it began to train without building a model from {_LIBRARIES}"
    )
    return SamerunError(
        f"--shrink found nothing to shrink in the {setup.name} ({setup.command}): {why}. "
        "Check it with --no-shrink, and make a large model smaller by the script's own options."
    )


def gentler(how: Shrink, output: str) -> Shrink | None:
    """For a script that failed as if it had a width or a layer's number written into it."""
    if how.narrow and how.shallow:
        if _WRONG_DEPTH.search(output):
            return Shrink(shallow=False)
        if _WRONG_WIDTH.search(output):
            return Shrink(narrow=False)
    return None


def _kept(how: Shrink) -> str:
    return "depth" if how.narrow else "width"


def hint(folder: Path) -> str | None:
    """For a side that crashed."""
    if not (models := shrunk_in(folder)):
        return None
    return (
        f"--shrink had changed {'; '.join(map(_described, models))}. If this works without --shrink, the model cannot "
        "be shrunk: the script may have its sizes written into it, or load weights or an adapter from a file."
    )


def _described(model: Built) -> str:
    sizes = (f"{name} {old} to {new}" for name, (old, new) in model.sizes.items() if _is_brief(old))
    return f"{_named(model)}: {', '.join(sizes)}"


def _is_brief(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, list) and len(value) < 8 and isinstance(value[0], int))


def _named(model: Built) -> str:
    return f"{model.name} ({model.source})" if model.source else model.name


def with_what_was_shrunk(result: Result, how: Shrink, folders: Sequence[Path]) -> Result:
    """`folders` are the reference's and the candidate's."""
    models = [model for folder in folders for model in _built_in(folder)]
    notices = [
        f"--shrink built {_described(model)}. That leaves {model.parameters:,} parameters"
        + (", made up in place of the pretrained ones." if model.source else ".")
        for model in models
        if model.sizes
    ]
    shrunk = {model.name for model in models if model.sizes}
    notices += [f"--shrink left {_named(model)} as it is." for model in models if model.name not in shrunk]
    if not (how.narrow and how.shallow):
        notices.append(f"The script failed on a smaller model, so the {_kept(how)} was kept.")
    result = dataclasses.replace(result, notices=(*dict.fromkeys([*notices, _LIMITS]), *result.notices))
    for finding in _hidden_differences(*map(shrunk_in, folders)):
        result = _with_finding(result, finding)
    return result


def _hidden_differences(theirs: list[Built], own: list[Built]) -> list[Finding]:
    """Two models of other sizes shrink to the same one, so what the scripts asked for is compared here."""
    findings = []
    for model, other in zip(_unmatched(own, theirs), _unmatched(theirs, own), strict=False):
        at = Location(model.file, model.line) if model.file else None
        if _asked(model) != _asked(other):
            names = [name for name in other.sizes | model.sizes if _asked(model).get(name) != _asked(other).get(name)]
            evidence = {"reference": _values(other, model, names), "candidate": _values(model, other, names)}
            message = f"before it was shrunk, {model.name} had other sizes than the reference's"
            fix = "build the model from the same configuration on both sides"
            findings.append(Finding("model-mismatch", message, fix, at, evidence=evidence))
        else:
            evidence = {"reference": other.source or "not pretrained", "candidate": model.source or "not pretrained"}
            message = f"{model.name} takes its weights from elsewhere than the reference's"
            fix = "name the same model and revision on both sides; under --shrink, two folders count as two models"
            findings.append(Finding("init-mismatch", message, fix, at, evidence=evidence))
    return findings


def _asked(model: Built) -> dict[str, object]:
    return {name: old for name, (old, _) in model.sizes.items()}


def _unmatched(models: list[Built], others: list[Built]) -> list[Built]:
    return [
        one for one in models if all((one.source, _asked(one)) != (other.source, _asked(other)) for other in others)
    ]


def _values(model: Built, other: Built, names: list[str]) -> str:
    return ", ".join(
        f"{name} is {model.sizes[name][0]}" if name in model.sizes else f"{name} is at most {other.sizes[name][1]}"
        for name in names
    )


def _with_finding(result: Result, finding: Finding) -> Result:
    """It takes the place of the replay's, which could only describe made-up values."""
    rows = (
        dataclasses.replace(
            row,
            status="different",
            codes=tuple(dict.fromkeys((*row.codes, finding.code))),
            masked=row.masked or row.status == "unverified",
        )
        if row.part == "parameters"
        else row
        for row in result.coverage
    )
    checks = (
        dataclasses.replace(check, status="failed", reason=finding.message) if check.name == finding.code else check
        for check in result.checks
    )
    others = (other for other in result.findings if other.code != finding.code)
    return dataclasses.replace(result, findings=(finding, *others), checks=tuple(checks), coverage=tuple(rows))
