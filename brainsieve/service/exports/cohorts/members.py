"""One study of a cohort: its metadata, its series reloaded from their source, and its masks."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from brainsieve.anatomy.defacing import remove_face
from brainsieve.db.queries.views import StudyView
from brainsieve.db.record import analyses, tool_results
from brainsieve.errors import Unreadable
from brainsieve.imaging.intensities import TEXT_REMOVED_NOTE
from brainsieve.imaging.volume import Array, Volume, transform_points
from brainsieve.ingest import Study
from brainsieve.ingest.records import unpack_payload
from brainsieve.pipeline.preprocessing import PreprocessedSeries, preprocess_series
from brainsieve.redaction.cleaning import redact_volume
from brainsieve.schema.findings import NO_TUMOR, SEQUENCE_DISPLAY_NAMES, SequenceName, Series
from brainsieve.schema.scores import Matrix
from brainsieve.schema.tools import TOOL_AUTHOR_PREFIX, is_reviewer
from brainsieve.service.context import Service
from brainsieve.service.exports.omissions import Excluded
from brainsieve.service.inputs import load_analysis_parts, load_stored_masks, open_study
from brainsieve.service.presenters.studies import Json
from brainsieve.service.tools.masks import load_labels


@dataclass(frozen=True, eq=False)
class CohortImage:
    """A series with its geometry.

    `affine` (4, 4) maps voxel indices to patient coordinates in mm, after any correction of the header.
    `to_atlas` (4, 4) maps those to atlas coordinates, and is None if the head was not located.
    `to_reference` (4, 4) maps them to the reference series', and is None if only a registration can tell.
    """

    volume: Volume
    affine: Array
    to_atlas: Array | None
    to_reference: Array | None


@dataclass(frozen=True, eq=False)
class ToolMask:
    """A tool's label map, with the shape of the reference series' voxels, and its labels' names."""

    tool: str
    labels: Array
    label_names: dict[str, str]


@dataclass(frozen=True, eq=False)
class CohortStudy:
    """A study's images, reference series first.

    `mask` and `parts` (the sub-region labels) have the shape of the first image's voxels. `left_out` has a
    reason for each omitted series, and `cleaned` a note for each series from which text was removed.
    """

    images: list[CohortImage]
    mask: Array | None
    parts: Array | None
    left_out: list[str]
    cleaned: list[str]
    tool_masks: Sequence[ToolMask] = ()


@dataclass(frozen=True)
class StudyMetadata:
    """The fields of a study that cohort layouts write, pseudonymised if the cohort is.

    `final_label` is the study's answer, and `label` that of its analysis.
    """

    id: int
    patient: int | None
    patient_id: str | None
    patient_age: int | None
    patient_sex: str | None
    study_date: str | None
    sequences: list[SequenceName]
    manufacturer: str | None
    scanner_model: str | None
    field_strength_t: float | None
    final_label: str | None
    final_label_source: str | None
    label: str | None
    tumor_volume_ml: float | None
    verdict_label: str | None
    trend: str | None
    is_corrected: bool
    mask_tool: str | None = None  # the tool whose mask is the current one

    @property
    def has_tumor(self) -> bool:
        return self.final_label != NO_TUMOR

    @classmethod
    def from_json(cls, study: Json, outlined_by: str | None) -> StudyMetadata:
        """Build from the result of `serialize_study`, in which pseudonymisation may remove `outlined_by`."""
        is_by_tool = outlined_by and not is_reviewer(outlined_by)
        mask_tool = str(outlined_by).removeprefix(TOOL_AUTHOR_PREFIX) if is_by_tool else None
        values: Json = {
            **study,
            "verdict_label": (study["verdict"] or {}).get("label"),
            "trend": (study["change"] or {}).get("trend"),
            "is_corrected": bool(study["model_analysis_id"]) and mask_tool is None,
            "mask_tool": mask_tool,
        }
        return cls(**{field.name: values[field.name] for field in fields(cls)})


def load_series(service: Service, view: StudyView) -> tuple[list[Volume], set[str]]:
    """Return the analysed series, and the UIDs of those whose headers declare burned-in text."""
    with open_study(service, load_analysis_parts(service, view.row.analysis_id)) as study:
        volumes = [study.load(Series(**series)) for series in view.row.series]
        return volumes, {uid for part in study.parts for uid in unpack_payload(part).lettered}


