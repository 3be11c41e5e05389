"""The server's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from gradcast.features import FeatureEncoder

_BUCKETS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)  # seconds


class EndpointMetrics:
    """The requests to one path."""

    def __init__(self, prefix: str, path: str, registry: CollectorRegistry) -> None:
        self._requests = Counter(f"{prefix}_requests", f"Requests to {path}, by status.", ["status"], registry=registry)
        self._latency = Histogram(f"{prefix}_request_seconds", f"{path} latency.", buckets=_BUCKETS, registry=registry)
        self._counters: dict[int, Counter] = {}  # by status, because `labels` is slow

    def record_request(self, status: int, seconds: float) -> None:
        if status not in self._counters:
            self._counters[status] = self._requests.labels(status)
        self._counters[status].inc()
        self._latency.observe(seconds)


class _ColumnCollector(Collector):
    """Reports the counts that the served version's encoder has kept since it was loaded."""

    encoder: FeatureEncoder | None = None

    def collect(self) -> Iterator[Metric]:
        labels = ["column"]
        cells = CounterMetricFamily("gradcast_cells", "Cells encoded.", labels=labels)
        unknown = CounterMetricFamily("gradcast_unknown_cells", "Cells with an out-of-vocabulary id.", labels=labels)
        missing = CounterMetricFamily("gradcast_missing_cells", "Cells that were empty or absent.", labels=labels)
        unknown_share = GaugeMetricFamily("gradcast_unknown_share", "Unknown cells over all cells.", labels=labels)
        missing_share = GaugeMetricFamily("gradcast_missing_share", "Missing cells over all cells.", labels=labels)
        if encoder := self.encoder:
            counts_by_column = encoder.row_lookup.cell_counter.get_column_counts()
            for name in filter(counts_by_column.__contains__, encoder.columns):
                counts = counts_by_column[name]
                for family, count in zip((cells, unknown, missing), counts, strict=True):
                    family.add_metric([name], count)
                if counts.cell_count:
                    unknown_share.add_metric([name], counts.unknown_count / counts.cell_count)
                    missing_share.add_metric([name], counts.missing_count / counts.cell_count)
        yield from (cells, unknown, missing, unknown_share, missing_share)


class ServerMetrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        self.collector: Collector = registry  # what /metrics reports
        ProcessCollector(registry=registry)
        self.predict = EndpointMetrics("gradcast", "/predict", registry)
        self.rank = EndpointMetrics("gradcast_rank", "/rank", registry)
        self.rows = Counter("gradcast_rows", "Rows scored.", registry=registry)
        self.positives = Counter("gradcast_predicted_positives", "Sum of p over the rows scored.", registry=registry)
        self.version = Gauge("gradcast_model_version", "The served model version.", registry=registry)
        self.load_time = Gauge("gradcast_model_loaded_timestamp_seconds", "Time of the last load.", registry=registry)
        self.loads = Counter("gradcast_loads", "Versions loaded.", registry=registry)
        self.failed_loads = Counter("gradcast_failed_loads", "Failed reads of the model directory.", registry=registry)
        self._columns = _ColumnCollector()
        registry.register(self._columns)

    def record_predictions(self, row_count: int, probability_sum: float) -> None:
        self.rows.inc(row_count)
        self.positives.inc(probability_sum)

    def record_load(self, version: int, encoder: FeatureEncoder) -> None:
        """Call this before the version serves a request."""
        encoder.row_lookup.cell_counter.start_counting()
        self._columns.encoder = encoder
        self.version.set(version)
        self.load_time.set_to_current_time()
        self.loads.inc()
