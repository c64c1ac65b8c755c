"""Which series are read, which can clear a study, and that no derived series or name hides a tumour."""

import json
import random
import shutil
import subprocess
import tarfile
from dataclasses import replace
from functools import cache

import nibabel
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import brainsieve
from brainsieve.demo.archive import write_nifti
from brainsieve.demo.dicom import write_series
from brainsieve.demo.heads import make_head
from brainsieve.ingest import find_studies, open_study
from brainsieve.models import load_model
from brainsieve.pipeline.clearance import PLAIN_T1_CAUTION, UNKNOWN_SEQUENCE_CAUTION
from brainsieve.pipeline.preprocessing import preprocess_series
from brainsieve.schema.findings import NO_TUMOR
from brainsieve.training.dataset import read_cases
from brainsieve.training.evaluation import evaluate
from tests.ingesting import edit_dicom_file
from tests.servers import find_program

SHAPE, ISOTROPIC_SHAPE, COARSE_SHAPE = (24, 160, 160), (78, 116, 116), (24, 80, 80)
REFORMAT = {"ImageType": ["DERIVED", "PRIMARY", "MPR"]}
NO_GEOMETRY = dict.fromkeys(("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"))
KEY_IMAGE = NO_GEOMETRY | {"ImageType": ["DERIVED", "SECONDARY"]}
GRADIENT_ECHO = {"ScanningSequence": "GR", "RepetitionTime": 8, "EchoTime": 3.7}
NO_TIMING = dict.fromkeys(("RepetitionTime", "EchoTime", "InversionTime"))
MISLEADING_NAMES = ["DWI", "ADC", "3D post perf", "NAV MAP", "MRA", "scout", "T1 pre", "PD", "sub", "MPR", ""]


@cache
def make_volume(sequence, tumor=None, shape=SHAPE):
    return make_head(6, sequence=sequence, tumor=tumor, shape=shape)[0]


def reslice(volume, shape, spacing_mm, angles_degrees=(0, 0, 0)):
    """Resample `volume` around its centre. The grid is axial, before it is rotated."""
    axes = Rotation.from_euler("xyz", angles_degrees, degrees=True).as_matrix()
    affine = np.eye(4)
    affine[:3, :3] = axes @ (volume.affine[:3, :3] / volume.spacing * spacing_mm)
    centre = volume.affine @ [*(np.array(volume.voxels.shape) - 1) / 2, 1]
    affine[:3, 3] = centre[:3] - affine[:3, :3] @ (np.array(shape) - 1) / 2
    to_source = np.linalg.solve(volume.affine, affine)
    voxels = ndimage.affine_transform(volume.voxels, to_source, output_shape=shape, order=1)
    return replace(volume, voxels=voxels, affine=affine)


def make_reformat(volume, angle_degrees=90):
    return reslice(volume, (36, 150, 150), (5, 1.5, 1.5), (angle_degrees, 0, 0))


def make_key_image(sequence, tumor):
    volume, mask = make_head(6, sequence=sequence, tumor=tumor)
    index = mask.sum(axis=(1, 2)).argmax() if tumor else 12
    return replace(volume, voxels=volume.voxels[index : index + 1])


def write_study(directory, *series):
    """Each of `series` is a volume and its attributes."""
    for number, (volume, tags) in enumerate(series, 1):
        own = {"SeriesNumber": number, "SeriesInstanceUID": f"1.2.3.{number}"}
        write_series(volume, directory / f"series-{number}", study="one", **own | tags)
    return directory


def scan_study(path):
    (result,) = brainsieve.scan(path)
    return result


def list_series_numbers(path):
    """Return the numbers of the series that preprocessing passes on, and the study's omissions as text."""
    (parts,), _ = find_studies([path])
    with open_study(parts) as study:
        uids = [series.crop.volume.series.uid for series in preprocess_series(study, brain_only=True)]
    return sorted(int(uid.rpartition(".")[2]) for uid in uids), " ".join(map(str, study.omissions))


@pytest.mark.parametrize(
    "tags",
    [
        {"SeriesDescription": "3D TFE GADO post perf"},
        {"SeriesDescription": "T1 FFE +C NAV MAP"},
        {"SeriesDescription": "3D GADO NAV", "AngioFlag": "Y"},
    ],
)
def test_a_doubtful_series_flags_a_study_and_clears_none(tmp_path, tags):
    enhanced = make_volume("t1c", "meningioma"), GRADIENT_ECHO | tags
    assert scan_study(write_study(tmp_path / "a", (make_volume("flair"), {}), enhanced)).label != NO_TUMOR
    result = scan_study(write_study(tmp_path / "b", (make_volume("t1c"), GRADIENT_ECHO | tags)))
    assert (result.status, result.reason_code) == ("skipped", "uncertain_sequence")


