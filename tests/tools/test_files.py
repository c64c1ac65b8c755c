"""A tool's input files, output files and declaration."""

import gzip
import json
import math
import os

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brainsieve.errors import BrainsieveError
from brainsieve.imaging.volume import Volume, transform_points
from brainsieve.schema.findings import Series
from brainsieve.service.exports.cohorts.members import CohortImage
from brainsieve.service.exports.cohorts.nnunet import resample_image
from brainsieve.service.tools import config
from brainsieve.service.tools.digests import _iterate_tool_files
from brainsieve.service.tools.errors import ToolFailure
from brainsieve.service.tools.inputs import _write_nifti
from brainsieve.service.tools.outputs import parse_numbers, read_output
from brainsieve.settings import Settings

AFFINE = np.array([[-2, 0, 0, 9], [0, -2, 0, 8], [0, 0, 5, 7], [0, 0, 0, 1]], float)  # 0.02 ml a voxel
LABELS = np.random.default_rng(0).choice([0, 1, 2, 3], (6, 5, 4)).astype(np.uint8)  # (x, y, z)
REFERENCE = Volume(LABELS.T, AFFINE[:, [2, 1, 0, 3]], Series())

json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=3), values, max_size=3),
    max_leaves=8,
)


def read_image(directory, image, label_names=None, has_scale=True):
    image.to_filename(directory / "CASE.nii.gz")
    return read_output(directory, REFERENCE, label_names or {}, has_scale=has_scale)


@pytest.mark.parametrize(
    "image",
    [
        nibabel.Nifti1Image(LABELS.astype(np.float64), AFFINE),
        nibabel.Nifti1Image(LABELS.astype(np.float32), AFFINE, dtype=np.int16),  # saved with an intercept
        nibabel.Nifti1Image(LABELS.astype(np.float32), AFFINE, dtype=np.uint16),  # saved with a slope only
        nibabel.Nifti1Image(LABELS[..., None].astype(np.int64), AFFINE, dtype=np.int64),
        nibabel.Nifti2Image(LABELS, AFFINE),
        nibabel.Nifti1Image(LABELS, AFFINE).as_reoriented([[1, -1], [2, 1], [0, -1]]),
    ],
)
def test_the_same_mask_is_read_however_it_is_saved(tmp_path, image):
    assert np.array_equal(read_image(tmp_path, image).labels, REFERENCE.voxels)


def test_labels_are_measured_by_name_and_only_declared_ones_are_tumor(tmp_path):
    counts = np.bincount(LABELS.ravel())
    image = nibabel.Nifti1Image(np.where(LABELS == 3, 2035, LABELS.astype(np.int16)), AFFINE)
    label_names = {"1": "edema", "2": "hippocampus", "4": "enhancing"}
    expected = dict(zip(("edema", "hippocampus", "label_2035"), counts[1:], strict=True))
    expected |= {"enhancing": 0, "tumor": counts[1]}

    assert read_image(tmp_path, image, label_names).measurements == pytest.approx(
        {f"{name}_volume_ml": 0.02 * count for name, count in expected.items()}
    )
    assert read_image(tmp_path, image, label_names, has_scale=False).measurements["tumor_voxels"] == counts[1]


@pytest.mark.parametrize(
    ("values", "affine", "code"),
    [
        (LABELS[:-1], AFFINE, "wrong_grid"),
        (np.stack([LABELS, LABELS], axis=-1), AFFINE, "wrong_grid"),
        (LABELS, np.eye(4), "wrong_grid"),
        (LABELS, AFFINE * [-1, 1, 1, 1], "wrong_grid"),
        (LABELS / 3, AFFINE, "invalid_output"),
        (np.where(LABELS, np.nan, 0), AFFINE, "invalid_output"),
        (np.where(LABELS, np.inf, 0), AFFINE, "invalid_output"),
        (-LABELS.astype(np.int16), AFFINE, "invalid_output"),
    ],
)
def test_a_mask_that_is_no_label_map_of_the_input_is_refused(tmp_path, values, affine, code):
    with pytest.raises(ToolFailure) as failure:
        read_image(tmp_path, nibabel.Nifti1Image(values, affine))
    assert failure.value.code == code


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("CASE.nii.gz", b""),
        ("CASE.nii.gz", gzip.compress(b"not an image" * 100)),
        ("CASE.nii.gz", gzip.compress(nibabel.Nifti1Image(LABELS, AFFINE).to_bytes()[:-9])),
        ("CASE.json", b""),
        ("CASE.json", b"[1]"),
        ("CASE.json", b"\xff\x00\xfe"),
        ("CASE.json", b"[" * 500_000),
        ("CASE.json", b"{}" + b" " * 2**20),
        ("CASE.json", b'{"a.b": 1, "a": {"b": 2}}'),
        ("CASE.json", json.dumps({"a": list(range(1001))}).encode()),
        ("CASE.json", None),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_malformed_file_is_refused(tmp_path, name, content):
    os.mkfifo(tmp_path / name) if content is None else (tmp_path / name).write_bytes(content)
    with pytest.raises(ToolFailure) as failure:
        read_output(tmp_path, REFERENCE, {}, has_scale=True)
    assert failure.value.code == "invalid_output"


