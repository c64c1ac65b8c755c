import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import brainsieve
from brainsieve.demo.heads import make_head
from brainsieve.errors import BrainsieveError
from brainsieve.imaging.cropping import HeadCrop
from brainsieve.imaging.volume import transform_points
from brainsieve.ingest import Study
from brainsieve.methods.network.calibration import Calibration, Curve
from brainsieve.methods.network.naming import TypeRule, apply_rules, read_rules
from brainsieve.methods.network.outputs import MASK_SIZE, SliceLogits, run_trimmed
from brainsieve.methods.network.passes import predict_series
from brainsieve.methods.network.predictions import Presence
from brainsieve.models import SHIPPED_MODEL_DIRECTORY, load_model
from brainsieve.pipeline import stages
from brainsieve.pipeline.classification import extract_features
from brainsieve.pipeline.preprocessing import preprocess_series
from brainsieve.pipeline.records import SegmentedStudy
from brainsieve.schema.findings import EDEMA, ENHANCING, METHODS
from brainsieve.training.dataset import read_cases
from brainsieve.training.evaluation import compute_dice, evaluate
from brainsieve.training.insertion import Host
from tests.released_models import read_released_model
from tests.restoring import stored_as

TYPES = ["glioma", "meningioma", "pituitary", "tumor"]
GLIOMA, TRUTH = make_head(3, tumor="glioma")


def analyse(*volumes):
    return stages.analyse_volumes(volumes, load_model())


@pytest.mark.parametrize("tumor", ["glioma", "meningioma", "pituitary"])
def test_a_tumour_is_found_and_outlined(tumor):
    volume, truth = make_head(4, sequence="t1c", tumor=tumor)
    finding, mask = analyse(volume)
    assert finding.label == tumor
    assert compute_dice(mask, truth) > 0.6
    assert finding.tumor_area_px == mask[finding.key_slice].sum()
    assert finding.tumor_volume_ml == pytest.approx(mask.sum() * volume.spacing.prod() / 1000, rel=1e-3)


@pytest.mark.parametrize("sequence", ["t1", "t1c", "t2", "flair"])
def test_a_healthy_head_is_cleared_with_nothing_outlined(sequence):
    finding, mask = analyse(make_head(5, sequence=sequence)[0])
    assert (finding.label, finding.tumor_volume_ml, finding.lesions) == ("no_tumor", 0, [])
    assert not mask.any() and not finding.other_findings


def segment_series(volume, threshold=None):
    return stages.segment_all_series(Study.of([volume]), load_model().with_threshold(threshold))[0][0].outline


def test_an_unflagged_series_has_a_candidate_at_any_threshold():
    default, low = (segment_series(make_head(5)[0], threshold) for threshold in (None, 1e-9))
    assert not low.flagged and low.log_odds == default.log_odds < 0
    assert 0 < np.count_nonzero(low.candidate.values > 0) < 2000
    np.testing.assert_array_equal(low.candidate.values, default.candidate.values)


def test_lesions_of_one_type_have_the_nearest_embeddings():
    heads = [(1, "glioma"), (2, "glioma"), (1, "pituitary")]
    outlines = [segment_series(make_head(seed, sequence="t1c", tumor=tumor)[0]) for seed, tumor in heads]
    for name in ("network", "encoder"):
        correlations = np.corrcoef([outline.embeddings[name] for outline in outlines])
        assert correlations[0, 1] > correlations[0, 2]


def test_storage_order_and_intensity_scale_change_nothing():
    finding, mask = analyse(GLIOMA)
    changed = stored_as(replace(GLIOMA, voxels=GLIOMA.voxels * 0.013 - 4), (2, 0, 1), {0, 2})
    other, other_mask = analyse(changed)
    assert other.label == finding.label == "glioma"
    assert other.tumor_probability == pytest.approx(finding.tumor_probability, abs=0.01)
    assert other.lesions[0].centre_ras_mm == pytest.approx(finding.lesions[0].centre_ras_mm, abs=0.5)
    assert compute_dice(replace(changed, voxels=other_mask).upright().voxels, mask) > 0.99


