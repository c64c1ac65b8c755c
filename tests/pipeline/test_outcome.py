"""`decide_outcome` and the records between stages, without any image."""

import json
from dataclasses import asdict

import pytest

from brainsieve.errors import ReasonCode
from brainsieve.pipeline.outcome import decide_outcome
from brainsieve.pipeline.records import StudyOutcome
from brainsieve.schema.findings import Finding, Lesion, Prediction, Series
from brainsieve.schema.quality import SeriesQuality, StudyQuality
from brainsieve.schema.records import Status
from brainsieve.schema.scores import (
    Clearance,
    ClearanceBlocker,
    ExtractedFeatures,
    Measurements,
    Placement,
    SeriesScores,
    StoredScores,
    StudyScores,
)
from brainsieve.schema.sizes import Size, Sizes

MEASUREMENTS = Measurements(
    tumor_area_px=40,
    image_area_px=10_000,
    tumor_area_mm2=40.0,
    tumor_volume_ml=1.5,
    core_volume_ml=None,
    enhancing_volume_ml=None,
    edema_volume_ml=None,
    key_slice=3,
    lesions=[Lesion(300, 1.5, 9.0, 9.0, "left", [1.0, 2.0, 3.0], [3.0, 40.0, 50.0])],
    other_findings=[],
    series=[Series("t1")],
    sequences=["t1"],
    notes=["left out series 2: damaged"],
    caution="only T1",
)
SERIES_QUALITY = SeriesQuality(sequence="t1", uid=None, description="", snr=3.0, defect=ReasonCode.NOISE)
QUALITY = StudyQuality(usable_fraction=0.5, min_snr=3.0, series_quality=[SERIES_QUALITY])
PARTIAL = ClearanceBlocker(Status.SKIPPED, "partial coverage", ReasonCode.PARTIAL_COVERAGE)
DAMAGED = ClearanceBlocker(Status.FAILED, "damaged", ReasonCode.DAMAGED)
TUMOR = Prediction("glioma", 0.9, {"no_tumor": 0.1, "glioma": 0.9})
NO_TUMOR = Prediction("no_tumor", 0.1, {"no_tumor": 0.9, "glioma": 0.1})


def decide(prediction, blocker=None):
    other_fields = {"psnr": 35.0, "mse": 20.0, "features": {}, "method": "network", "model_checksum": "0"}
    candidate = prediction and Finding(**vars(MEASUREMENTS), **vars(prediction), **other_fields)
    return decide_outcome(candidate, Clearance(blocker, QUALITY))


def test_a_cleared_study_loses_its_candidate_and_keeps_unknown_sizes_unknown():
    finding = decide(NO_TUMOR).finding
    assert (finding.label, finding.lesions, finding.tumor_area_px) == ("no_tumor", [], 0)
    assert (finding.tumor_volume_ml, finding.core_volume_ml) == (0, None)
    assert finding.notes == [*MEASUREMENTS.notes, "only T1"]


@pytest.mark.parametrize("blocker", [PARTIAL, DAMAGED])
@pytest.mark.parametrize("prediction", [NO_TUMOR, None])
def test_a_blocker_gives_an_outcome_with_its_evidence(prediction, blocker):
    expected = StudyOutcome(blocker.status, QUALITY, None, blocker.reason, blocker.code)
    assert decide(prediction, blocker) == expected


@pytest.mark.parametrize(
    ("blocker", "added_notes"),
    [
        (None, []),
        (PARTIAL, ["partial coverage"]),
        (DAMAGED, []),
    ],
)
def test_a_tumour_is_flagged_despite_a_blocker_which_is_noted_once(blocker, added_notes):
    finding = decide(TUMOR, blocker).finding
    assert (finding.label, finding.lesions, finding.caution) == ("glioma", MEASUREMENTS.lesions, None)
    assert finding.notes == MEASUREMENTS.notes + added_notes


@pytest.mark.parametrize("blocker", [None, DAMAGED])
def test_scores_survive_a_job_payload_and_the_database(blocker):
    placement = Placement([None], None, Sizes({"flair": Size(1.5)}, Size(1.5, 0.5), "flair"))
    extracted = ExtractedFeatures(MEASUREMENTS, placement, None, 0, {"a": 4}, {"network": "AAA="}, [None])
    series = SeriesScores("flair", -1.5, False, {"a": 4}, {"network": "AAA="})
    scores = StudyScores(Clearance(blocker, QUALITY), [series], extracted, None)
    stored = StoredScores(scores, "fingerprint", False, "studies/3f/3fa9", {"mask": "mask.png"})
    assert StudyScores.from_json(json.loads(json.dumps(asdict(scores)))) == scores
    assert StoredScores.from_text(stored.to_text()) == stored