def remove_text(volume: Volume, labels: Array | None, annotated_uids: set[str], cleaned: list[str]) -> Volume:
    """Return `volume` without burned-in text, or raise `Excluded`. Appends to `cleaned` if text was removed.

    Every image of a pseudonymised export passes through here. `labels` is the mask exported with it.
    """
    if volume.series.uid in annotated_uids:
        raise Excluded(f"{_describe_series(volume)} has burned-in text")
    redaction = redact_volume(volume, labels)
    if redaction.volume is None:
        raise Excluded(f"{_describe_series(volume)} may have burned-in text on or near the head")
    if redaction.has_text:
        cleaned.append(f"{_describe_series(volume)} had burned-in text beside the head")
    return redaction.volume


def prepare_study(
    service: Service, view: StudyView, volumes: list[Volume], annotated_uids: set[str], *, anonymise: bool
) -> CohortStudy:
    """Prepare the result of `load_series` for export. With `anonymise`, remove faces and burned-in text.

    Raises `Excluded` if the reference series cannot be exported.
    """
    if volumes[0].affine is None:
        raise Excluded("it is a picture, which has no geometry")
    mask, parts = load_stored_masks(service, view, volumes[0])
    screened = {
        int(result.source.series.checksum or 0): result
        for result in preprocess_series(Study.of(volumes), brain_only=True)
    }
    with service.engine.connect() as connection:
        placement = analyses.get_placement(connection, view.row.analysis_id)
    images, left_out, cleaned = list[CohortImage](), [], list[str]()
    for index, volume in enumerate(volumes):
        try:
            if anonymise:
                _check_anonymisable(volume, screened.get(index))
            if volume.affine is None:
                continue
            image = _build_image(
                volume,
                screened.get(index),
                screened.get(0),
                placement["to_first"][index] if placement else None,
            )
            if anonymise:
                # Deface first, because the text detector can misclassify a row of teeth.
                defaced_volume = _deface_image(image, images[0] if images else image, mask)
                labels = None if index else mask if parts is None else parts
                image = replace(image, volume=remove_text(defaced_volume, labels, annotated_uids, cleaned))
            images.append(image)
        except Excluded as error:
            if index == 0:
                raise
            left_out.append(str(error))
    if view.row.final_label == NO_TUMOR:
        mask = parts = None
    return CohortStudy(images, mask, parts, left_out, cleaned)


def add_tool_masks(service: Service, view: StudyView, study: CohortStudy, *, anonymise: bool) -> CohortStudy:
    """Add the tools' masks of the reference series. With `anonymise`, a label on the face is removed."""
    with service.engine.connect() as connection:
        results = [
            result
            for result in tool_results.list_current_results(connection, view.row.id).values()
            if result.mask_name
            and tool_results.is_on_reference_series(connection, result, view.row.analysis_id)
        ]
    reference, tool_masks = study.images[0], []
    for result in results:
        try:
            labels = load_labels(service, result)
        except Unreadable:
            study.left_out.append(f"the mask of the tool {result.tool} cannot be read")
            continue
        if anonymise:
            labels = _deface_image(replace(reference, volume=labels), reference, study.mask)
        tool_masks.append(ToolMask(result.tool, labels.voxels, result.labels))
    return replace(study, tool_masks=tool_masks)


def _check_anonymisable(volume: Volume, screened: PreprocessedSeries | None) -> None:
    if screened and TEXT_REMOVED_NOTE in screened.notes:  # identical marks on every slice, text or not
        raise Excluded(f"{_describe_series(volume)} has burned-in text")
    if screened is None or screened.space.pose is None:
        raise Excluded(f"{_describe_series(volume)} does not show where the face is")


def _describe_series(volume: Volume) -> str:
    return (
        "its picture"
        if volume.affine is None
        else f"its series of {SEQUENCE_DISPLAY_NAMES[volume.series.sequence]}"
    )


def _build_image(
    volume: Volume,
    screened: PreprocessedSeries | None,
    reference: PreprocessedSeries | None,
    motion: Matrix | None,
) -> CohortImage:
    """`motion` is the transform to the reference series that the analysis stored, if any."""
    affine = (screened.volume if screened else volume).affine
    assert affine is not None
    pose = screened.space.pose if screened else None
    shares_coordinates = not (screened and reference) or screened.space is reference.space
    to_reference = np.array(motion or np.eye(4)) if shares_coordinates else None
    return CohortImage(volume, affine, pose.to_atlas if pose else None, to_reference)


def _deface_image(image: CohortImage, reference: CohortImage, mask: Array | None) -> Volume:
    """Remove the face, except near the tumour. `mask` is on the grid of `reference`."""
    assert image.to_atlas is not None and reference.to_atlas is not None
    tumor_points = (
        np.zeros((0, 3))
        if mask is None
        else transform_points(np.argwhere(mask), reference.to_atlas @ reference.affine)
    )
    return replace(
        image.volume, voxels=remove_face(image.volume.voxels, image.to_atlas @ image.affine, tumor_points)
    )
