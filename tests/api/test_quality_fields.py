"""Image quality figures and reason codes are stored, shown and filtered on, for skipped studies too."""

import csv
import io
import json
from dataclasses import asdict

import click
from click.testing import CliRunner
from sqlalchemy import text

from brainsieve.cli.filters import filter_options
from brainsieve.errors import ReasonCode
from brainsieve.pipeline import stages
from brainsieve.schema.field_types import from_json
from brainsieve.schema.quality import SeriesQuality, StudyQuality
from brainsieve.schema.records import Status, Study
from brainsieve.schema.scores import Clearance, ClearanceBlocker
from tests.scanning import write_dicom


def build_quality(usable_fraction, snr, motion, defect=None):
    figures = {"usable_fraction": usable_fraction, "snr": snr, "motion": motion, "defect": defect}
    series = SeriesQuality(sequence="flair", uid="1.2.3", description="of Ada", **figures)
    return StudyQuality(
        usable_fraction=usable_fraction, min_snr=snr, max_motion=motion, series_quality=[series]
    )


CLEARANCES = {
    "good": Clearance(None, build_quality(1.0, 40.0, 0.1)),
    "moved": Clearance(
        ClearanceBlocker(Status.SKIPPED, "motion", ReasonCode.MOTION),
        build_quality(0.0, 9.0, 2.0, ReasonCode.MOTION),
    ),
    "unmeasured": Clearance(None, StudyQuality()),
}
FILTERS = [
    ({"min_usable_fraction": 0.9}, ["good"]),
    ({"max_usable_fraction": 0}, ["moved"]),
    ({"min_snr": 10}, ["good"]),
    ({"max_snr": 10}, ["moved"]),
    ({"min_motion": 1}, ["moved"]),
    ({"max_motion": 1}, ["good"]),
    ({"reason_code": "motion"}, ["moved"]),
    ({"reason_code": "noise"}, []),
]


def test_quality_is_stored_filtered_on_and_exported(any_api, monkeypatch):
    api = any_api
    for name, clearance in CLEARANCES.items():
        monkeypatch.setattr(stages, "assess_clearance", lambda *_, clearance=clearance, **__: clearance)
        api.scan(write_dicom(api.archive / name, name)[0].parent)
    for query, expected_names in FILTERS:
        assert api.names(**query) == expected_names, query

    expected = CLEARANCES["moved"].quality
    study = from_json(Study, *api.studies(status="skipped"))
    assert (study.status, study.reason_code) == (Status.SKIPPED, ReasonCode.MOTION)
    assert from_json(StudyQuality, asdict(study)) == expected
    export = api.get("/v1/export?status=skipped&pseudonymise=true").text
    [row] = csv.DictReader(io.StringIO(export))
    assert (row["reason_code"], row["max_motion"], json.loads(row["series_quality"])[0]["snr"]) == (
        "motion",
        "2",
        9,
    )
    assert "Ada" not in export and "1.2.3" not in export
    with api.service.engine.connect() as connection:
        query = text(
            "SELECT usable_fraction, min_snr, max_motion FROM study_results WHERE reason_code = 'motion'"
        )
        assert connection.execute(query).all() == [(0, 9, 2)]


def test_the_command_takes_enum_filters_by_value():
    command = click.command()(filter_options(lambda **filters: click.echo(filters["reason_code"])))
    assert (
        CliRunner().invoke(command, ["--reason-code", "signal_void", "--max-snr", "8"]).output
        == "signal_void\n"
    )
    assert CliRunner().invoke(command, ["--status", "DONE"]).exit_code == 2


def test_the_client_keeps_a_code_that_only_a_newer_server_knows():
    assert from_json(Study, {"reason_code": "new_code"}).reason_code == "new_code"
