"""Only brain with usable signal counts toward an all-clear."""

import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.ndimage import binary_dilation, binary_fill_holes

import brainsieve
from brainsieve.anatomy.quality import measure_quality
from brainsieve.demo.heads import make_head
from brainsieve.errors import ReasonCode, Skipped
from brainsieve.imaging.cropping import HeadCrop
from brainsieve.imaging.score_maps import ScoreMap
from brainsieve.imaging.volume import transform_points
from brainsieve.ingest import Study
from brainsieve.methods import load_method
from brainsieve.models import load_model
from brainsieve.pipeline import clearance, series_segmentation, stages
from brainsieve.pipeline.preprocessing import preprocess_series
from tests import artefacts

LEFT_MNI, RIGHT_MNI, SCALP_MNI = (-38, -10, 30), (38, -40, 20), (66, -40, 20)


@cache
def preprocess_head(sequence="flair", tumor=None):
    volume, _ = make_head(6, sequence=sequence, tumor=tumor)
    return next(preprocess_series(Study.of([volume]), brain_only=True))


def apply_artefact(function, *arguments, head=None):
    volume = (head or preprocess_head()).crop.volume
    return replace(volume, voxels=function(volume.voxels, *arguments, np.random.default_rng(0)))


def paint_void(centre_mni, radius_mm, sequence="flair", seed=0, **options):
    head = preprocess_head(sequence)
    volume = head.crop.volume
    centre = np.linalg.solve(head.pose.to_atlas @ volume.affine, [*centre_mni, 1])
    rng = np.random.default_rng(seed)
    voxels = artefacts.add_void(volume.voxels, volume.spacing, centre, [radius_mm] * 3, rng, **options)
    return replace(volume, voxels=voxels)


def measure(volume):
    return measure_quality(HeadCrop.from_volume(volume), preprocess_head().pose)


def analyse(*volumes):
    return stages.run_stages(Study.of(volumes), load_model())[0]


@pytest.fixture
def report_lesions(monkeypatch):
    """Make the method find exactly the cubes of 15 mm around the given MNI points that have any signal."""
    method = load_method(load_model())
    segment = method.segment

    def set_centres(*centres_mni, is_flagged=True):
        def segment_with_lesions(crop, *arguments):
            outline, volume = segment(preprocess_head().crop, *arguments), crop.volume
            mask, half_size = np.zeros(volume.voxels.shape, bool), (7.5 / volume.spacing).astype(int)
            to_voxels = np.linalg.inv(preprocess_head().pose.to_atlas @ volume.affine)
            for centre in np.rint(transform_points(np.reshape(centres_mni, (-1, 3)), to_voxels)).astype(int):
                if volume.voxels[*centre] > crop.black:
                    mask[*map(slice, (centre - half_size).clip(0), centre + half_size + 1, strict=True)] = (
                        True
                    )
            if not mask.any():
                return outline
            if not is_flagged:
                score = load_model().manifest["calibration"]["volume"][0] - 0.01  # just below even odds
                evidence = {**outline.evidence, "tumor_score": score}
                return replace(outline, candidate=ScoreMap.from_mask(mask), log_odds=-0.01, evidence=evidence)
            evidence = {**outline.evidence, "tumor_score": 8.0}
            return replace(outline, tumor=ScoreMap.from_mask(mask), flagged=True, evidence=evidence)

        monkeypatch.setattr(method, "segment", segment_with_lesions)

    return set_centres


@pytest.mark.parametrize("sequence", ["t1", "t1c", "t2", "flair"])
def test_a_clean_head_has_no_defect_and_no_void(sequence):
    quality = measure(preprocess_head(sequence).crop.volume)
    assert quality.snr > 20 and quality.motion < 0.5
    assert quality.defect is quality.void is None


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize(
    ("function", "mild", "severe"),
    [(artefacts.add_tremor, 0.1, 2), (artefacts.add_shot_motion, 0.1, 2), (artefacts.add_ghosts, 0.02, 0.4)],
)
def test_severe_motion_along_either_axis_is_a_defect(function, mild, severe, axis):
    assert measure(apply_artefact(function, mild, axis)).defect is None
    assert measure(apply_artefact(function, severe, axis)).defect.code == ReasonCode.MOTION


