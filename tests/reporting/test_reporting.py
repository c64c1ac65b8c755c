"""DICOM SEG and SR: valid by dciodvfy, and on the very voxels of the source."""

import subprocess
import tarfile
import warnings
from dataclasses import replace
from datetime import datetime

import highdicom as hd
import numpy as np
import pydicom
import pytest
from pydicom.sr.codedict import codes
from scipy.spatial.transform import Rotation

from brainsieve import ingest
from brainsieve.anatomy.lesions import Geometry, measure_lesions
from brainsieve.demo.dicom import write_series
from brainsieve.errors import Skipped, Unreadable
from brainsieve.imaging.measuring import compute_volume_ml, measure_areas
from brainsieve.imaging.volume import Volume
from brainsieve.ingest.dicom.study import read_source_frames
from brainsieve.reporting import build_measurement_report, build_segmentation
from brainsieve.schema.findings import Finding, Series
from tests.ingesting import load_study
from tests.servers import find_program

CREATED_AT = datetime(2025, 3, 4, 5, 6, 7)
SHAPE = (7, 21, 27)  # the pixels of a frame do not fill whole bytes
SPACING = (5, 0.9, 0.7)
AXIAL = np.array([[0, 0, -1], [0, -1, 0], [1, 0, 0]])
PLANES = {
    "axial": AXIAL,
    "axial, head first": AXIAL * [-1, 1, 1],
    "sagittal": np.array([[1, 0, 0], [0, 0, -1], [0, -1, 0]]),
    "coronal": np.array([[0, 0, -1], [1, 0, 0], [0, -1, 0]]),
    "oblique": Rotation.from_euler("xyz", (17, -24, 9), degrees=True).as_matrix() @ AXIAL,
}


class Case:
    """A series on disk with two lesions, apart and off centre, and its SEG and SR as read from files."""

    def __init__(self, folder, plane="axial", *, label="glioma", enhanced=False, **tags):
        self.affine = np.eye(4)
        self.affine[:3] = np.c_[PLANES[plane] * SPACING, (31.5, -12.25, 8)]
        self.mask = np.zeros(SHAPE, bool)
        self.mask[1:3, 2:9, 3:6] = self.mask[5, 15:17, 18:26] = True
        volume = Volume(self.mask * 500 + 20, self.affine, Series("flair"))
        with warnings.catch_warnings(action="ignore"):
            self.files = write_series(volume, folder / "source", enhanced=enhanced, **tags)
        self.sources = [pydicom.dcmread(file, stop_before_pixels=True) for file in self.files]
        self.frames = [(source, None) for source in self.sources]
        if enhanced:
            self.frames = [(self.sources[0], number + 1) for number in range(SHAPE[0])]
        self.parts, centred = None, self.affine.copy()
        centred[:3, 3] = -self.affine[:3, :3] @ (3, 10, 13)
        self.finding = Finding(
            label=label,
            tumor_probability=0.97,
            probabilities={"no_tumor": 0.03, label: 0.97},
            **measure_areas(self.mask, 1, self.affine),
            tumor_volume_ml=compute_volume_ml(self.mask.sum(), SHAPE, self.affine),
            psnr=30.0,
            mse=2.0,
            key_slice=1,
            lesions=measure_lesions(self.mask, Geometry(self.affine, centred, sides=True)),
            features={},
            series=[volume.series],
            method="network",
            model_checksum="ab" * 32,
            notes=["left out a localizer"],
        )
        self.written = [folder / "seg.dcm", folder / "sr.dcm"]
        self.write()

    def write(self):
        for dataset, file in zip(self.build(), self.written, strict=True):
            dataset.save_as(file)
        self.seg, self.sr = hd.seg.segread(self.written[0]), hd.sr.srread(self.written[1])

    def build(self, made=CREATED_AT):
        seg = build_segmentation(
            self.frames, Volume(self.mask, self.affine, Series()), self.finding, made, self.parts
        )
        return seg, build_measurement_report(seg, self.finding, made)

    def errors(self):
        checks = [
            subprocess.run([find_program("dciodvfy"), file], capture_output=True) for file in self.written
        ]
        lines = b"".join(check.stderr for check in checks).decode(errors="replace").splitlines()
        assert {"Segmentation", "ComprehensiveSR"} <= set(lines)
        return [line for line in lines if "Error" in line]

    def mask_by_position(self, tolerance=1e-3):
        """Places each frame by its own geometry alone, without highdicom."""
        seg = pydicom.dcmread(self.written[0])
        shared = seg.SharedFunctionalGroupsSequence[0]
        across, down = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
        row_mm, column_mm = shared.PixelMeasuresSequence[0].PixelSpacing
        mask = np.zeros_like(self.mask)
        for pixels, group in zip(
            seg.pixel_array.reshape(-1, seg.Rows, seg.Columns),
            seg.PerFrameFunctionalGroupsSequence,
            strict=True,
        ):
            rows, columns = np.nonzero(pixels)
            origin = np.array(group.PlanePositionSequence[0].ImagePositionPatient)
            lps = origin + np.outer(rows * row_mm, down) + np.outer(columns * column_mm, across)
            indices = (np.c_[lps * (-1, -1, 1), np.ones(len(lps))] @ np.linalg.inv(self.affine).T)[:, :3]
            np.testing.assert_allclose(indices, np.rint(indices), atol=tolerance)
            mask[tuple(np.rint(indices).astype(int).T)] = True
        return mask

    def mask_by_reference(self):
        uids = [source.SOPInstanceUID for source in self.sources]
        if len(uids) > 1:
            return self.seg.get_pixels_by_source_instance(uids)[..., 0]
        numbers = range(1, SHAPE[0] + 1)
        return self.seg.get_pixels_by_source_frame(uids[0], numbers, assert_missing_frames_are_empty=True)[
            ..., 0
        ]


