"""The catalog's typed records, schema evolution, compaction and integrity."""

import json
import random
import shutil
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

import tsplat
from conftest import Command
from tiny import FORMAT_1_ARCHIVE
from tsplat.catalog import compaction, queries, schema
from tsplat.catalog.records import MeasureRecord
from tsplat.errors import TsplatError
from tsplat.workspace import Workspace
from tsplat_jobs.detectors.stored import read_detector_files
from tsplat_readers.detector_format import read_detector

MEASURE = MeasureRecord(
    measure_id="m", analysis="layers", model="m", cache_id="c", target="t", version="v", n_items=1, figures={"x": 1}
)


def flip_bit(path, bit_index):
    data = bytearray(path.read_bytes())
    data[bit_index // 8] ^= 1 << bit_index % 8
    path.write_bytes(data)


@pytest.fixture
def format_1(tmp_path):
    with tarfile.open(FORMAT_1_ARCHIVE) as archive:
        archive.extractall(tmp_path)
    return Command(Workspace(tmp_path / "workspace"))


@pytest.fixture
def upgraded(format_1):
    format_1("verify", "--repair")
    return format_1


def list_files(command, table):
    return sorted(Path(command.workspace.location, "catalog", table).glob("??*.parquet"))


def test_a_misspelled_or_mistyped_value_is_refused(workspace):
    expected_files = workspace.storage.list_sizes("")
    with pytest.raises(TypeError, match="layr"):
        replace(MEASURE, layr=3)
    with pytest.raises(pa.ArrowException, match="three"):
        workspace.catalog.publish([replace(MEASURE, layer="three")])
    assert workspace.storage.list_sizes("") == expected_files


def test_a_table_gains_a_column(workspace, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class WiderRecord(MeasureRecord):
        comment: str | None = None

    for layer in range(40):
        workspace.catalog.publish([replace(MEASURE, layer=layer)])
        if layer == 32:
            workspace.catalog.compact()
    monkeypatch.setitem(schema.TABLES, MEASURE.TABLE, schema.derive_schema(WiderRecord))
    query = "SELECT count(*), count(comment) FROM measure_records"
    assert Command(workspace).query_rows(query) == [(40, 0)]
    for layer in range(40, 70):
        workspace.catalog.publish([WiderRecord(**vars(MEASURE) | {"layer": layer}, comment="new")])
    assert Command(workspace).query_rows(query) == [(70, 30)]
    workspace.catalog.compact()
    assert len(compaction.list_query_files(workspace.catalog.get_files(MEASURE.TABLE))) == 2
    assert Command(workspace).query_rows(query) == workspace.connect().sql(query).fetchall() == [(70, 30)]


def test_bundles_change_no_query_even_if_duplicated_or_corrupt(workspace):
    catalog, query = workspace.catalog, "FROM measure_records ORDER BY record_id"
    for layer in range(70):
        catalog.publish([replace(MEASURE, layer=layer)])
        if layer == 40:
            catalog.compact()
    (bundle,) = Path(workspace.location, "catalog/bundles").rglob("*.parquet")
    duplicate_path = shutil.copy(bundle, bundle.with_name(f"2{bundle.name}"))
    assert len(compaction.list_query_files(catalog.get_files(MEASURE.TABLE))) == 1 + 29
    expected = workspace.connect().sql(query).to_arrow_table()
    assert workspace.sql(query) == expected and expected["layer"].to_pylist() == list(range(70))

    flip_bit(bundle, 800)
    flip_bit(duplicate_path, 900)
    assert workspace.sql(query) == expected
    command = Command(workspace)
    command("verify", code=1)
    assert str(bundle) in command.out
    command("verify", "--repair")
    command("verify")


def test_a_statement_that_writes_does_not_affect_later_queries(upgraded):
    expected = upgraded.query_rows("SELECT count(*) FROM results")
    upgraded.workspace.sql("DELETE FROM results")
    assert upgraded.query_rows("SELECT count(*) FROM results") == expected == [(17,)]


def test_a_newer_format_is_refused_by_name(workspace):
    Path(workspace.location, "tsplat.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(TsplatError, match="format 3"):
        tsplat.open(workspace.location)


def read_through_interfaces(root, path):
    """Return the detector or the table that contains `path`, read through the public interface."""
    workspace = Workspace(root / "workspace")
    if "detectors" in path.parts:
        (run,) = queries.list_trained_runs(workspace.catalog, path.parts[-3])
        return read_detector_files(workspace.storage, run)
    if "export" in path.parts:
        return read_detector(path.parent)
    # The filter makes DuckDB use the statistics in the footer.
    return workspace.sql(f"FROM {path.parent.name} WHERE record_id IS NOT NULL AND record_id > '0' ORDER BY ALL")


def count_detected_flips(root, paths, flip_count, rng):
    """Return the number of bit flips that raise an error. Assert that the others change no result."""
    detected_count, expected = 0, {}
    for path in rng.choices(paths, k=flip_count):
        if path.parent not in expected:
            expected[path.parent] = read_through_interfaces(root, path)
        bit_index = rng.randrange(8 * path.stat().st_size)
        flip_bit(path, bit_index)
        try:
            assert read_through_interfaces(root, path) == expected[path.parent], (path, bit_index)
        except TsplatError as error:
            assert str(path) in str(error)
            detected_count += 1
        flip_bit(path, bit_index)
    return detected_count


def test_200_bit_flips_each_raise_an_error_that_names_the_file(upgraded, tmp_path):
    ((run_id,),) = upgraded.query_rows("SELECT run_id FROM runs WHERE method = 'three-stream-plus'")
    upgraded("export", run_id, tmp_path / "export")
    rng = random.Random(0)
    for pattern, flip_count in {
        "workspace/catalog/*/*.parquet": 140,
        "workspace/detectors/*/*/*": 30,
        "export/*": 30,
    }.items():
        assert count_detected_flips(tmp_path, sorted(tmp_path.glob(pattern)), flip_count, rng) == flip_count


def test_bit_flips_in_format_1_files_are_errors_or_change_nothing(format_1, tmp_path):
    paths = [
        path for table in ("evaluation_records", "run_records", "score_rows") for path in list_files(format_1, table)
    ]
    assert count_detected_flips(tmp_path, paths, 100, random.Random(0)) > 30


@pytest.mark.parametrize("table", ["split_records", "item_rows", "run_records", "evaluation_records", "score_rows"])
@pytest.mark.parametrize("corruption", ["truncated", "deleted"])
def test_repair_restores_a_file_exactly(upgraded, table, corruption):
    path = list_files(upgraded, table)[-1]
    original_bytes = path.read_bytes()
    path.unlink()
    if corruption == "truncated":
        path.write_bytes(original_bytes[:-20])
    assert str(path) in upgraded("sql", f"SELECT count(*) FROM {table}", code=1)
    if corruption == "deleted":
        with pytest.raises(TsplatError, match=path.name):
            upgraded.workspace.connect()
    assert str(path) in upgraded("verify", code=1)
    upgraded("verify", "--repair")
    assert path.read_bytes() == original_bytes


def test_status_report_and_live_views_name_a_corrupt_file(upgraded):
    live_connection = upgraded.workspace.connect()
    other_client = duckdb.connect().execute(upgraded("sql", "--print-views"))
    path = list_files(upgraded, "evaluation_records")[0]
    flip_bit(path, 8 * path.read_bytes().rindex(b"parquet-cpp"))
    for command in ("status", "report"):
        assert str(path) in upgraded(command, code=1)
    for connection in (live_connection, other_client):
        with pytest.raises(duckdb.Error, match=path.name):
            connection.sql("FROM results").fetchall()


@pytest.mark.parametrize("table", ["evaluation_records", "score_rows"])
def test_results_without_an_intact_copy_are_recomputed(format_1, table):
    query = "SELECT evaluation_id, accuracy FROM results WHERE method = 'probe' ORDER BY ALL"
    expected = format_1.query_rows(query)
    ((record_id,),) = format_1.query_rows("SELECT record_id FROM evaluations WHERE evaluation_id = ?", expected[0][0])
    path = Path(format_1.workspace.location, "catalog", table, f"{record_id}.parquet")
    path.write_bytes(path.read_bytes()[:100])
    assert str(path) in format_1("verify", code=1)
    assert "quarantine" in format_1("verify", "--repair")
    assert format_1.query_rows(query) == expected[1:]
    format_1("train-grid", "--models", "tiny", "--prompt", "bare", "--methods", "probe")
    assert format_1.query_rows(query) == expected


def test_a_dataset_without_an_intact_copy_is_not_discarded(format_1):
    path = list_files(format_1, "split_records")[0]
    path.write_bytes(b"")
    assert "ingest the dataset again" in format_1("verify", "--repair", code=1) and path.exists()
