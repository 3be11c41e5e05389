"""An error on the background writer thread reaches the caller."""

import polars as pl
import pyarrow.parquet as pq
import pytest

from gradcast.logs.writer import write_tables


@pytest.mark.parametrize("table_count", [1, 3])
@pytest.mark.parametrize(
    ("name", "owner", "method"), [("t.csv", pl.DataFrame, "write_csv"), ("t.parquet", pq.ParquetWriter, "write_table")]
)
def test_failed_write_leaves_no_file(name, owner, method, table_count, tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(owner, method, raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_tables([pl.DataFrame({"a": [1]})] * table_count, tmp_path / name)
    assert not list(tmp_path.iterdir())
