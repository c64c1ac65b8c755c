"""Tools' measurements in results, filters, exports and the SQL view."""

import io
import json

import pytest
from click.testing import CliRunner
from pyarrow import parquet
from sqlalchemy import insert, select, text

from brainsieve.cli.export import export
from brainsieve.db.tables import analyses, tool_measurements
from brainsieve.errors import BrainsieveError
from brainsieve.schema.selection import parse_measurement_condition
from tests.api.test_final_labels import read_csv
from tests.scanning import write_pictures
from tests.serving import get_problem_detail


def test_measurements_are_listed_filtered_and_exported(any_api, monkeypatch):
    api = any_api
    write_pictures(api.archive, 4)
    batch_id = api.scan()
    ids = sorted(api.ids().values())
    expected = [{"unet": {"a,b>c": -1.5, "ml": 2.5}, "synthseg": {"ml": 9}}, {"unet": {"ml": 4}}, {}, {}]
    with api.service.engine.begin() as connection:
        fingerprints = dict(connection.execute(select(*analyses.c["study_id", "fingerprint"])).all())
        rows = [
            (study_id, tool, name, value, fingerprints[study_id])
            for study_id, by_tool in zip(ids, expected, strict=True)
            for tool, values in by_tool.items()
            for name, value in values.items()
        ]
        connection.execute(insert(tool_measurements).values([*rows, (ids[2], "unet", "ml", 5, "old files")]))
        view = connection.scalars(text("SELECT measurements FROM study_results ORDER BY id")).all()
    assert [json.loads(cell) if isinstance(cell, str) else cell for cell in view] == expected
    assert [study["measurements"] for study in api.studies(order="oldest")] == expected
    assert api.read(f"/v1/studies/{ids[0]}")["measurements"] == expected[0]
    for filters in ({}, {"pseudonymise": True, "batch": batch_id}):
        assert [row["measurement_unet.ml"] for row in read_csv(api, **filters)] == ["2.5", "4", "", ""]
    table = parquet.read_table(io.BytesIO(api.get("/v1/export", params={"format": "parquet"}).content))
    assert table["measurement_synthseg.ml"].to_pylist() == [9, None, None, None]

    for conditions, indices in (
        (["unet.ml>=2.5"], [0, 1]),
        (["unet.ml > 2.5"], [1]),
        (["unet.ml<100", "synthseg.ml==9"], [0]),
        (["unet.a,b>c<-1"], [0]),
        (["other.ml>0"], []),
    ):
        listed = api.studies(measurement=conditions, order="oldest")
        assert [study["id"] for study in listed] == [ids[index] for index in indices]
        assert api.read("/v1/summary", measurement=conditions)["total"] == len(indices)
    assert "TOOL.NAME" in get_problem_detail(api.get("/v1/studies", params={"measurement": "ml"}), 422)

    monkeypatch.setattr("brainsieve.cli.export.Service", lambda: api.service)
    options = [
        "--format",
        "jsonl",
        "--out",
        "-",
        "--measurement",
        "unet.a,b>c<0",
        "--measurement",
        "unet.ml>0",
    ]
    assert json.loads(CliRunner().invoke(export, options).stdout)["measurements"] == expected[0]


@pytest.mark.parametrize("condition", ["unet.ml", "ml>3", "unet.ml>nan", "unet.ml>1e999", "unet.ml>3; --"])
def test_a_malformed_measurement_condition_is_refused(condition):
    with pytest.raises(BrainsieveError, match=r"TOOL\.NAME"):
        parse_measurement_condition(condition)
