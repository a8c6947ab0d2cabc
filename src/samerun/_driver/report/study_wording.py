"""The sentences of a study's report, shared by all its formats."""

import math
from collections.abc import Iterator

from samerun._driver.text import count
from samerun._driver.trials.judge import SIDES
from samerun._driver.trials.outcome import Outcome
from samerun._driver.trials.statistics import ENOUGH_SEEDS
from samerun._driver.trials.study import Study

_STATUSES = {"crashed": "crashed", "nan": "NaN", "no-metric": "no metric"}
_FAILURES_SHOWN = 5


def conclusion(study: Study) -> str:
    result, metric = study.judgement, f"`{study.metric}`"
    seeds = f"after {count(result.runs, 'seed')} per side"
    if result.reason == "gap":
        way = "higher" if result.gap > 0 else "lower"
        return f"the candidate's {metric} is {amount(study, abs(result.gap))} {way} than the reference's, {seeds}"
    if result.reason == "failures":
        first, second = failures(study)
        return f"{first} of the reference's {result.runs} runs failed and {second} of the candidate's, beyond chance"
    if result.reason == "within-margin":
        return f"the two sides' mean {metric} is within {amount(study, result.margin or 0)} of each other, {seeds}"
    if result.reason == "uneven-failures":
        return "the runs that finished agree within the margin, but one side failed more often than the other"
    if result.reason == "seed-has-no-effect":
        return f"the seed changes nothing: each side gave the same {metric} every time, so each has in effect run once"
    if result.runs_needed:
        return f"no answer yet {seeds}. If the gap and spread hold, it takes about {result.runs_needed} more"
    return f"no answer {seeds}, and they give no estimate of how many more it would take"


def facts(study: Study) -> list[tuple[str, str]]:
    return list(_facts(study))


def table(study: Study) -> list[list[str]]:
    """A heading, a row for each seed, and the means of the seeds that both sides finished."""
    rows = [["seed", *SIDES, "gap"]]
    whole = []
    for first, second in study.pairs:
        seed = str(first.seed) if first.seed == second.seed else f"{first.seed}, {second.seed}"
        gap = ""
        if first.value is not None and second.value is not None:
            whole.append((first.value, second.value))
            gap = _rounded(_difference(first.value, second.value), "+")
        rows.append([seed, _cell(first), _cell(second), gap])
    if whole:
        means = [math.fsum(values) / len(whole) for values in zip(*whole, strict=True)]
        rows.append(["mean", *(f"{mean:.6g}" for mean in means), _rounded(_difference(*means), "+")])
    return rows


def failures(study: Study) -> tuple[int, int]:
    first, second = (sum(pair[side].status != "ok" for pair in study.pairs) for side in (0, 1))
    return first, second


def amount(study: Study, value: float, sign: str = "") -> str:
    is_percent = any(run.percent for pair in study.pairs for run in pair)
    return f"{_rounded(value, sign)}{' points' * is_percent}"


def _rounded(value: float, sign: str) -> str:
    return f"{value:{sign}.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:{sign}.4g}"


def _difference(first: float, second: float) -> float:
    return 0.0 if math.isclose(first, second, rel_tol=1e-12) else second - first


def _cell(run: Outcome) -> str:
    return _STATUSES[run.status] if run.value is None else f"{run.value:.6g}"


def _facts(study: Study) -> Iterator[tuple[str, str]]:
    result = study.judgement
    runs = [(side, run) for pair in study.pairs for side, run in zip(SIDES, pair, strict=True)]
    if source := next((run.source for _, run in runs if run.source), None):
        yield "metric", f"`{study.metric}`, from {source}"
    low, high = result.interval
    if math.isfinite(low):
        yield (
            "gap",
            f"{amount(study, result.gap, '+')}, with a 95% interval of {_rounded(low, '+')} to {_rounded(high, '+')}",
        )
    if result.margin is not None:
        yield "margin", _margin(study, result.margin)
    elif result.reason == "too-few-runs":
        yield "margin", 'none, so the answer cannot be "equivalent". Give the largest gap you would accept as --margin.'
    if result.missable_rate is not None:
        yield (
            "caution",
            f"{count(result.compared, 'run')} can miss a collapse that strikes up to {result.missable_rate:.0%} "
            "of one side's runs.",
        )
    if result.unseeded:
        yield "seed", _unseeded(study)
    if failed := [(side, run) for side, run in runs if run.status != "ok"]:
        first, second = failures(study)
        yield (
            "failed",
            f"{first} of the reference's runs and {second} of the candidate's. The gap leaves their seeds out.",
        )
    for side, run in failed[:_FAILURES_SHOWN]:
        how, _, output = run.detail.partition("\n")
        where = f" (see {run.folder})" if run.folder else ""
        last_line = output.rpartition("\n")[2].strip()[:200]
        yield "failed", " ".join(filter(None, [f"{side}, seed {run.seed}: {how}", last_line])) + where
    yield from (("note", note) for note in study.notes)
    if folder := next((run.folder for _, run in runs if run.folder), None):
        stored = sum(run.stored for _, run in runs)
        more = " A higher --max-runs goes on from them." * (result.reason == "too-few-runs")
        yield "runs", f"{len(runs) - stored} made now and {stored} reused, in {folder.parents[1]}.{more}"


def _margin(study: Study, margin: float) -> str:
    result, text = study.judgement, amount(study, margin)
    low, high = result.interval
    if -margin < low and high < margin:
        if result.compared < ENOUGH_SEEDS:
            return f'{text}. The interval is inside it, but "equivalent" needs {ENOUGH_SEEDS} seeds.'
        return f"{text}. The gap is real, but smaller than that." if low > 0 or high < 0 else text
    if result.reason == "gap" and -margin < high and low < margin:
        return f"{text}. The gap is real, and could still be smaller than that."
    return text


def _unseeded(study: Study) -> str:
    unseeded = study.judgement.unseeded
    if study.from_table:
        advice = "Check that the seed reached the training, and that the metric is not at its ceiling."
    elif set(unseeded) & set(study.reseeded):
        advice = "Moving the seeds of torch, numpy and random did not reach it: pass {seed} to its own seed option."
    else:
        advice = "Check that {seed} reaches the training. If it only names a file, add --reseed."
    if len(unseeded) == 2:
        return advice
    return f"the {unseeded[0]} gave the same result for every seed, so it counts as a single run. {advice}"