def check_viewer_requirements(case):
    """Assert what the SR loaders of 3D Slicer and OHIF assume, according to their source code."""

    def list_children(item, name):
        return [
            child
            for child in item.ContentSequence
            if child.ConceptNameCodeSequence[0].CodeValue == name.value
        ]

    report = pydicom.dcmread(case.written[1])
    (library,) = list_children(report, codes.DCM.ImageLibrary)
    (library_group,) = list_children(library, codes.DCM.ImageLibraryGroup)
    assert [
        item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID
        for item in library_group.ContentSequence
        if item.ValueType == "IMAGE"
    ] == [source.SOPInstanceUID for source in case.sources]
    (container,) = list_children(report, codes.DCM.ImagingMeasurements)
    for group, segment in zip(container.ContentSequence, case.seg.SegmentSequence, strict=True):
        assert segment.TrackingUID == list_children(group, codes.DCM.TrackingUniqueIdentifier)[0].UID
        measurements = [item for item in group.ContentSequence if item.ValueType == "NUM"]
        assert list_children(group, codes.SCT.Volume) == measurements[:1]
        assert all(item.ContentSequence for item in measurements)


@pytest.mark.parametrize("enhanced", [False, True], ids=["classic", "enhanced"])
@pytest.mark.parametrize("plane", PLANES)
def test_objects_are_valid_and_on_the_source_grid(tmp_path, plane, enhanced):
    case = Case(tmp_path, plane, enhanced=enhanced)
    np.testing.assert_array_equal(case.mask_by_position(), case.mask)
    np.testing.assert_array_equal(case.mask_by_reference(), case.mask)
    assert case.seg.FrameOfReferenceUID == case.sources[0].FrameOfReferenceUID
    assert case.errors() == []


