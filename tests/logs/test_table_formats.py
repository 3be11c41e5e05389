"""Delta tables are read through their transaction log, and other table formats are refused."""

import json
import struct
import sys
import uuid
import zlib
from datetime import date

import polars as pl
import pytest

from tests.logs.log_fixtures import get_error_message, open_log, read_column, read_periods, write_text

deltalake = pytest.importorskip("deltalake")
TABLE = pl.DataFrame(
    {
        "time": [date(2024, 3, day) for day in (1, 1, 2, 2)],
        "click": 1,
        "user": ["a", "b", "c", "d"],
        "site": ["x y/%z", "x y/%z", None, "w"],
    }
)


def append_commit(table_directory, *actions):
    write_text(table_directory / f"_delta_log/{1:020}.json", "\n".join(map(json.dumps, actions)))


def read_action(table_directory, name):
    lines = (table_directory / f"_delta_log/{0:020}.json").read_text().splitlines()
    return next(action[name] for action in map(json.loads, lines) if name in action)


@pytest.mark.parametrize("partition_by", [None, ["time", "site"]])
def test_deleted_rows_are_not_read(partition_by, tmp_path):
    root = tmp_path / "table"
    deltalake.write_deltalake(root, TABLE.to_arrow(), partition_by=partition_by)
    deltalake.DeltaTable(root).delete("user = 'b'")
    deltalake.DeltaTable(root).create_checkpoint()
    files = sorted(root.glob("**/part-*.parquet"))
    for data in (root, tmp_path, str(root / "**/*.parquet"), files, f"{root.as_uri()}/"):
        rows = zip(read_column(data, "user"), read_column(data, "site"), strict=True)
        assert dict(rows) == {"a": "x y/%z", "c": None, "d": "w"}
        assert open_log(data).row_count == 3
    if partition_by:
        assert read_column(root / "time=2024-03-01", "user") == ["a"]
        assert [len(period) for period in read_periods(root, time=None)] == [1, 2]


def test_deletion_vector_is_applied(tmp_path):
    deltalake.write_deltalake(tmp_path, TABLE.to_arrow())
    # A magic number, then a 64-bit Roaring bitmap with one array container, which holds the row index 1.
    bitmap = struct.pack("<iqiiiHHiH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 1)
    path = tmp_path / f"deletion_vector_{uuid.UUID(int=1)}.bin"
    path.write_bytes(b"\1" + struct.pack(">i", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap)))
    vector = {"storageType": "p", "pathOrInlineDv": path.as_uri(), "offset": 1, "sizeInBytes": len(bitmap)}
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    added = read_action(tmp_path, "add")
    append_commit(
        tmp_path,
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features},
        {"remove": {"path": added["path"], "dataChange": True}},
        {"add": added | {"deletionVector": vector | {"cardinality": 1}}},
    )
    assert read_column(tmp_path, "user") == ["a", "c", "d"]


def test_column_mapping_is_refused(tmp_path):
    deltalake.write_deltalake(tmp_path, TABLE.to_arrow())
    metadata = read_action(tmp_path, "metaData")
    schema = json.loads(metadata["schemaString"])
    for index, field in enumerate(schema["fields"], 1):
        field["metadata"] = {"delta.columnMapping.id": index, "delta.columnMapping.physicalName": field["name"]}
    metadata |= {"schemaString": json.dumps(schema), "configuration": {"delta.columnMapping.mode": "name"}}
    append_commit(tmp_path, {"protocol": {"minReaderVersion": 2, "minWriterVersion": 5}}, {"metaData": metadata})
    assert "column mapping" in get_error_message(tmp_path)


def test_error_names_the_missing_extra(tmp_path, monkeypatch):
    deltalake.write_deltalake(tmp_path, TABLE.to_arrow())
    monkeypatch.setitem(sys.modules, "deltalake", None)
    assert "[delta]" in get_error_message(tmp_path)


@pytest.mark.parametrize(
    ("name", "marker"), [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")]
)
def test_other_table_formats_are_refused(name, marker, tmp_path):
    write_text(tmp_path / marker, "{}")
    TABLE.write_parquet(tmp_path / f"data/00000-0-{uuid.UUID(int=1)}.parquet", mkdir=True)
    for data in (tmp_path, tmp_path / "data", str(tmp_path / "data/*.parquet")):
        assert f"this {name} table" in get_error_message(data)