def test_a_standardised_brain_on_a_zero_background_is_still_outlined():
    head = GLIOMA.voxels > 0.25 * np.median(GLIOMA.voxels[TRUTH])
    scores = (GLIOMA.voxels - GLIOMA.voxels[head].mean()) / GLIOMA.voxels[head].std()
    assert compute_dice(analyse(replace(GLIOMA, voxels=scores * head))[1], TRUTH) > 0.7


def test_a_tumour_that_only_the_second_sequence_shows_flags_the_study():
    contrast, truth = make_head(6, sequence="t1c", tumor="meningioma", shape=(30, 128, 128))
    finding, mask = analyse(make_head(6)[0], contrast)
    assert [series.sequence for series in finding.series] == ["t1c", "flair"]
    assert compute_dice(mask, truth) > 0.6


def test_sequences_together_outline_the_parts_of_a_real_glioma(shared):
    case = next(
        c for c in read_cases(shared / "data") if (c.source, c.kind, c.split) == ("brats", "study", "test")
    )
    finding, outlined = stages.analyse_study(Study.of(volumes := case.volumes()), load_model())
    found, true = outlined.restore_source_grid(outlined.parts), case.scans[0].parts(volumes[0])
    assert finding.core_volume_ml > finding.enhancing_volume_ml > 0
    assert (
        min(compute_dice(np.isin(found, labels), np.isin(true, labels)) for labels in ((1, 2, 3), (1, 3), 3))
        > 0.6
    )


def test_infarcts_and_white_matter_disease_are_reported_as_what_they_are(shared):
    cases = [case for case in read_cases(shared / "data") if case.split == "validation"]
    plaques = next(case for case in cases if (case.source, case.kind) == ("tabriz", "study"))
    assert [other.kind for other in analyse(plaques.scans[0].volume())[0].other_findings] == ["white_matter"]

    scans = [case.scans[0] for case in cases if case.source == "soop"][:80]
    large = [v for scan in scans if np.count_nonzero(scan.infarct(v := scan.volume())) > 1000]
    kinds = [[other.kind for other in analyse(volume)[0].other_findings] for volume in large]
    assert np.mean(["infarct" in some for some in kinds]) > 0.5


def with_masses(*centres, diameter=16):
    """A healthy head after contrast, with an enhancing ball at each of these MNI places."""
    host = Host.from_volume(make_head(5, sequence="t1c", shape=(78, 116, 116))[0])
    volume = host.crop.volume
    places = transform_points(np.indices(volume.voxels.shape).reshape(3, -1).T, host.to_atlas)
    inside = np.any([np.linalg.norm(places - centre, axis=1) < diameter / 2 for centre in centres], axis=0)
    return replace(
        volume, voxels=np.where(inside.reshape(volume.voxels.shape), 2 * host.white_matter, volume.voxels)
    )


def test_a_lesion_that_only_contrast_shows_is_no_oedema():
    shape = (78, 116, 116)
    flair, contrast = (
        make_head(3, sequence=name, tumor="glioma", shape=shape)[0] for name in ("flair", "t1c")
    )
    host = Host.from_volume(contrast)
    volume = host.crop.volume
    points_mni = transform_points(np.indices(shape).reshape(3, -1).T, host.to_atlas).reshape(*shape, 3)
    in_mass = np.linalg.norm(points_mni - (-30, 20, 24), axis=-1) < 9
    with_mass = replace(volume, voxels=np.where(in_mass, 2 * host.white_matter, volume.voxels))
    finding, masks = stages.analyse_study(Study.of([flair, with_mass]), load_model())
    assert [finding.series[lesion.series].sequence for lesion in finding.lesions] == ["flair", "t1c"]
    assert np.mean(masks.parts[in_mass] == ENHANCING) > 0.6
    assert EDEMA not in masks.parts[in_mass]


