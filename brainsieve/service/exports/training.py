"""Reviewed studies as labelled data, in the layout that `brainsieve train` reads.

The label is the final one. The mask is that of the reviewed analysis: the model's, or a corrected one.
"""

import csv
import io
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from brainsieve.db.queries import views
from brainsieve.db.queries.listing import iterate_study_pages
from brainsieve.db.queries.views import StudyView
from brainsieve.imaging.score_maps import ScoreMap
from brainsieve.imaging.volume import Volume, scale_to_uint8
from brainsieve.ingest import encode_volume, read_volume
from brainsieve.private_files import write_private_file
from brainsieve.schema.findings import NO_TUMOR
from brainsieve.schema.records import LabelSource
from brainsieve.schema.selection import Selection
from brainsieve.schema.tools import is_reviewer
from brainsieve.service.context import Service
from brainsieve.service.exports.cohorts.members import load_series, prepare_study, remove_text
from brainsieve.service.exports.omissions import EXPORT_ERRORS, StudyOutcome, write_omission_lists
from brainsieve.service.exports.pseudonyms import Pseudonyms

_HEADER = ("image", "mask", "source", "patient", "sequence", "label", "split")


def export_training(
    service: Service, selection: Selection, output_directory: Path, *, pseudonymise: bool = False
) -> dict[int, StudyOutcome]:
    """Write the series of each reviewed study, with `slices.csv` and `volumes.csv`.

    Images are read again from their sources. Returns the outcome of each study, by its id. Neither names nor
    headers hold patient data; with `pseudonymise`, the pixels lose faces and burned-in text too.
    """
    pseudonyms, outcomes = Pseudonyms.for_site(service.engine), {}
    rows_by_kind: dict[str, list[tuple[str | None, ...]]] = defaultdict(list)
    for view, label in _iterate_reviewed_studies(service, selection):
        row, outcome = view.row, StudyOutcome()
        patient = pseudonyms.derive_patient_pseudonym(
            row.patient_id, row.namespace
        ) or pseudonyms.derive_pseudonym("study", row.key)
        try:
            has_mask = row.mask and label != NO_TUMOR  # a false negative has no mask
            reference_mask = read_volume(service.store.url(f"{row.folder}/{row.mask}")) if has_mask else None
            volumes = _load_volumes(service, view, reference_mask, outcome, pseudonymise)
        except EXPORT_ERRORS as error:
            outcomes[view.id] = StudyOutcome.from_error(error, list_cause=False)
            continue
        outcomes[view.id] = outcome
        for index, volume in enumerate(volumes):
            kind, suffix = ("slices", ".png") if volume.affine is None else ("volumes", ".nii.gz")
            stem = f"{kind}/{view.id}" + (f"-{index + 1}" if index else "")
            mask = reference_mask and (_resample_mask(reference_mask, volume) if index else reference_mask)
            image_name, mask_name = f"{stem}{suffix}", f"{stem}_mask{suffix}" if mask else None
            for name, content in ((image_name, volume), (mask_name, mask)):
                if name and content:
                    write_private_file(output_directory / name, _encode_image(content))
                    outcome.files.append(name)
            rows_by_kind[kind].append(
                (image_name, mask_name, "site", patient, volume.series.sequence, label, "train")
            )
    for kind, rows in rows_by_kind.items():
        csv.writer(text := io.StringIO()).writerows([_HEADER, *rows])
        write_private_file(output_directory / f"{kind}.csv", text.getvalue().encode())
    if outcomes:
        write_omission_lists(output_directory, outcomes)
    return outcomes


def _iterate_reviewed_studies(service: Service, selection: Selection) -> Iterator[tuple[StudyView, str]]:
    """Yield each selected study whose final label is a reviewer's, or on request a reference, with it.

    The view is of the analysis that the reviewer saw; the current one for a correction or a reference.
    """
    source = selection.final_label_source or LabelSource.REVIEWER
    for page in iterate_study_pages(
        service.engine, replace(selection, final_label_source=source, history=None)
    ):
        labels = {
            row.analysis_id
            if is_reviewer(row.outlined_by) or source == LabelSource.REFERENCE
            else row.verdict_analysis_id: row.final_label
            for row in (view.row for view in page)
            if row.final_label_source != LabelSource.MODEL
        }
        with service.engine.connect() as connection:
            reviewed_views = views.load_analysis_views(connection, list(labels))
        yield from ((view, labels[view.row.analysis_id]) for view in reviewed_views)


def _load_volumes(
    service: Service,
    view: StudyView,
    reference_mask: Volume | None,
    outcome: StudyOutcome,
    pseudonymise: bool,
) -> list[Volume]:
    """Return the series to write, reference series first. Records omissions and redactions in `outcome`."""
    volumes, annotated_uids = load_series(service, view)
    if not pseudonymise:
        return volumes
    if all(len(volume.voxels) == 1 for volume in volumes):  # one slice shows no face
        return [
            remove_text(
                volume,
                reference_mask.voxels if reference_mask and not index else None,
                annotated_uids,
                outcome.cleaned,
            )
            for index, volume in enumerate(volumes)
        ]
    loaded_study = prepare_study(service, view, volumes, annotated_uids, anonymise=True)
    outcome.left_out, outcome.cleaned = loaded_study.left_out, loaded_study.cleaned
    return [image.volume for image in loaded_study.images]


def _resample_mask(reference_mask: Volume, volume: Volume) -> Volume | None:
    """Resample a mask to the grid of `volume` by patient coordinates; None unless over half of it remains."""
    if reference_mask.affine is None or volume.affine is None:
        return None
    source_map = ScoreMap((reference_mask.voxels > 0).astype(np.float32), reference_mask.affine)
    resampled_mask = source_map.resample_to_grid(ScoreMap(volume.voxels, volume.affine), 0) > 0.5
    retained_voxel_count = resampled_mask.sum() * abs(
        np.linalg.det(volume.affine) / np.linalg.det(reference_mask.affine)
    )
    return (
        replace(volume, voxels=resampled_mask.astype(np.uint8))
        if retained_voxel_count > source_map.values.sum() / 2
        else None
    )


def _encode_image(volume: Volume) -> bytes:
    """Encode as NIfTI, or as PNG if there is no affine. No source metadata is copied."""
    if volume.affine is not None:
        return encode_volume(volume)
    Image.fromarray(scale_to_uint8(volume.voxels[0])).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