def test_nested_numbers_get_dotted_names_and_other_values_are_noted():
    content = (
        '\ufeff{"a": {"b": [1, 2.5]}, "µ >= 1": 3, "text": "4", "flag": true, "big": 1e999, "\\u0000": 5}'
    )
    numbers, notes = parse_numbers(content.encode())
    assert (numbers, len(notes)) == ({"a.b.0": 1, "a.b.1": 2.5, "µ >= 1": 3}, 4)


@settings(max_examples=40)
@given(json_values)
def test_every_measurement_is_finite_and_printable(value):
    numbers, _ = parse_numbers(json.dumps({"known": 1, "other": value}).encode())
    assert numbers["known"] == 1
    assert all(name.isprintable() and math.isfinite(number) for name, number in numbers.items())


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("command = []", "one.command"),
        ('command = ["cp"]\nsequences = ["dwi"]', "one.sequences.0"),
        ('command = ["cp"]\nlabels = { x = "tumor" }', "one.labels"),
        ('command = ["cp"]\nshell = true', "one.shell"),
        ('command = ["cp"]\nenv = { KEY = ["hunter2"] }', "one.env.KEY"),
    ],
)
def test_an_invalid_declaration_names_its_key_and_leaves_other_tools_usable(tmp_path, table, message):
    (tmp_path / "tools.toml").write_text(f'\ufeff[one]\r\n{table}\r\n[two]\r\ncommand = ["cp"]\r\n')
    with pytest.raises(BrainsieveError, match=message) as error:
        config.load_declaration(Settings(home=tmp_path), "one")
    assert "hunter2" not in str(error.value)
    assert config.list_installed_tools(Settings(home=tmp_path)) == ["two"]


def test_a_tools_weights_and_configuration_count_as_its_files_but_its_logs_do_not(tmp_path):
    (tmp_path / "results/fold_0").mkdir(parents=True)
    for name in (
        "results/fold_0/checkpoint_final.pth",
        "results/fold_0/log.txt",
        "a.yaml",
        "calls.log",
        "script",
    ):
        (tmp_path / name).touch()
    command = [
        "/bin/sh",
        f"{tmp_path}/script",
        f"--config={tmp_path}/a.yaml",
        f"{tmp_path}/calls.log",
        "x" * 9999,
    ]
    declaration = config.Declaration(command=command, env={"nnUNet_results": f"{tmp_path}/results"})

    names = {path.name for path in _iterate_tool_files(declaration, command)}

    assert names == {"sh", "script", "a.yaml", "checkpoint_final.pth"}


def test_an_input_file_is_valid_gzipped_nifti(tmp_path):
    voxels = np.random.default_rng(0).normal(size=(9, 50, 60))  # several blocks
    _write_nifti(tmp_path / "input.nii.gz", voxels, REFERENCE.affine)

    image = nibabel.Nifti1Image.from_bytes(gzip.decompress((tmp_path / "input.nii.gz").read_bytes()))

    assert np.array_equal(image.dataobj, voxels.T.astype(np.float32))
    assert np.allclose(image.get_qform(), AFFINE) and np.allclose(image.get_sform(), AFFINE)


def test_a_series_on_another_grid_is_resampled_by_position_after_its_motion():
    def build_ramp(shape, affine, to_reference):
        points_mm = transform_points(np.argwhere(np.ones(shape)), to_reference @ affine)
        return CohortImage(
            Volume((points_mm @ [1, 2, 3]).reshape(shape), affine, Series()), affine, None, to_reference
        )

    motion = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.1, 0.05), [2, -3, 1])
    reference = build_ramp((4, 5, 6), REFERENCE.affine, np.eye(4))
    moved = build_ramp((30, 32, 34), nibabel.affines.from_matvec(3 * np.eye(3), [-40] * 3), motion)

    assert resample_image(moved, reference) == pytest.approx(reference.volume.voxels, abs=1e-3)