def test_several_enhancing_masses_are_counted_and_get_no_name():
    finding, _ = analyse(with_masses((30, 25, 20), (-32, -55, 35), (40, -30, -5)))
    assert (finding.label, len(finding.lesions), finding.features["enhancing_masses"]) == ("tumor", 3, 3)


@pytest.mark.parametrize("height", [24, 26])
def test_a_small_mass_is_found_wherever_the_slices_fall(height):
    finding, _ = analyse(with_masses((30, 20, height), diameter=11))
    assert [lesion.side for lesion in finding.lesions] == ["right"]


def compute_score(logits, intermediate=(-np.inf,) * 3):
    presence = Presence(np.array(logits), np.array(intermediate))
    return presence.compute_slice_scores(isolation_penalty=2.5).max()


def test_an_isolated_slice_is_penalised_unless_an_intermediate_slice_confirms_it():
    assert compute_score([-8, 3, 3]) == compute_score([-8, 3, -8], [-np.inf, 3, -np.inf]) == 3
    assert compute_score([-8, 3, -8]) == 0.5
    assert compute_score([3], [-np.inf]) == 3


def test_a_margin_is_trimmed_only_if_it_and_the_opposite_one_are_blank():
    images = np.zeros((4, 160, 160), np.uint8)
    images[:, 16:144, 16:144] = images[1, 15, 70:80] = images[2, 70:80, 144] = images[3, :, :] = 80
    images[0, 0, 0] = 255  # noise

    def measure_shapes(batch):
        return [np.tile(batch.shape[1:], (len(batch), 1))]

    shapes = [tuple(shape) for (shape,) in run_trimmed(measure_shapes, images, 16)]
    assert shapes == [(128, 128), (160, 128), (128, 160), (160, 160)]
    assert {tuple(shape) for (shape,) in run_trimmed(measure_shapes, images, 0)} == {(160, 160)}


@pytest.mark.parametrize("mirrored", [False, True])
def test_the_mask_of_a_trimmed_image_keeps_its_position(mirrored):
    def threshold_images(batch):
        masks, zeros = np.float32(batch[:, ::2, ::2]) - 40, np.zeros(len(batch))
        return [masks, zeros, zeros, zeros, zeros]

    images = np.zeros((1, 160, 160), np.uint8)
    images[0, 4:60, 30:70] = 80
    whole, trimmed = (
        SliceLogits.predict(threshold_images, images, margin=margin, mirrored=mirrored)[0].masks > 0
        for margin in (0, 16)
    )
    assert whole.any() and np.array_equal(whole, trimmed)


