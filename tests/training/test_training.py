import io
import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from brainsieve.cli.main import main
from brainsieve.demo.dicom import write_series
from brainsieve.demo.heads import make_head
from brainsieve.imaging.volume import Volume, scale_to_uint8
from brainsieve.models import load_model
from brainsieve.pipeline import stages
from brainsieve.schema.findings import Series
from brainsieve.training.evaluation import compute_dice

PUBLISHED_METHODS = ("entropy-hu", "dwt-pnn")
CLASSES = ["Bands", "Checks", "Discs", "Grain", "Ramps", "Stripes"]


def run_cli(*arguments, code=0):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def evaluate_groups(*arguments):
    metric_groups = json.loads(run_cli("evaluate", *arguments, "--json").stdout)["groups"]
    return {(group["source"], group["kind"], group["sequence"]): group for group in metric_groups}


@pytest.fixture(scope="module")
def patterns(tmp_path_factory):
    """Six classes that are no brains, none of them healthy."""
    directory, rng = tmp_path_factory.mktemp("patterns"), np.random.default_rng(0)
    rows, columns = np.indices((64, 64))
    disc = np.hypot(rows - 32, columns - 32) < 20
    grain = rng.random((64, 64))
    shapes = (rows // 11 % 2, (rows // 6 + columns // 6) % 2, disc, grain, rows / 64, columns // 3 % 2)
    for name, shape in zip(CLASSES, shapes, strict=True):
        for number in range(8):
            pixels = np.roll(shape, rng.integers(-2, 3, 2), (0, 1)) * rng.normal(150, 8, (64, 64))
            path = directory / ("train" if number < 6 else "test") / name / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(path)
    return directory


@pytest.fixture(scope="module")
def six_class_models(patterns, tmp_path_factory):
    files = {method: tmp_path_factory.mktemp("models") / "own.model" for method in PUBLISHED_METHODS}
    run_cli("train", patterns, "--method", "entropy-hu", "--out", files["entropy-hu"])
    run_cli(
        "train", patterns, "--method", "dwt-pnn", "--wavelet", "db2", "--levels", 3, "--out", files["dwt-pnn"]
    )
    return files


@pytest.mark.parametrize("method", PUBLISHED_METHODS)
def test_six_classes_of_any_name_are_learnt(patterns, six_class_models, method):
    model = load_model(method, six_class_models[method])
    assert (model.classes, model.manifest["screen"]) == (CLASSES, False)
    (group,) = evaluate_groups(patterns, "--model", six_class_models[method]).values()
    assert group["confusion"] == {name: {name: 2} for name in CLASSES}
    assert group["specificity"] is None


def test_the_network_is_92_55_n(six_class_models):
    weights = np.load(io.BytesIO(load_model(file=six_class_models["entropy-hu"]).read("weights.npz")))
    assert (weights["hidden"].shape, weights["output"].shape) == ((92, 55), (55, 6))


def test_test_cases_have_no_part_in_the_model(patterns, six_class_models, tmp_path):
    shutil.copytree(patterns / "train", tmp_path / "data/train")
    run_cli("train", tmp_path / "data", "--method", "entropy-hu", "--out", tmp_path / "again.model")
    assert (tmp_path / "again.model").read_bytes() == six_class_models["entropy-hu"].read_bytes()


def test_evaluate_prints_tables_and_writes_each_case(patterns, six_class_models, tmp_path):
    cases = tmp_path / "cases.jsonl"
    output = run_cli("evaluate", patterns, "--model", six_class_models["entropy-hu"], "--cases", cases).stdout
    assert "100.0" in output and "74-100" in output and "Confusion matrix" in output
    assert [json.loads(line)["label"] for line in cases.read_text().splitlines()][::2] == CLASSES


def test_a_shipped_model_skips_what_is_no_brain_and_that_is_a_miss(patterns):
    (group,) = evaluate_groups(patterns, "--method", "entropy-hu").values()
    assert group["skipped"] > 0
    assert group["sensitivity"]["value"] <= 1 - group["skipped"] / group["cases"]


def test_whole_dicom_studies_train_a_model_that_requires_brain_mri(tmp_path):
    pytest.importorskip("matplotlib")
    for seed in range(6):
        volume, _ = make_head(seed, tumor="glioma" if seed % 2 else None, shape=(16, 96, 96))
        split, label = "train" if seed < 4 else "test", "mass" if seed % 2 else "Healthy"
        write_series(volume, tmp_path / "data" / split / label / f"patient-{seed}")
    run_cli("train", tmp_path / "data", "--method", "dwt-pnn", "--out", tmp_path / "own.model")
    assert load_model(file=tmp_path / "own.model").manifest["screen"]
    (group,) = evaluate_groups(
        tmp_path / "data", "--model", tmp_path / "own.model", "--plots", tmp_path
    ).values()
    assert group["confusion"] == {"mass": {"mass": 1}, "no_tumor": {"no_tumor": 1}}
    assert [Image.open(tmp_path / name).format for name in ("roc.png", "reliability.png")] == ["PNG"] * 2


@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        ("train {data} --method entropy-hu --steps 5 --out {out}", 2, "--steps is for --method network"),
        ("train {data} --method dwt-pnn --wavelet morlet --out {out}", 1, "unknown wavelet 'morlet'"),
        ("train {data} --method dwt-pnn --levels 40 --out {out}", 1, "not from 1 to 6"),
        ("train {data}/test/Discs --method dwt-pnn --out {out}", 1, "holds no labelled image"),
        ("evaluate {data} --method dwt-pnn --source elsewhere", 1, "no source is named 'elsewhere'"),
        ("evaluate {data} --method dwt-pnn --kind study", 1, "no study of data is in the test split"),
    ],
)
def test_a_request_that_cannot_be_met_names_the_cause(patterns, tmp_path, command, code, cause):
    arguments = [word.format(data=patterns, out=tmp_path / "own.model") for word in command.split()]
    assert cause in run_cli(*arguments, code=code).stderr
    assert not (tmp_path / "own.model").exists()