def test_ghosts_are_found_where_the_head_fills_the_phase_encoding_axis():
    crop = preprocess_head().crop
    first_row, last_row = np.percentile(crop.outline[:, 0], (0, 100)).astype(int)
    for volume, expected_code in (
        (crop.volume, None),
        (apply_artefact(artefacts.add_tremor, 1.5, 1), ReasonCode.MOTION),
    ):
        voxels = np.zeros(volume.voxels.shape, np.float32)
        voxels[:, first_row : last_row + 1] = volume.voxels[:, first_row : last_row + 1]
        defect = measure(replace(volume, voxels=voxels)).defect
        assert (defect and defect.code) == expected_code


@pytest.mark.parametrize("axis", [1, 2, None])
def test_severe_blur_is_a_defect(axis):
    volume = preprocess_head().crop.volume
    mild, severe = (
        replace(volume, voxels=artefacts.add_blur(volume.voxels, sigma, axis)) for sigma in (1, 4)
    )
    assert (measure(mild).defect, measure(severe).defect.code) == (None, ReasonCode.MOTION)


def test_the_snr_follows_the_noise():
    mild, severe = (measure(apply_artefact(artefacts.add_noise, sigma)) for sigma in (0.13, 0.39))
    assert mild.snr / severe.snr == pytest.approx(3, rel=0.25)
    assert (mild.defect, severe.defect.code) == (None, ReasonCode.NOISE)


@pytest.mark.parametrize("seed", range(8))
def test_a_void_of_any_shape_and_noise_is_located(seed):
    rng = np.random.default_rng(seed)
    centre = rng.uniform((32, -55, 0), (42, 20, 35)) * (rng.choice([-1, 1]), 1, 1)
    options = {"pile_up": rng.uniform(0, 1), "sigma": rng.uniform(0, 0.12), "power": rng.uniform(1.5, 4)}
    quality = measure(paint_void(centre, rng.uniform(22, 30), seed=seed, **options))
    assert quality.is_in_void(centre + np.eye(3) * 5).any()
    assert not quality.is_in_void(centre[None] * (-1, 1, 1)).any()


def test_wide_dark_ventricles_are_no_void():
    volume = paint_void((-17, -18, 24), 17)
    voxels = np.minimum(volume.voxels, paint_void((17, -18, 24), 17).voxels)
    assert measure(replace(volume, voxels=voxels)).void is None


def test_a_void_blocks_an_all_clear_unless_another_series_shows_that_brain(report_lesions):
    report_lesions()
    left_void = paint_void(LEFT_MNI, 30)
    skipped = analyse(left_void, paint_void(LEFT_MNI, 30, "t2"))
    assert (skipped.status, skipped.reason_code) == ("skipped", ReasonCode.SIGNAL_VOID)
    assert 0.85 < skipped.quality.usable_fraction < 0.96 < skipped.quality.series_quality[0].imaged_fraction
    cleared = analyse(left_void, paint_void(RIGHT_MNI, 30, "t2")).finding
    assert (cleared.label, cleared.caution) == ("no_tumor", None)
    assert analyse(left_void, preprocess_head("t1").crop.volume).finding.caution == clearance.PLAIN_T1_CAUTION


def test_motion_blocks_an_all_clear_unless_the_series_was_repeated(report_lesions):
    report_lesions()
    shaken = apply_artefact(artefacts.add_tremor, 1.5, 2)
    skipped = analyse(shaken)
    assert (skipped.reason_code, skipped.quality.usable_fraction) == (ReasonCode.MOTION, 0)
    assert skipped.quality.max_motion > 1
    cleared = analyse(shaken, preprocess_head().crop.volume)
    assert cleared.finding.label == "no_tumor"
    assert {series.defect for series in cleared.quality.series_quality} == {ReasonCode.MOTION, None}


def test_a_poor_series_still_flags_a_study(report_lesions):
    report_lesions(LEFT_MNI)
    outcome = analyse(apply_artefact(artefacts.add_tremor, 1.5, 2))
    assert outcome.is_flagged and outcome.quality.max_motion > 1


RIM_MNI = (48, -40, 20)


@pytest.mark.parametrize(
    ("void_mni", "lesions_mni", "is_flagged"),
    [
        (SCALP_MNI, [RIM_MNI], False),
        (SCALP_MNI, [RIM_MNI, LEFT_MNI], True),
        ((28, -40, 20), [RIM_MNI], True),  # under an intact scalp, it may be a tumour's necrotic core
    ],
)
def test_only_the_rim_of_a_void_through_the_scalp_is_dismissed(
    report_lesions, void_mni, lesions_mni, is_flagged
):
    report_lesions(*lesions_mni)
    outcome = analyse(paint_void(void_mni, 22, pile_up=1))
    assert outcome.is_flagged == is_flagged
    assert any(series_segmentation.PILE_UP_NOTE in note for note in outcome.finding.notes) != is_flagged