def test_the_neck_is_not_analysed_but_the_whole_brain_is():
    head = make_head(5, sequence="t1", shape=(78, 116, 116))[0].upright()
    added_count, widest = 40, head.voxels[len(head.voxels) // 2]
    neck = np.zeros_like(widest)
    neck[40:80, 40:80] = np.median(widest[40:80, 40:80])
    shift = np.eye(4)
    shift[0, 3] = -added_count
    voxels = np.concatenate([np.tile(neck, (added_count, 1, 1)), head.voxels])
    without_neck, with_neck = (
        next(preprocess_series(Study.of([volume]), brain_only=True)).crop.select_slices()
        for volume in (head, replace(head, voxels=voxels, affine=head.affine @ shift))
    )
    assert added_count / 2 < with_neck[0] <= added_count + without_neck[0]
    assert with_neck[-1] >= added_count + without_neck[-1] - 1


class FakeNetworks:
    """Networks whose presence logits are given by slice index, and are -8 elsewhere.

    It reads a slice's index from the image, which `build_indexed_crop` fills with it.
    """

    def __init__(self, student, *unets, findings=()):
        self.student, self.unets, self.findings, self.unet_count = student, unets, findings, len(unets)
        self.calls = [[] for _ in unets]

    def run_student(self, images):
        indices = images[:, 0, 0].tolist()
        presence = [self.student.get(index, -8 - index / 100) for index in indices]
        return np.array(presence), np.where(np.isin(indices, self.findings), 8, -8)

    def run_unet(self, unet_index, images):
        indices = images[:, 0, 0].tolist()
        self.calls[unet_index] += indices
        masks = np.full((5, MASK_SIZE, MASK_SIZE), -1.0 - unet_index, np.float32)
        return [
            SliceLogits(self.unets[unet_index].get(index, -8), np.full(4, unet_index), 0, masks, np.ones(3))
            for index in indices
        ]


def build_indexed_crop(sequence="t2", slice_mm=5):
    class IndexedCrop(HeadCrop):
        def images(self, slices, size):
            return np.tile(np.uint8(slices)[:, None, None], (1, size, size))

    series = replace(GLIOMA.series, sequence=sequence)
    volume = replace(GLIOMA, series=series, affine=np.diag([slice_mm, 1, 1, 1.0]))
    return replace(IndexedCrop.from_volume(volume), tissue=np.ones(len(volume.voxels)))


CALIBRATION = Calibration(volume=Curve(1.5, 1), candidate_logit=-2, isolation_penalty=2)


@pytest.mark.parametrize(
    ("student", "refiner", "expected_slices"),
    [
        ({}, {}, [0]),
        ({7: -5}, {}, [7]),
        ({4: 0, 9: -1, 12: -3}, {}, [4, 9]),
        ({7: -5}, dict.fromkeys(range(6, 11), 7), [5, 6, 7, 8, 9, 10, 11]),
    ],
)
def test_the_refiner_gets_the_candidates_and_the_whole_lesion_around_one(student, refiner, expected_slices):
    networks = FakeNetworks(student, refiner)
    prediction = predict_series(build_indexed_crop(), networks, CALIBRATION)
    assert sorted(networks.calls[0]) == list(prediction.slice_embeddings) == expected_slices


@pytest.mark.parametrize(
    ("sequence", "expected_slices"), [("flair", [0, 9]), ("t2", [0]), ("t1c", [*range(len(TRUTH))])]
)
def test_another_disease_is_a_candidate_on_flair_and_every_slice_after_contrast(sequence, expected_slices):
    networks = FakeNetworks({}, {}, findings=[9])
    predict_series(build_indexed_crop(sequence), networks, CALIBRATION)
    assert networks.calls[0] == expected_slices


@pytest.mark.parametrize(
    ("refiner", "teacher", "expected_slices", "expected_score"),
    [
        ({10: 6, 11: 6}, {}, [], 6),
        ({10: 6, 11: 6, 15: 3, 16: 3}, {}, [15, 16], 6),
        ({10: 1, 11: 0}, {10: 5, 11: 4}, [10, 11], 2.5),
        ({10: 2, 11: 1}, {10: -6, 11: -7}, [10, 11], -6.5),
        ({10: 4, 11: 4, 12: 0}, {10: 8, 11: 8}, [10, 11], 6),
        ({10: 3, 11: 3, 15: 0, 16: 0}, {15: 4, 16: 4}, [10, 11, 15, 16], 2),
    ],
)
def test_the_teacher_checks_the_suspects_outside_a_certain_tumour(
    refiner, teacher, expected_slices, expected_score
):
    networks = FakeNetworks(refiner, refiner, teacher)
    assert predict_series(build_indexed_crop(), networks, CALIBRATION, has_mask=True).score == expected_score
    assert sorted(networks.calls[1]) == expected_slices


def test_a_skipped_slice_can_confirm_a_small_lesion():
    def compute_series_score(presence):
        return predict_series(
            build_indexed_crop(slice_mm=2), FakeNetworks(presence, presence), CALIBRATION
        ).score

    assert (compute_series_score({10: 1}), compute_series_score({10: 1, 11: 7})) == (-1, 4)


@pytest.mark.parametrize(
    ("sequence", "has_mask", "expected_slices"),
    [("t2", True, [[], []]), ("t2", False, [[10, 12], [11]]), ("t1c", True, [[10, 12], [11]])],
)
def test_the_teachers_take_turns_on_a_mask_that_may_be_used(sequence, has_mask, expected_slices):
    tumor = dict.fromkeys((10, 11, 12), 7)
    networks = FakeNetworks(tumor, tumor, *[dict.fromkeys(tumor, 4)] * 2)
    prediction = predict_series(build_indexed_crop(sequence), networks, CALIBRATION, has_mask=has_mask)
    assert (networks.calls[1:], prediction.score) == (expected_slices, 5.5 if sequence == "t1c" else 7)
    assert prediction.type_logits.any() == (sequence == "t1c")


def test_the_healthy_philips_head_is_cleared(shared, tmp_path):
    shutil.unpack_archive(shared / "dicom/brain-philips-t1-sagittal.tar.xz", tmp_path, filter="data")
    assert [result.label for result in brainsieve.scan(tmp_path)] == ["no_tumor"]


def test_a_series_evidence_depends_on_neither_the_other_series_nor_the_threshold():
    def get_t2_evidence(volumes, model):
        segmentations = stages.segment_all_series(Study.of(volumes), model).segmentations
        return next(one.outline.evidence for one in segmentations if one.series.sequence == "t2")

    t2, model = make_head(3, sequence="t2", tumor="glioma")[0], load_model()
    expected = get_t2_evidence([t2], model)
    assert get_t2_evidence([make_head(3)[0], t2], model) == get_t2_evidence([GLIOMA, t2], model) == expected
    assert get_t2_evidence([t2], model.with_threshold(0.01)) == expected


def test_a_second_mass_that_only_a_later_series_shows_is_found_beside_a_known_one():
    known, other = (30, 25, 20), (-32, -55, 20)
    first = with_masses(known, diameter=24)
    finding, _ = analyse(first, with_masses(known, other, diameter=24))
    assert sorted(lesion.side for lesion in finding.lesions) == ["left", "right"]


def test_the_number_of_threads_changes_nothing(monkeypatch):
    volumes = [make_head(3, sequence=name, tumor="glioma")[0] for name in ("flair", "t1c", "t1")]
    found = []
    for count in "13":
        monkeypatch.setenv("OMP_NUM_THREADS", count)
        found.append(analyse(*volumes))
    assert found[0][0] == found[1][0]
    np.testing.assert_array_equal(found[0][1], found[1][1])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"glioma": {"never_in": ["knee"]}}', "glioma.never_in.0"),
        ('{"glioma": {"nowhere": true}}', "glioma.nowhere"),
        ("glioma", "Invalid JSON"),
    ],
)
def test_wrong_rules_are_refused_with_their_place(tmp_path, text, problem):
    (file := tmp_path / "rules.json").write_text(text)
    with pytest.raises(BrainsieveError, match=problem):
        read_rules(file)