@pytest.mark.parametrize("enhanced", [False, True], ids=["classic", "enhanced"])
def test_fault_22_an_anonymised_source_is_repaired(tmp_path, enhanced):
    removed = ["FrameOfReferenceUID", "PatientName", "PatientID", "AccessionNumber", "StudyID", "StudyTime"]
    damaged = {"PatientBirthDate": "ANONYMOUS", "StudyDate": "00000000", "PatientSex": "0000"}
    tags = dict.fromkeys(removed) | damaged | {"SOPClassUID": "2.25.1234", "PatientIdentityRemoved": "YES"}
    case = Case(tmp_path, "oblique", enhanced=enhanced, **tags)
    np.testing.assert_array_equal(case.mask_by_position(), case.mask)
    assert case.seg.StudyInstanceUID == case.sources[0].StudyInstanceUID
    assert case.seg.PatientIdentityRemoved == "YES"
    assert case.errors() == []


def test_seg_and_sr_belong_to_the_source_study_and_are_marked_as_research(tmp_path):
    case = Case(tmp_path, SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Zoë", IssuerOfPatientID="H")
    for result in (case.seg, case.sr):
        for keyword in ("StudyInstanceUID", "PatientID", "IssuerOfPatientID", "AccessionNumber", "StudyDate"):
            assert result.get(keyword) == case.sources[0].get(keyword)
        assert result.PatientName == "Müller^Zoë"
        assert result.SeriesDescription.startswith("RESEARCH ONLY")
        assert result.ContentQualification == "RESEARCH"
    assert (case.sr.VerificationFlag, case.sr.PreliminaryFlag) == ("UNVERIFIED", "PRELIMINARY")


def test_sr_contains_the_measurements_of_the_finding(tmp_path):
    case = Case(tmp_path)
    (tumour,) = case.sr.content.get_volumetric_roi_measurement_groups()
    values = {measurement.name.meaning: measurement.value for measurement in tumour.get_measurements()}
    assert values["Volume"] == pytest.approx(58 * 5 * 0.9 * 0.7 / 1000, abs=1e-3)
    assert values["Area"] == pytest.approx(21 * 0.9 * 0.7)
    assert values["Certainty of Finding"] == values["Probability of glioma"] == 97
    assert [item.value.meaning for item in tumour.get_qualitative_evaluations()] == ["glioma"]
    assert tumour.referenced_segment.referenced_sop_instance_uid == case.seg.SOPInstanceUID
    assert tumour.tracking_uid == case.seg.SegmentSequence[0].TrackingUID
    axes = [item for item in tumour.get_measurements() if item.name.meaning.endswith("long axis")]
    assert [item.finding_sites[0].laterality for item in axes] == [codes.SCT.Right, codes.SCT.Left]
    assert [values["Lesion 1 long axis"], values["Lesion 2 long axis"]] == pytest.approx(
        [lesion.longest_diameter_mm for lesion in case.finding.lesions], abs=1e-3
    )


def test_custom_class_name_is_encoded_as_text(tmp_path):
    case = Case(tmp_path, label="métastase \\ carcinome bronchique à petites cellules, " * 2)
    assert case.errors() == []
    check_viewer_requirements(case)


def test_uids_depend_on_the_result_and_not_on_the_time(tmp_path):
    case = Case(tmp_path)

    def uids():
        objects = case.build(datetime.now())
        return {uid for each in objects for uid in (each.SeriesInstanceUID, each.SOPInstanceUID)}

    first = uids()
    assert len(first) == 4
    assert first == uids() >= {case.seg.SOPInstanceUID, case.sr.SOPInstanceUID}
    case.finding = replace(case.finding, model_checksum="cd" * 32)
    other_model = uids()
    case.mask[0, 0, 0] = True
    assert len(first | other_model | uids()) == 12


def test_mismatched_or_empty_mask_is_rejected(tmp_path):
    case = Case(tmp_path)
    mask_volume = Volume(case.mask, case.affine, Series())
    for frames in (case.frames[1:], case.frames[::-1]):
        with pytest.raises(Unreadable, match="changed since"):
            build_segmentation(frames, mask_volume, case.finding, CREATED_AT)
    with pytest.raises(Skipped, match="no outline"):
        build_segmentation(
            case.frames, replace(mask_volume, voxels=np.zeros(SHAPE)), case.finding, CREATED_AT
        )


@pytest.mark.parametrize(
    "name",
    [
        "brain-ge-pd-oblique",
        "derived-localizer-and-duplicate",
        "derived-mixed-syntaxes-utf8",
        "geom-ge-implicit",
        "geom-non-square-pixels",
        "geom-philips-enhanced-with-raw",
        "geom-siemens-enhanced",
    ],
)
def test_real_series_give_valid_objects_on_their_own_voxels(shared, tmp_path, name):
    with tarfile.open(shared / "dicom" / f"{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (parts,), _ = ingest.find_studies([tmp_path / name / "input"])
    volume = load_study(parts).volumes[0]
    case = Case(tmp_path)
    case.affine, case.mask = volume.affine, volume.voxels > np.percentile(volume.voxels, 99)
    case.frames = read_source_frames(parts, volume.series)
    case.write()
    np.testing.assert_array_equal(case.mask_by_position(tolerance=0.2), case.mask)
    # One source has illegal UIDs, and references to it must repeat them.
    assert [error for error in case.errors() if 'root for UID - "0.0.0.0' not in error] == []


@pytest.mark.parametrize(
    "tags",
    [
        {"StudyInstanceUID": "9f86d081884c7d65", "SeriesInstanceUID": "e3b0c44298fc1c14"},
        {"FrameOfReferenceUID": "REMOVED", "AccessionNumber": "A" * 40, "StudyID": "B" * 40},
        {"PatientID": "one\\two", "PatientName": "a^b^c^d^e^f^g", "ReferringPhysicianName": "x\\y"},
        {"PatientName": "one\\two"},
        {"PatientBirthDate": "19990231", "StudyDate": "20200101-", "StudyTime": "12:30:00"},
        {"StudyTime": "1230-1240", "LossyImageCompression": "01"},
    ],
)
def test_nonconformant_identifiers_are_copied_verbatim(tmp_path, tags):
    with warnings.catch_warnings(action="ignore"):
        case = Case(tmp_path, **tags)
        for keyword in ("StudyInstanceUID", "PatientID", "AccessionNumber"):
            assert case.seg.get(keyword) == case.sr.get(keyword) == case.sources[0].get(keyword)
    np.testing.assert_array_equal(case.mask_by_position(), case.mask)


def test_the_patient_id_is_taken_from_a_slice_that_has_it(tmp_path):
    case = Case(tmp_path, PatientID="P1")
    case.sources[0].PatientID = ""
    assert [dataset.PatientID for dataset in case.build()] == ["P1", "P1"]


def test_each_sub_region_has_a_segment_and_a_volume(tmp_path):
    case = Case(tmp_path)
    case.parts = case.mask * np.uint8(2)
    case.parts[1, 2:9, 3:6], case.parts[2, 2:9, 3:6] = 1, 3
    case.finding = replace(case.finding, core_volume_ml=0.5, enhancing_volume_ml=0.25, edema_volume_ml=0.125)
    case.write()
    assert case.errors() == []
    check_viewer_requirements(case)
    uids = [source.SOPInstanceUID for source in case.sources]
    pixels = case.seg.get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True)
    expected = [np.isin(case.parts, labels) for labels in ((1, 2, 3), (1, 3), (3,), (2,))]
    np.testing.assert_array_equal(np.moveaxis(pixels, -1, 0), expected)
    groups = case.sr.content.get_volumetric_roi_measurement_groups()[1:]
    assert {group.tracking_identifier: group.get_measurements()[0].value for group in groups} == {
        "Tumour core": 0.5,
        "Enhancing tumour": 0.25,
        "Oedema": 0.125,
    }
