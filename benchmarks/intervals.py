"""Measure the coverage of `paired`'s 95% interval on AR(1) series, beside that of a plain t-test.

python -m benchmarks.intervals
"""

import numpy as np
from scipy import signal, stats

from gradcast.evaluation.statistics import paired

SERIES_COUNT = 4000
CORRELATIONS = (0, 0.3, 0.6, 0.8)
BURN_IN = 50


def main():
    rng = np.random.default_rng(0)
    print("| Periods |", " | ".join(f"Correlation {rho}" for rho in CORRELATIONS), "|")
    print("|---" * (1 + len(CORRELATIONS)) + "|")
    for period_count in (8, 14, 72, 305):
        cells = []
        for rho in CORRELATIONS:
            noise = rng.normal(size=(SERIES_COUNT, period_count + BURN_IN))
            samples = signal.lfilter([1], [1, -rho], noise)[:, BURN_IN:]
            coverage = np.mean([not paired(series, np.zeros(period_count)).significant for series in samples])
            t_test_coverage = np.mean(stats.ttest_1samp(samples, 0, axis=1).pvalue >= 0.05)
            cells.append(f"{coverage:.0%} ({t_test_coverage:.0%})")
        print(f"| {period_count} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