def test_the_hand_over_between_stages_loses_nothing():
    model = load_model()
    segmented = stages.segment(Study.of([GLIOMA]), model).segmented
    copy = SegmentedStudy.from_bytes(segmented.to_bytes())
    np.testing.assert_array_equal(copy.fused.key_mask, segmented.fused.key_mask)
    assert extract_features(copy.fused, model) == extract_features(segmented.fused, model)


logits = st.floats(-8, 8)


@given(logits, st.booleans(), st.lists(logits, min_size=4, max_size=4), logits)
def test_the_label_agrees_with_the_probabilities(score, is_volume, type_logits, novelty):
    calibration = Calibration(novelty_limit=2)
    shares = calibration.compute_type_shares(np.array(type_logits), np.array(type_logits[::-1]))
    decision = calibration.decide_label(score, is_volume, dict(zip(TYPES, shares, strict=True)), novelty)
    assert sum(decision.probabilities.values()) == pytest.approx(1)
    assert decision.tumor_probability == pytest.approx(1 - decision.probabilities["no_tumor"])
    if decision.label == "no_tumor":
        assert decision.tumor_probability <= 0.5
    elif decision.label != "tumor":
        assert novelty <= 2
        assert decision.probabilities[decision.label] >= calibration.min_type_probability


@pytest.mark.parametrize(
    ("rule", "left"),
    [
        (TypeRule(), 0.8),
        (TypeRule(never_in=["ventricle"]), 0),
        (TypeRule(only_in=["sella"]), 0),
        (TypeRule(most_masses=1), 0),
        (TypeRule(most_masses=2, never_in=["sella"], only_in=["ventricle"]), 0.8),
        (TypeRule(rare_in=["ventricle"]), 0.4 / 1.4),
    ],
)
def test_what_a_rule_takes_from_a_type_goes_to_the_unnamed(rule, left):
    rules = dict.fromkeys(TYPES, TypeRule()) | {"glioma": rule}
    shares = apply_rules(dict(zip(TYPES, [0.8, 0.1, 0.04, 0.06], strict=True)), rules, "ventricle", 2)
    assert list(shares.values()) == pytest.approx([left, 0.1, 0.04, 0.86 - left])