def test_training_the_network_without_its_extra_says_what_to_install(patterns, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "its `train` extra" in run_cli("train", patterns, "--out", tmp_path / "own.model", code=1).stderr


def test_one_class_or_a_damaged_image_stops_training(patterns, tmp_path):
    shutil.copytree(patterns / "test/Discs", tmp_path / "Discs")
    command = ("train", tmp_path, "--method", "entropy-hu", "--out", tmp_path / "own.model")
    assert "has only Discs" in run_cli(*command, code=1).stderr
    (tmp_path / "Discs/cut.png").write_bytes((tmp_path / "Discs/6.png").read_bytes()[:60])
    assert "cut.png" in run_cli(*command, code=1).stderr


@pytest.mark.parametrize("method", PUBLISHED_METHODS)
def test_a_shipped_model_flags_and_segments_a_tumour_from_an_unknown_scanner(method):
    model = load_model(method)
    volume, truth = make_head(1, tumor="meningioma")
    finding, mask = stages.analyse_volumes([volume], model)
    assert finding.label == "tumor"
    assert compute_dice(mask, truth) > 0.7
    assert (
        stages.analyse_volumes([make_head(1, sequence="t1")[0], volume], model)[0].series[0].sequence
        == "flair"
    )

    image_2d = Volume(scale_to_uint8(volume.voxels[finding.key_slice])[None], None, Series())
    finding, mask = stages.analyse_volumes([image_2d], model)
    assert finding.tumor_probability > 0.5
    assert finding.tumor_area_px == mask.sum() > 0


@pytest.mark.parametrize("method", PUBLISHED_METHODS)
def test_a_shipped_model_has_four_classes_and_holds_only_numbers(method):
    model = load_model(method)
    assert (model.classes, model.manifest["screen"]) == (
        ["glioma", "meningioma", "no_tumor", "pituitary"],
        True,
    )
    assert zipfile.ZipFile(io.BytesIO(model.content)).namelist() == ["manifest.json", "weights.npz"]
    assert {array.dtype.kind for array in np.load(io.BytesIO(model.read("weights.npz"))).values()} == {"f"}


def test_the_stages_load_no_training_library():
    script = (
        "import sys, brainsieve.pipeline.stages, brainsieve.methods.dwt_pnn, brainsieve.methods.entropy_hu;"
        "print(*{'sklearn', 'skimage', 'scipy.ndimage', 'torch'} & set(sys.modules), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b""


@pytest.mark.parametrize(("method", "target"), [("entropy-hu", 0.80), ("dwt-pnn", 0.78)])
@pytest.mark.slow
def test_shipped_models_on_unseen_figshare_patients(shared, method, target):
    metric_groups = evaluate_groups(shared / "data/slices.csv", "--method", method, "--source", "figshare")
    group = metric_groups["figshare", "slice", "all"]
    assert group["accuracy"]["value"] >= target
    assert group["sensitivity"]["value"] >= 0.95
