"""Read a metric from whatever a run printed or wrote."""

from samerun.trials.metrics.choice import Metric, MetricMissing, Take
from samerun.trials.metrics.series import Point, Series

__all__ = ["Metric", "MetricMissing", "Point", "Series", "Take"]
