"""Read a metric from whatever a run printed or wrote."""

from samerun._driver.trials.metrics.choice import Metric, MetricMissing, Take
from samerun._driver.trials.metrics.series import Point, Series

__all__ = ["Metric", "MetricMissing", "Point", "Series", "Take"]
