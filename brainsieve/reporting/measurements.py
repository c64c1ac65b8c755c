"""A finding as a TID 1500 measurement report.

Two viewers need more than the template does:

- 3D Slicer pairs the measurement groups with the SEG's segments by index, and fills a table by position, with
  the columns of the first group. It reads each concept name's `CodeValue`, never its `LongCodeValue`.
- Some versions of OHIF require an Image Library, and a child item in each numeric measurement.
"""

import zlib
from collections.abc import Iterator, Sequence
from datetime import datetime
from urllib.parse import quote

import highdicom as hd
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from brainsieve.reporting.identity import (
    PRODUCT,
    RESEARCH_ONLY,
    build_common_attributes,
    derive_uid,
    format_algorithm_name,
)
from brainsieve.reporting.segmentation import PART_SEGMENTS
from brainsieve.schema.findings import Finding, Lesion
from brainsieve.schema.records import LabelSource

SERIES_NUMBER = 9902
CODING_SCHEME = "99BRAINSIEVE"  # private coding scheme: a model's class is not a histological diagnosis

_LAYOUT_REVISION = 2  # part of the UIDs, since one instance UID must not have two contents
_MAX_CODE_VALUE_LENGTH = 16
_MILLILITRE = Code("ml", "UCUM", "milliliter")
_PERCENT = Code("%", "UCUM", "percent")
_LATERALITY_CODES = {"left": codes.SCT.Left, "right": codes.SCT.Right}


def build_measurement_report(
    segmentation: hd.seg.Segmentation,
    finding: Finding,
    created_at: datetime,
    *,
    label_source: LabelSource = LabelSource.MODEL,
    model_label: str | None = None,
) -> sr.ComprehensiveSR:
    """Build an SR with a measurement group for each segment of `segmentation`.

    `finding.label` is the final label. The first group has it and its `label_source` unless that is the
    model; then `model_label`, which defaults to the final label; the class probabilities; and the lesions'
    measurements. The report refers to `segmentation`, so a viewer needs both.
    """
    source_images = _list_source_images(segmentation)
    device = sr.DeviceObserverIdentifyingAttributes(
        derive_uid(finding.model_checksum), name=PRODUCT, model_name=format_algorithm_name(finding)
    )
    report = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device)),
        procedure_reported=codes.CID100.MRIUnspecifiedBodyRegion,
        imaging_measurements=[
            _build_tumor_group(segmentation, finding, label_source, model_label or finding.label),
            *_build_part_groups(segmentation, finding),
        ],
    )
    report[0].ContentSequence.insert(-1, _build_image_library(source_images))  # before the measurements
    # A PACS ignores an object whose UID it already has.
    seed = derive_uid(segmentation.SOPInstanceUID, label_source, _LAYOUT_REVISION)
    return sr.ComprehensiveSR(
        [segmentation, *source_images],
        report,
        is_complete=True,
        coding_schemes=[
            hd.coding_schemes.CodingSchemeIdentificationItem(CODING_SCHEME, f"{PRODUCT} model classes")
        ],
        **build_common_attributes(seed, "measurements", SERIES_NUMBER, finding, created_at),
    )


def _build_tumor_group(
    segmentation: hd.seg.Segmentation, finding: Finding, label_source: LabelSource, model_label: str
) -> sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
    segment = segmentation.SegmentSequence[0]
    measurements = [
        *_build_optional_measurement(codes.SCT.Volume, finding.tumor_volume_ml, _MILLILITRE),
        *_build_optional_measurement(
            codes.SCT.Area, finding.tumor_area_mm2, codes.UCUM.SquareMillimeter, derivation=codes.SCT.Maximum
        ),
        *_build_optional_measurement(codes.DCM.CertaintyOfFinding, 100 * finding.tumor_probability, _PERCENT),
    ]
    for label, probability in finding.probabilities.items():
        name = _build_concept_name(f"p.{label}", f"Probability of {label}")
        measurements += _build_optional_measurement(name, 100 * probability, _PERCENT)
    for lesion_number, lesion in enumerate(finding.lesions, 1):
        measurements += _build_lesion_measurements(lesion_number, lesion)
    labels = [("label", "Model label", model_label)]
    if label_source != LabelSource.MODEL:
        labels[:0] = [
            ("final_label", "Final label", finding.label),
            ("label_source", "Final label source", str(label_source)),
        ]
    group = sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(segment.TrackingUID, segment.TrackingID),
        referenced_segment=_build_segment_reference(segmentation, segment),
        finding_type=codes.SCT.Neoplasm,
        finding_sites=[sr.FindingSite(codes.SCT.Brain)],
        algorithm_id=sr.AlgorithmIdentification(format_algorithm_name(finding), finding.model_checksum),
        measurements=measurements,
        qualitative_evaluations=[
            sr.QualitativeEvaluation(_build_concept_name(code, meaning), _build_private_code(value, value))
            for code, meaning, value in labels
        ],
    )
    for comment in (RESEARCH_ONLY, *finding.notes):
        group[0].ContentSequence.append(sr.TextContentItem(codes.DCM.Comment, comment, "CONTAINS"))
    return group