NECK_MNI = (0, 50, -62)


@pytest.mark.parametrize(("lesions_mni", "lesion_count"), [([NECK_MNI], 0), ([NECK_MNI, LEFT_MNI], 1)])
def test_a_peripheral_series_flags_only_for_lesions_near_the_brain(
    report_lesions, monkeypatch, lesions_mni, lesion_count
):
    report_lesions(*lesions_mni)
    head = preprocess_head()
    crop = replace(head.crop, volume=replace(head.crop.volume, doubt=Skipped("neck", ReasonCode.NOT_BRAIN)))
    series = [replace(head, crop=crop, is_peripheral=True)]
    monkeypatch.setattr(stages, "preprocess_series", lambda *_, **__: iter(series))
    outcome = analyse(head.source)
    if lesion_count:
        assert outcome.is_flagged and len(outcome.finding.lesions) == lesion_count
    else:
        assert (outcome.status, outcome.reason_code) == ("skipped", ReasonCode.NOT_BRAIN)


def analyse_at_threshold(volume, threshold):
    segmented, _, study_clearance = stages.segment(Study.of([volume]), model := load_model())
    return stages.classify(stages.extract(segmented, study_clearance, model), model.with_threshold(threshold))


@pytest.mark.parametrize(("lesion_mni", "is_flagged"), [(RIM_MNI, False), (LEFT_MNI, True)])
def test_a_lower_threshold_does_not_flag_the_rim_of_a_void(report_lesions, lesion_mni, is_flagged):
    report_lesions(lesion_mni, is_flagged=False)
    finding = analyse_at_threshold(paint_void(SCALP_MNI, 22, pile_up=1), 0.4).finding
    assert (finding.label != "no_tumor") == (finding.tumor_probability > 0.4) == is_flagged


@pytest.mark.parametrize(("lesion_mni", "status"), [(NECK_MNI, "skipped"), (LEFT_MNI, "done")])
def test_a_lower_threshold_does_not_flag_the_neck(report_lesions, monkeypatch, lesion_mni, status):
    report_lesions(lesion_mni, is_flagged=False)
    head = preprocess_head()
    crop = replace(head.crop, volume=replace(head.crop.volume, doubt=Skipped("neck", ReasonCode.NOT_BRAIN)))
    series = [replace(head, crop=crop, is_peripheral=True)]
    monkeypatch.setattr(stages, "preprocess_series", lambda *_, **__: iter(series))
    outcome = analyse_at_threshold(head.source, 0.4)
    assert (outcome.status, outcome.is_flagged) == (status, status == "done")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "is_cleared"),
    [
        ("implant_hides_tumour-left", False),
        ("implant_hides_tumour-right", False),
        ("shaken-frontal", False),
        ("shaken-temporal", False),
        ("shunt_valve", True),
    ],
)
def test_real_heads_with_voids_and_motion(shared, tmp_path, case, is_cleared):
    subprocess.run([sys.executable, "-B", shared / "faults/hospital.py", tmp_path, case], check=True)
    (result,) = brainsieve.scan(tmp_path)
    assert result.status != "failed" and (result.label == "no_tumor") == is_cleared


@pytest.mark.parametrize("shift_mm", [(0, 0, 0), (0, 0, 14), (0, 14, 0), (0, -14, 0), (14, 0, 0)])
def test_masked_air_is_not_motion_even_if_the_pose_is_inexact(shift_mm):
    head = preprocess_head()
    volume = head.crop.volume
    is_head = np.stack([binary_fill_holes(plane > head.crop.grey / 4) for plane in volume.voxels])
    masked = replace(volume, voxels=volume.voxels * binary_dilation(is_head, np.ones((1, 5, 5))))
    to_atlas = head.pose.to_atlas.copy()
    to_atlas[:3, 3] += shift_mm
    assert measure_quality(HeadCrop.from_volume(masked), replace(head.pose, to_atlas=to_atlas)).motion < 1


def test_a_real_head_with_masked_air_and_thick_sagittal_slices_is_cleared(shared):
    (result,) = brainsieve.scan(shared / "dicom/derived-localizer-and-duplicate.tar.xz")
    assert result.label == "no_tumor"
