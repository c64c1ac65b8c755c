import io
import logging
from dataclasses import replace

import cv2
import nibabel
import numpy as np
import pytest
from scipy import ndimage

from brainsieve.demo.heads import make_head
from brainsieve.errors import BrainsieveError
from brainsieve.imaging.cropping import HeadCrop
from brainsieve.imaging.volume import scale_to_uint8
from brainsieve.methods.network.calibration import Calibration, Curve
from brainsieve.methods.network.manifest import load_unet, read_manifest
from brainsieve.methods.network.predictions import Presence
from brainsieve.models import load_model
from brainsieve.models.inference import Graph
from brainsieve.pipeline import stages
from brainsieve.training.evaluation import compute_dice
from tests.released_models import read_released_model

torch = pytest.importorskip("torch", reason="the `train` extra is not installed")

from brainsieve.training import network  # noqa: E402
from brainsieve.training.network import (  # noqa: E402
    bank,
    calibrating,
    closeups,
    fitting,
    fusion,
    model_file,
    student,
    unet_training,
)
from brainsieve.training.network.architectures import UNetOutputs  # noqa: E402
from brainsieve.training.network.batches import BatchSampler  # noqa: E402
from brainsieve.training.network.losses import compute_distillation_loss, compute_unet_loss  # noqa: E402
from brainsieve.training.network.validation import ScoredSeries  # noqa: E402

TYPES = ["glioma", "meningioma", "pituitary", "tumor"]


@pytest.fixture(autouse=True)
def _small_and_serial(monkeypatch):
    torch.set_num_threads(1)
    monkeypatch.setattr(unet_training, "_CPU_BATCH_SIZE", 2)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")


@pytest.fixture(scope="module")
def samples():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
        built = bank.build_bank([], 8)
    marked = [replace(s, is_donor=s.has_tumor and s.mask.sum() > 255 * 200) for s in built]
    return [sample for sample in marked if sample.is_donor or not sample.has_tumor]


def write_site_data(folder, masks=True):
    for seed, name in enumerate(["lymphoma", "healthy"] * 4):
        volume, truth = make_head(seed, sequence="t1c", tumor="meningioma" if seed % 2 == 0 else None)
        index = truth.sum(axis=(1, 2)).argmax() if truth.any() else 12
        (folder / name).mkdir(exist_ok=True)
        cv2.imwrite(folder / name / f"{seed}.png", scale_to_uint8(volume.voxels[index]))
        if masks and truth.any():
            cv2.imwrite(folder / name / f"{seed}_mask.png", truth[index] * np.uint8(255))
    return folder


def test_a_shipped_unet_is_restored_and_exported_unchanged():
    model, images = load_model(), scale_to_uint8(make_head(0, tumor="glioma")[0].voxels[13:15])
    graphs = model_file.export_unets(model_file.restore_unets(model, TYPES)[1:2])
    outputs = (load_unet(graph)(images) for graph in (*graphs.values(), model.read("member-1.onnx")))
    for exported, shipped in zip(*outputs, strict=True):
        np.testing.assert_allclose(exported, shipped, atol=1e-3)


def test_fine_tuning_adds_a_class_keeps_what_was_known_and_resumes(tmp_path, caplog):
    (tmp_path / "data").mkdir()
    (rules := tmp_path / "rules.json").write_text('{"Lymphoma": {"mass": true}}')
    base = load_model().with_manifest(members=load_model().manifest["members"][:1])
    options = {"base": base, "steps": 2, "rules": rules, "checkpoint": tmp_path / "progress"}
    model = network.train(write_site_data(tmp_path / "data"), **options)
    assert model.classes == ["no_tumor", "glioma", "lymphoma", "meningioma", "pituitary", "tumor"]
    assert model.manifest["screen"]
    assert model.manifest["calibration"]["novelty_limit"] is not None
    assert read_manifest(model).calibration == read_manifest(base).calibration
    assert model.manifest["rules"] == base.manifest["rules"] | {"lymphoma": {"mass": True}}
    assert model.read("member-0.onnx") != base.read("member-0.onnx")
    assert model.read("fusion.onnx") == base.read("fusion.onnx")
    assert read_manifest(base).student_graph and not read_manifest(model).student_graph
    assert (
        stages.analyse_volumes([make_head(50, sequence="t1c", tumor="glioma")[0]], model)[0].label == "glioma"
    )
    assert stages.analyse_volumes([make_head(50, tumor="glioma")[0]], model)[0].label == "glioma"
    assert stages.analyse_volumes([make_head(50)[0]], model)[0].label == "no_tumor"

    with caplog.at_level(logging.INFO):
        assert network.train(tmp_path / "data", **options).checksum == model.checksum
    assert caplog.text.count("resuming at step 2 of 2") == 1


