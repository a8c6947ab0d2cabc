"""Turn a stored run into an outcome. Metrics are read anew each time, so another --metric needs no new runs."""

import dataclasses
import math
import re

from samerun._driver.launch import expand
from samerun._driver.trials import outputs
from samerun._driver.trials.folders import Record, RunFolder
from samerun._driver.trials.metrics import Metric, MetricMissing
from samerun._driver.trials.names import words
from samerun._driver.trials.outcome import Outcome

_NAN = re.compile(rb"\bnan\b", re.IGNORECASE)
_ENDING_BYTES = 2000


def read_outcome(folder: RunFolder, record: Record, seed: int, metric: Metric, stored: bool) -> Outcome:
    base = Outcome(seed, "crashed", seconds=record.seconds, stored=stored, folder=folder.path)
    if record.crash:
        return dataclasses.replace(base, detail=record.crash)
    pattern = metric.file and expand(metric.file, seed=seed)
    try:
        series, beside = metric.find(folder.log_files(), outputs.written_files(folder, pattern))
    except MetricMissing as error:
        return dataclasses.replace(base, status="no-metric", detail=str(error))
    value = metric.value(series)
    return dataclasses.replace(
        base,
        status="nan" if math.isnan(value) else "ok",
        value=None if math.isnan(value) else value,
        detail=f"`{series.name}` ended at {series.values[-1]}" if math.isnan(value) else "",
        curve=tuple(series.points),
        name=series.name,
        source=series.source,
        percent=series.percent,
        note=series.note,
        losses=tuple(other.values[-1] for other in beside if "loss" in words(other.name) and other.values),
    )


def ends_in_nan(folder: RunFolder) -> bool:
    """Scripts often leave quietly when the loss is NaN, before they evaluate."""
    for log in folder.log_files()[:1]:
        with log.open("rb") as stream:
            stream.seek(max(0, log.stat().st_size - _ENDING_BYTES))
            return bool(_NAN.search(stream.read()))
    return False
