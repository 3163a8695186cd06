"""Accumulates a worker's Prometheus counters across restarts, so that they never reset."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

_Series = tuple[str, tuple[tuple[str, str], ...]]  # a sample's name and labels


@dataclass
class WorkerCounters:
    """One worker's metrics, summed over its successive processes."""

    _process: object = None
    _earlier: dict[_Series, float] = field(default_factory=dict)
    _families: dict[str, Metric] = field(default_factory=dict)

    def update(self, process: object, text: str | None) -> None:
        """Records a scrape of `process`. If it failed, `text` is None and gauges are dropped."""
        self._families = {n: f for n, f in self._families.items() if f.type != "gauge"}
        if text is None:
            return
        if process != self._process:
            self._process = process
            self._earlier = {
                (sample.name, tuple(sorted(sample.labels.items()))): sample.value
                for family in self.collect({})
                for sample in family.samples
            }
        self._families = {family.name: family for family in text_string_to_metric_families(text)}

    def collect(self, labels: dict[str, str]) -> Iterator[Metric]:
        for family in self._families.values():
            total = Metric(family.name, family.documentation, family.type)
            for name, own, value, *_ in family.samples:
                earlier = self._earlier.get((name, tuple(sorted(own.items()))), 0)
                total.add_sample(name, own | labels, earlier + value)
            yield total
