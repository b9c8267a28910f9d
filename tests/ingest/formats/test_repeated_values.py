"""Arrow and Parquet store a repeated value once. It is unpacked a batch at a time, however many rows have it."""

import io

import pyarrow as pa
import pytest
from pyarrow import compute, parquet

from rollhouse.ingest.batch import BATCH_BYTES
from rollhouse.ingest.formats import arrow

LONG, ROWS = "x" * (1 << 20), 40
REPEATED = pa.DictionaryArray.from_arrays(pa.array([1] * ROWS, pa.int32()), pa.array(["", LONG]))


@pytest.mark.parametrize(
    "values",
    [
        REPEATED,
        compute.run_end_encode(pa.array([LONG] * ROWS)),
        pa.StructArray.from_arrays([REPEATED], ["a"]),
        pa.ListArray.from_arrays(list(range(ROWS + 1)), REPEATED),
    ],
    ids=["dictionary", "runs", "struct", "list"],
)
def test_a_repeated_value_counts_for_each_row(values):
    assert 1 < arrow.rows_at_once(pa.record_batch({"s": values})) <= BATCH_BYTES // len(LONG)


@pytest.mark.embedded
def test_parquet_is_read_in_batches_of_its_unpacked_size(deploy, monkeypatch):
    house, read = deploy("CREATE TABLE t (s String) ENGINE = MergeTree ORDER BY tuple()"), []
    parquet.write_table(pa.table({"s": [LONG[: 1 << 18]] * 200}), file := io.BytesIO())
    measure = arrow.rows_at_once
    monkeypatch.setattr(arrow, "rows_at_once", lambda batch: read.append(batch.nbytes) or measure(batch))
    assert house.load("t", io.BytesIO(file.getvalue())).stored == 200
    assert 0 < max(read) <= BATCH_BYTES
