"""Let any worker answer /metrics for all of them, through a snapshot file for each."""

import json
from collections.abc import Iterable
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.registry import Collector


class WorkerMetrics(Collector):
    """The samples of every worker's `registry`, each with the label `worker`."""

    def __init__(self, directory: Path, worker_index: int, registry: Collector) -> None:
        self._directory = directory
        self._path = directory / f"{worker_index}.metrics"
        self._registry = registry

    def write_snapshot(self) -> None:
        families = [
            (family.name, family.documentation, family.type, [sample[:3] for sample in family.samples])
            for family in self._registry.collect()
        ]
        temporary_path = self._path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(families))
        temporary_path.replace(self._path)

    def collect(self) -> Iterable[Metric]:
        """Read this worker's samples from its snapshot too, so that no counter decreases between scrapes."""
        families: dict[str, Metric] = {}
        for path in sorted(self._directory.glob("*.metrics")):
            for name, documentation, kind, samples in json.loads(path.read_text()):
                family = families.setdefault(name, Metric(name, documentation, kind))
                for sample_name, labels, value in samples:
                    family.add_sample(sample_name, labels | {"worker": path.stem}, value)
        return families.values()