@pytest.mark.parametrize(
    "tags",
    [
        {"SeriesDescription": "DWI", "DiffusionBValue": 0},
        {"SeriesDescription": "isoDWI"},
        {"SeriesDescription": "nRCBV_reg", "ImageType": ["DERIVED", "SECONDARY"]} | NO_TIMING,
    ],
)
def test_diffusion_and_maps_are_left_out(tmp_path, tags):
    write_study(tmp_path, (make_volume("t1"), {}), (make_volume("t2", shape=COARSE_SHAPE), tags))
    assert list_series_numbers(tmp_path)[0] == [1]


def test_the_unweighted_images_of_a_nameless_diffusion_series_cannot_clear(tmp_path):
    for seed, b_value in enumerate((0, 1000)):
        tags = {"SeriesInstanceUID": "1.2.3.1", "SeriesDescription": None, "DiffusionBValue": b_value}
        write_series(make_head(seed, sequence="t2")[0], tmp_path / str(b_value), study="one", **tags)
    assert scan_study(tmp_path).reason_code == "uncertain_sequence"


def test_a_nameless_coarse_acquisition_cannot_clear_after_interpolation(tmp_path):
    write_nifti(reslice(make_volume("t2", shape=(24, 64, 64)), SHAPE, (6.5, 1.5, 1.5)), tmp_path / "c.nii")
    assert scan_study(tmp_path / "c.nii").reason_code == "uncertain_sequence"
    write_nifti(reslice(make_volume("t2", shape=(24, 64, 64)), SHAPE, (6.5, 1.4, 1.4)), tmp_path / "a.nii")
    write_nifti(make_volume("t2"), tmp_path / "b.nii")
    interpolated, native = scan_study(tmp_path / "a.nii"), scan_study(tmp_path / "b.nii")
    assert (interpolated.reason_code, native.label) == ("uncertain_sequence", NO_TUMOR)


def test_a_sidecar_leaves_out_a_file_that_has_no_telling_name(tmp_path):
    write_nifti(make_volume("t2"), tmp_path / "7.nii.gz")
    (tmp_path / "7.json").write_text(json.dumps({"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"]}))
    assert (
        scan_study(tmp_path).reason == scan_study(tmp_path / "7.nii.gz").reason == "diffusion imaging (DWI)"
    )


def test_contrast_that_only_the_pixels_suggest_keeps_the_caution(tmp_path):
    write_nifti(make_head(1, sequence="t1c")[0], tmp_path / "sub-1_T1w.nii")
    write_nifti(make_volume("t1"), tmp_path / "sub-2_acq-postop_T1w.nii")
    results = sorted(brainsieve.scan(tmp_path), key=lambda result: result.source)
    assert [(result.finding.sequences, result.finding.caution) for result in results] == [
        (["t1c"], UNKNOWN_SEQUENCE_CAUTION),
        (["t1"], PLAIN_T1_CAUTION),
    ]


@pytest.mark.parametrize(
    ("reformatted", "expected_numbers"),
    [(("t1", None), [2]), (("t1c", None), [1, 2]), (("t1", "glioma"), [1, 2]), (("t2", None), [1, 2])],
)
def test_a_reformat_is_dropped_only_if_its_pixels_repeat_the_original(
    tmp_path, reformatted, expected_numbers
):
    original = make_volume("t1", shape=ISOTROPIC_SHAPE)
    reformat = make_reformat(make_volume(*reformatted, shape=ISOTROPIC_SHAPE))
    reformat = replace(reformat, voxels=reformat.voxels * 3, series=original.series)  # the same header
    write_study(tmp_path, (reformat, REFORMAT), (original, {}))
    assert list_series_numbers(tmp_path)[0] == expected_numbers


def test_a_reformat_that_is_all_there_is_can_flag(tmp_path):
    reformat = make_reformat(make_volume("flair", "glioma", ISOTROPIC_SHAPE), 0)
    assert scan_study(write_study(tmp_path, (reformat, REFORMAT))).label not in (NO_TUMOR, None)


def test_a_key_image_blocks_no_clearance_and_flags_if_its_sequence_was_not_read(tmp_path):
    healthy = make_volume("flair"), {}
    repeated, enhanced = (
        (make_key_image("flair", None), KEY_IMAGE),
        (make_key_image("t1c", "glioma"), KEY_IMAGE),
    )
    assert scan_study(write_study(tmp_path / "a", healthy, repeated)).label == NO_TUMOR
    assert scan_study(write_study(tmp_path / "b", healthy, enhanced)).label not in (NO_TUMOR, None)
    untimed = enhanced[0], KEY_IMAGE | NO_TIMING | {"SeriesDescription": "key image post gad"}
    assert scan_study(write_study(tmp_path / "d", healthy, untimed)).label not in (NO_TUMOR, None)
    assert "no geometry" in scan_study(write_study(tmp_path / "c", repeated)).reason