def test_a_type_is_not_named_where_the_tumour_itself_is_uncertain():
    calibration, shares = (
        Calibration(picture=Curve(0, 1)),
        dict(zip(TYPES, [0.97, 0.01, 0.01, 0.01], strict=True)),
    )
    labels = [calibration.decide_label(score, False, shares, 0).label for score in (-0.1, 0.1, 3)]
    assert labels == ["no_tumor", "tumor", "glioma"]


def test_no_type_is_named_where_the_two_classifiers_disagree():
    calibration, glioma, meningioma = Calibration(), *6 * np.eye(4)[:2]

    def decide_label(closeup_logits):
        shares = dict(zip(TYPES, calibration.compute_type_shares(glioma, closeup_logits), strict=True))
        return calibration.decide_label(8, False, shares, 0).label

    assert list(map(decide_label, (None, glioma, meningioma))) == ["glioma", "glioma", "tumor"]


def test_the_manifest_says_where_a_type_is_not_named():
    model = load_model()
    finding, _ = analyse(GLIOMA)
    rules = {"glioma": {"never_in": [finding.lesions[0].region]}}
    strict = model.with_manifest(rules=rules)
    assert (finding.label, stages.analyse_volumes([GLIOMA], strict)[0].label) == ("glioma", "tumor")


@pytest.mark.parametrize("method", METHODS)
def test_a_threshold_moves_the_decision_and_what_it_flags_has_a_mask(method):
    model, healthy = load_model(method), make_head(5)[0]
    sick = stages.analyse_volumes([make_head(1, tumor="meningioma")[0]], model.with_threshold(1 - 1e-12))[0]
    flagged, mask = stages.analyse_volumes([healthy], low := model.with_threshold(1e-9))
    assert sick.label == "no_tumor" != flagged.label
    assert mask.any() and flagged.lesions
    assert flagged.model_checksum == low.checksum == model.checksum
    assert flagged.threshold == 1e-9


@pytest.mark.parametrize("commit", ["f64f800", "0b1738c"])
def test_a_model_of_an_earlier_release_still_runs(commit):
    model = read_released_model(commit)
    finding, mask = stages.analyse_volumes([GLIOMA], model)
    assert finding.label == "glioma" and compute_dice(mask, TRUTH) > 0.7
    assert stages.analyse_volumes([make_head(5)[0]], model)[0].label == "no_tumor"


def test_all_shipped_weights_fit_in_60_mb():
    assert 0 < sum(path.stat().st_size for path in SHIPPED_MODEL_DIRECTORY.glob("*.model")) <= 60_000_000


def test_real_whole_heads_are_right(shared):
    cases = {c.source: c for c in read_cases(shared / "data" / "volumes.csv") if c.split == "test"}
    outcomes = evaluate([replace(case, scans=case.scans[:1]) for case in cases.values()], load_model())
    assert {outcome.source for outcome in outcomes} == {"ixi", "ms", "msd"}
    assert [outcome.flagged for outcome in outcomes] == [outcome.has_tumor for outcome in outcomes]
    assert all(outcome.reason is None for outcome in outcomes)
