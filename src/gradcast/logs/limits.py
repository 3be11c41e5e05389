"""Size limits on the input. Input that exceeds one is more likely to be corrupt than real."""

MAX_COLUMNS = 2_000
MAX_CELL_BYTES = 100_000
MAX_CELL_VALUES = 10_000
MAX_LINE_BYTES = 16_000_000
MAX_PERIODS = 100_000
MAX_GAP_YEARS = 5  # between consecutive non-empty periods
MAX_GAP_PERIODS = 10_000  # the same limit for numbered periods
MAX_SAMPLE_WEIGHT = 1e12
MAX_IMPRESSIONS = 10**12  # of one aggregated row
MAX_EXPANDED_CELLS = 100_000_000  # that expanding aggregated rows may add to one period, after --sample
MAX_EXPANDED_ROWS = 200_000_000  # that it may add to one log

MAX_BUFFER_BYTES = 768 << 20  # of encoded rows; those beyond it are spilled to disk