@pytest.mark.parametrize(
    ("sequence", "tags", "expected_numbers", "omission"),
    [
        ("t2", {"SeriesDescription": "AX T2 C-SPINE"}, [1], "the header says spine"),
        ("t1", {"SeriesDescription": None}, [1], "as in a localizer"),
        ("t1c", {"SeriesDescription": None}, [1, 2, 2, 2, 2], ""),
    ],
)
def test_angled_slices_block_no_clearance(tmp_path, sequence, tags, expected_numbers, omission):
    write_study(tmp_path, (make_volume("flair"), {}))
    for angle in range(4):
        slab = reslice(make_volume(sequence), (3, 160, 160), (5, 1.44, 1.44), (3 * angle, 0, 0))
        own = {"SeriesNumber": 2, "SeriesInstanceUID": "1.2.3.2"}
        files = write_series(slab, tmp_path / f"angle-{angle}", study="one", **own | tags)
        for number, file in enumerate(files, 3 * angle + 1):
            edit_dicom_file(file, InstanceNumber=number, SOPInstanceUID=f"1.2.3.2.{number}")
    numbers, omissions = list_series_numbers(tmp_path)
    assert numbers == expected_numbers and omission in omissions
    assert scan_study(tmp_path).label == NO_TUMOR


def test_two_visits_named_t1_and_t2(tmp_path):
    for visit, size in ((1, 0.8), (2, 1.1)):
        write_nifti(make_head(6, tumor="glioma", size=size)[0], tmp_path / f"pat7_t{visit}.nii")
    result = scan_study(tmp_path)
    assert [series.sequence for series in result.finding.series] == ["flair", "flair"]
    assert any("may be two visits" in note for note in result.finding.notes)

    sidecar = json.dumps({"RepetitionTime": 9, "EchoTime": 0.11, "InversionTime": 2.5})
    for visit in (1, 2):
        (tmp_path / f"pat7_t{visit}.json").write_text(sidecar)
        shutil.copy(tmp_path / f"pat7_t{visit}.nii", tmp_path / f"pat8_t{visit}.nii")
    assert sorted(parts[0].files for parts in find_studies([tmp_path])[0]) == [1, 1, 2]
    write_nifti(make_volume("flair"), tmp_path / "pat8_t3.nii")
    assert {part.files for parts in find_studies([tmp_path])[0] for part in parts} == {1}


@pytest.mark.slow
def test_evaluate_reads_every_series_of_a_directory_as_a_scan_does(tmp_path):
    enhanced = make_volume("t1c", "meningioma", (30, 192, 192))
    flair, flair_mask = make_volume("flair"), make_head(6, tumor="meningioma")[1]
    write_study(tmp_path / "dicom", (flair, {}), (enhanced, {}))
    write_nifti(replace(flair, voxels=flair_mask.astype(np.uint8)), tmp_path / "mask.nii")
    for volume in (flair, enhanced):
        write_nifti(volume, tmp_path / f"b_{volume.series.sequence}.nii")
    rows = ["dicom,mask.nii,a,meningioma", "b_flair.nii,,b,meningioma", "b_t1c.nii,,b,meningioma"]
    (tmp_path / "list.csv").write_text("\n".join(["image,mask,patient,label", *rows]))
    directory, files = (
        item for item in evaluate(read_cases(tmp_path / "list.csv"), load_model()) if item.whole
    )
    result = scan_study(tmp_path / "dicom")
    assert result.label != NO_TUMOR and directory.dice > 0.5
    assert (directory.label, directory.tumor_volume_ml) == (result.label, result.finding.tumor_volume_ml)
    assert files.label == result.label


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_no_order_name_map_or_reformat_clears_a_flagged_dicom_study(tmp_path, seed):
    rng = random.Random(seed)
    plain, enhanced = make_volume("t1", shape=ISOTROPIC_SHAPE), make_volume("t1c", "glioma", ISOTROPIC_SHAPE)
    timing = rng.choice([{}, GRADIENT_ECHO, NO_TIMING]) | rng.choice([{}, {"ContrastBolusAgent": None}])
    if rng.random() < 0.5:  # the original after contrast was not archived
        enhanced, timing = reslice(enhanced, (36, 150, 150), (4, 1.5, 1.5)), timing | REFORMAT
    series = [
        (make_volume("flair"), {}),
        (plain, {"SeriesDescription": rng.choice(["T1", *MISLEADING_NAMES])}),
        (enhanced, timing | {"SeriesDescription": MISLEADING_NAMES[seed]}),
        (make_volume("t2", shape=COARSE_SHAPE), {"SeriesDescription": rng.choice(["ADC", "rCBV", ""])}),
        (make_reformat(plain, rng.uniform(0, 90)), REFORMAT),
    ]
    rng.shuffle(series)
    assert scan_study(write_study(tmp_path, *series)).label not in (NO_TUMOR, None)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["t1", "t2", "adc", "dwi", "swi", "T1map", "ct", "bold"])