def _build_part_groups(
    segmentation: hd.seg.Segmentation, finding: Finding
) -> Iterator[sr.VolumetricROIMeasurementsAndQualitativeEvaluations]:
    parts = {part.name: part for part in PART_SEGMENTS}
    for segment in segmentation.SegmentSequence[1:]:
        part = parts[str(segment.TrackingID)]
        yield sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
            sr.TrackingIdentifier(segment.TrackingUID, segment.TrackingID),
            referenced_segment=_build_segment_reference(segmentation, segment),
            finding_type=part.property_type,
            measurements=_build_optional_measurement(
                codes.SCT.Volume, getattr(finding, part.volume_field), _MILLILITRE
            ),
        )


def _build_segment_reference(segmentation: hd.seg.Segmentation, segment: Dataset) -> sr.ReferencedSegment:
    series = sr.SourceSeriesForSegmentation(segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID)
    return sr.ReferencedSegment(
        segmentation.SOPClassUID, segmentation.SOPInstanceUID, segment.SegmentNumber, source_series=series
    )


def _build_image_library(images: Sequence[Dataset]) -> sr.ContainerContentItem:
    """Build TID 1600. `sr.ImageLibrary` would need descriptors that anonymised images may lack."""
    group = sr.ContainerContentItem(codes.DCM.ImageLibraryGroup, relationship_type="CONTAINS")
    group.ContentSequence = sr.ContentSequence(
        [
            sr.CodeContentItem(codes.DCM.Modality, codes.DCM.MagneticResonance, "HAS ACQ CONTEXT"),
            *(
                sr.ImageContentItem(
                    codes.SCT.Source, image.SOPClassUID, image.SOPInstanceUID, relationship_type="CONTAINS"
                )
                for image in images
            ),
        ]
    )
    library = sr.ContainerContentItem(codes.DCM.ImageLibrary, relationship_type="CONTAINS")
    library.ContentSequence = sr.ContentSequence([group])
    return library


def _build_lesion_measurements(lesion_number: int, lesion: Lesion) -> Iterator[sr.Measurement]:
    """The names are private, so that a reader cannot mistake a lesion's volume for the segment's."""
    for code, meaning, value, unit in (
        ("volume", "volume", lesion.volume_ml, _MILLILITRE),
        ("long", "long axis", lesion.longest_diameter_mm, codes.UCUM.Millimeter),
        ("short", "short axis", lesion.perpendicular_diameter_mm, codes.UCUM.Millimeter),
    ):
        name = _build_concept_name(f"lesion{lesion_number}.{code}", f"Lesion {lesion_number} {meaning}")
        yield from _build_optional_measurement(name, value, unit, side=lesion.side)


def _build_optional_measurement(
    name: Code, value: float | None, unit: Code, *, derivation: Code | None = None, side: str | None = None
) -> list[sr.Measurement]:
    """Return a list with one measurement, rounded to 3 decimals; an empty list if `value` is None."""
    if value is None:
        return []
    site = sr.FindingSite(codes.SCT.Brain, laterality=_LATERALITY_CODES.get(side or ""))
    return [sr.Measurement(name, round(value, 3), unit, derivation=derivation, finding_sites=[site])]


def _build_concept_name(value: str, meaning: str) -> Code:
    """Return a private code that fits `CodeValue`. A longer `value` is replaced by its CRC-32."""
    is_short = len(quote(value)) <= _MAX_CODE_VALUE_LENGTH
    return _build_private_code(value if is_short else f"crc.{zlib.crc32(value.encode()):08x}", meaning)


def _build_private_code(value: str, meaning: str) -> Code:
    """Return a code of the private scheme. `meaning` is made one DICOM value of at most 64 bytes."""
    return Code(quote(value), CODING_SCHEME, meaning.replace("\\", "/").encode()[:64].decode(errors="ignore"))


def _list_source_images(segmentation: Dataset) -> list[Dataset]:
    """Return a dataset with the UIDs of each instance that `segmentation` references."""
    series = segmentation.ReferencedSeriesSequence[0]
    images = []
    for reference in series.ReferencedInstanceSequence:
        images.append(image := Dataset())
        image.StudyInstanceUID = segmentation.StudyInstanceUID
        image.SeriesInstanceUID = series.SeriesInstanceUID
        image.SOPClassUID = reference.ReferencedSOPClassUID
        image.SOPInstanceUID = reference.ReferencedSOPInstanceUID
    return images