def test_the_teachers_are_trained_in_turn_and_their_first_stages_stay_fixed(samples):
    unets, originals = (model_file.restore_unets(load_model(), TYPES) for _ in range(2))
    unet_training.train_unets(unets, samples, TYPES, replace(unet_training.FINE_TUNING, step_count=2), None)
    for unet, original in zip(unets, originals, strict=True):
        assert not torch.equal(unet.mask.weight, original.mask.weight)
        assert torch.equal(unet.encoder.conv_stem.weight, original.encoder.conv_stem.weight)


@pytest.mark.parametrize("commit", ["f64f800", "0b1738c"])
def test_a_model_of_an_earlier_release_is_restored_for_fine_tuning(commit):
    base, images = read_released_model(commit), scale_to_uint8(make_head(0, tumor="glioma")[0].voxels[13:14])
    with torch.no_grad():
        restored = model_file.restore_unets(base, base.manifest["types"])[0].eval()
        outputs = restored(torch.from_numpy(images[:, None]).float())
    graph = Graph(base.read(base.manifest["members"][0]["graph"]))
    for ours, stored in zip(outputs[:4], graph(images)[:4], strict=True):
        np.testing.assert_allclose(ours, stored, atol=0.02)


def test_an_infarct_is_taught_to_get_no_type(samples):
    torch.manual_seed(0)
    batch = BatchSampler(
        [one for one in samples if not one.has_tumor], TYPES, torch.device("cpu")
    ).draw_batch(2, 32)
    batch.tissues[:, 2] = torch.tensor([1, 0])[:, None, None]
    types, maps = torch.zeros(2, 4, requires_grad=True), torch.zeros(2, 4, 16, 16)
    compute_unet_loss(
        UNetOutputs(maps[:, 0], torch.full((2,), -30.0), types, None, maps, None), batch
    ).backward()
    assert types.grad[0, -1] < -0.01 and types.grad[1].abs().max() < 1e-9


def test_distillation_moves_each_output_towards_a_larger_teacher_and_leaves_the_teacher():
    def build_outputs(size, logit):
        outlines, presence = torch.full((1, size, size), logit), torch.tensor([logit])
        tensors = (one.requires_grad_() for one in (outlines, presence, torch.tensor([[logit, 0]])))
        return UNetOutputs(*tensors, None, None, None)

    outputs, teacher = build_outputs(8, 0.0), build_outputs(12, 3.0)
    compute_distillation_loss(outputs, teacher).backward()
    assert max(outputs.outlines.grad.max(), outputs.presence.grad[0], outputs.types.grad[0, 0]) < 0
    assert [one.grad for one in teacher[:3]] == [None] * 3


def test_fine_tuned_weights_are_averaged_with_those_of_the_base(samples):
    def measure_change(initial_weight_share):
        unet = model_file.restore_unets(load_model(), TYPES)[0]
        initial = unet.mirror.weight.clone()
        schedule = replace(unet_training.FINE_TUNING, step_count=1, initial_weight_share=initial_weight_share)
        torch.manual_seed(0)
        unet_training.train_unets([unet], samples, TYPES, schedule, None)
        return (unet.mirror.weight - initial).abs().mean().item()

    assert measure_change(0) == pytest.approx(4 * measure_change(0.75), rel=0.01) != 0


@pytest.mark.parametrize("count", [2, 3])
def test_the_closeup_classifier_tells_the_types_it_saw_and_never_one_it_did_not(count):
    types, rng = ["a", "b", "c", "tumor"], np.random.default_rng(0)
    truth = np.arange(300) % count
    features = 5 + 3 * np.eye(8)[truth] + rng.normal(0, 0.3, (300, 8))
    examples = closeups.Examples(features, np.array(types)[truth], truth, truth)
    arrays = np.load(io.BytesIO(closeups.fit_classifier(examples, types)))
    np.testing.assert_array_equal((features @ arrays["weights"].T + arrays["bias"]).argmax(axis=1), truth)
    assert set(arrays["labels"]) == set(types[:count])


@pytest.mark.slow
def test_a_new_student_is_small_and_selects_the_tumour_of_another_head(monkeypatch, samples):
    monkeypatch.setattr(student, "_EPOCH_COUNT", 40)
    model = load_model()
    torch.manual_seed(0)
    graph = student.distil_student(model_file.restore_unets(model, TYPES)[0], samples, TYPES, image_count=96)
    refiner = load_unet(model.read("member-0.onnx"))
    calibration = calibrating.calibrate_slices(Graph(graph), refiner, samples[::2], TYPES, Calibration())
    volume, truth = make_head(9, tumor="glioma")
    presence, _ = Graph(graph)(HeadCrop.from_volume(volume).images(range(len(truth)), 160))
    areas = truth.sum(axis=(1, 2))
    assert presence[areas.argmax()] > max(calibration.candidate_logit, np.median(presence[areas == 0]))
    assert len(graph) < len(model.read("member-0.onnx")) / 5