def test_no_file_name_clears_a_flagged_case(tmp_path, suffix):
    write_nifti(make_volume("flair"), tmp_path / "case_flair.nii")
    write_nifti(make_volume("t1c", "meningioma"), tmp_path / f"case_{suffix}.nii")
    write_nifti(make_volume("t2", shape=COARSE_SHAPE), tmp_path / "case_cbv.nii")
    assert scan_study(tmp_path).label not in (NO_TUMOR, None)


def extract_archive(archive_path, directory):
    with tarfile.open(archive_path) as archive:
        archive.extractall(directory, filter="data")


@pytest.mark.slow
def test_real_converted_diffusion_perfusion_and_maps_are_skipped_under_any_name(shared, tmp_path):
    extract_archive(shared / "faults/converted.tar.xz", tmp_path)
    extract_archive(shared / "dicom/codecs-siemens-mosaic.tar.xz", tmp_path / "mosaic")
    files = [*(tmp_path / "converted").glob("*.nii*"), *tmp_path.glob("mosaic/*/expected.nii.gz")]
    for directory in ("named", "nameless"):
        (tmp_path / directory).mkdir()
        for index, file in enumerate(files):
            name = file.name if directory == "named" else f"{index}{''.join(file.suffixes)}"
            shutil.copy(file, tmp_path / directory / name)
    for directory, count in (("converted", 9), ("named", 10), ("nameless", 10)):
        assert [result.status for result in brainsieve.scan(tmp_path / directory)] == ["skipped"] * count


@pytest.mark.slow
def test_a_real_nameless_fa_map_is_left_out_after_interpolation(shared, tmp_path):
    extract_archive(shared / "dicom/skip-dwi-canon-enhanced.tar.xz", tmp_path)
    subprocess.run(
        [find_program("dcm2niix"), "-z", "n", "-f", "dti", tmp_path], check=True, capture_output=True
    )
    image = nibabel.load(tmp_path / "dti.nii")
    signal, (x, y, z) = image.get_fdata().clip(1), np.loadtxt(tmp_path / "dti.bvec")
    products = np.c_[x * x, y * y, z * z, 2 * x * y, 2 * x * z, 2 * y * z]
    design = np.c_[np.ones(len(x)), -np.loadtxt(tmp_path / "dti.bval")[:, None] * products]
    tensors = (np.log(signal) @ np.linalg.pinv(design).T)[..., [[1, 4, 5], [4, 2, 6], [5, 6, 3]]]
    eigenvalues = np.linalg.eigvalsh(tensors).clip(1e-9)
    anisotropy = np.sqrt(1.5 * eigenvalues.var(axis=-1) / np.square(eigenvalues).mean(axis=-1))
    anisotropy *= signal.mean(axis=-1) > 0.25 * np.percentile(signal.mean(axis=-1), 95)
    for factor in (2, 3):
        voxels = ndimage.zoom(anisotropy, (factor, factor, 1)).clip(0).astype(np.float32)
        affine = image.affine @ np.diag([1 / factor, 1 / factor, 1, 1])
        nibabel.save(nibabel.Nifti1Image(voxels, affine), tmp_path / "7.nii")
        assert scan_study(tmp_path / "7.nii").reason_code == "not_structural"


@pytest.mark.slow
def test_real_proton_density_keeps_the_caution_with_or_without_its_header(shared, tmp_path):
    extract_archive(shared / "dicom/brain-ge-pd-oblique.tar.xz", tmp_path)
    (parts,), _ = find_studies([dicom_directory := tmp_path / "brain-ge-pd-oblique/input"])
    with open_study(parts) as study:
        write_nifti(study.candidates[0].load(), tmp_path / "scan.nii")
    for result in map(scan_study, (dicom_directory, tmp_path / "scan.nii")):
        assert (result.finding.sequences, result.finding.caution) == (["unknown"], UNKNOWN_SEQUENCE_CAUTION)