def test_training_resumes_from_its_checkpoint(tmp_path):
    def fit_line(steps_run):
        line = torch.nn.Linear(1, 1)

        def compute_step_loss(step):
            steps_run.append(step)
            return (line(torch.ones(1)) - 3).square().sum()

        fitting.fit_network(line, compute_step_loss, 5, 0.1, tmp_path / "progress.pt")
        return line.weight.item()

    assert fit_line(first := []) == fit_line(second := [])
    assert (first, second) == ([0, 1, 2, 3, 4], [])


def test_fusion_learns_a_part_that_only_contrast_shows_and_runs_at_any_size():
    def example(seed, rows=40):
        blobs = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(3, rows, 44)), (0, 3, 3))
        inputs, truth = np.zeros((3, 22, rows, 44), np.float32), np.ones((3, 3, 2 * rows, 88), np.float32)
        inputs[:, 15:19] = 1 + (blobs > 0)[:, None]  # the image after contrast
        truth[:, 2] = np.kron(blobs > 0, np.ones((2, 2)))
        return fusion.Example(inputs, truth)

    torch.manual_seed(0)
    graph, unseen = Graph(fusion.train([example(seed) for seed in range(4)], None, steps=30)), example(9, 56)
    assert compute_dice(graph.run(unseen.inputs[None])[0][0, :, 2] > 0, unseen.truth[:, 2] > 0) > 0.9


def test_training_from_scratch_needs_masks(tmp_path):
    with pytest.raises(BrainsieveError, match="no tumour with a mask"):
        network.train(write_site_data(tmp_path, masks=False))


def test_every_augmented_tumour_has_a_mask_and_no_healthy_slice_has(samples):
    torch.manual_seed(0)
    batch = BatchSampler(samples, TYPES, torch.device("cpu")).draw_batch(48, 96)
    assert batch.images.isfinite().all()
    assert torch.equal(batch.masks.amax((1, 2, 3)) > 0, batch.has_tumor)
    was_healthy = torch.tensor([not samples[index].has_tumor for index in batch.sample_indices])
    assert (batch.has_tumor & was_healthy).sum() == 12


def test_a_donor_keeps_its_size_and_is_never_drawn_as_a_slice(tmp_path, samples):
    with pytest.raises(BrainsieveError, match="no subdirectory with a lesion"):
        bank.read_donors(tmp_path)
    (tmp_path / "one").mkdir()
    ball = np.linalg.norm(np.indices((60, 60, 30)).T - (30, 30, 15), axis=-1).T < 10
    for name, voxels in (("mask", ball), ("t2", 100 + 100 * ball)):
        nibabel.Nifti1Image(voxels.astype(np.int16), np.diag([1, 1, 1.01, 1])).to_filename(
            tmp_path / f"one/{name}.nii.gz"
        )
    donors = bank.read_donors(tmp_path)
    assert max(donor.donor_mask.sum() for donor in donors) * 0.8**2 == pytest.approx(np.pi * 10**2, rel=0.1)
    torch.manual_seed(0)
    batch = BatchSampler([*donors, *samples[::8]], TYPES, torch.device("cpu")).draw_batch(24, 32)
    assert batch.sample_indices.min() >= len(donors)


def build_series(case_index, label, score):
    presence = Presence(np.array([score, score]), np.full(2, -np.inf))
    evidence = {"is_volume": 1, "novelty": 0, "type_score_glioma": 3.0, "type_score_tumor": 0}
    return ScoredSeries(case_index, "site", label, presence, evidence)


def test_the_threshold_falls_between_the_classes_and_nearer_the_healthy():
    scores = [("no_tumor", score) for score in np.linspace(-3, -1, 9)]
    scores += [("glioma", score) for score in np.linspace(3, 5, 9)]
    series = [build_series(index, *pair) for index, pair in enumerate(scores)]
    fitted = calibrating.calibrate_curves(series, Calibration(picture=Curve(0.3, 1)))
    assert 0 < fitted.volume.midpoint < 1
    assert fitted.picture == Curve(0.3, 1)


@pytest.mark.parametrize(("start_midpoint", "is_lowered"), [(2.5, True), (-1, False)])
def test_the_curve_of_all_unets_can_only_lower_the_threshold(start_midpoint, is_lowered):
    series = [build_series(index, *pair) for index, pair in enumerate([("no_tumor", -2), ("glioma", 4)] * 9)]
    merged = calibrating.merge_volume_curve(series, Calibration(volume=Curve(start_midpoint, 0.5))).volume
    assert 0 < merged.midpoint < 1 if is_lowered else merged.midpoint == start_midpoint
    assert merged.slope > 0.5


def test_a_healthy_study_counts_against_the_threshold_with_its_highest_score():
    def fit_midpoint(*healthy_scores):
        series = [build_series(index, "glioma", 4) for index in range(9)]
        series += [
            build_series(index, "no_tumor", score) for index in range(9, 18) for score in healthy_scores
        ]
        return calibrating.calibrate_curves(series, Calibration()).volume.midpoint

    assert fit_midpoint(-6, -6, -6, 0) == fit_midpoint(0) > fit_midpoint(-6)
