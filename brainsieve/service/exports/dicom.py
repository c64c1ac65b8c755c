"""Stored results as DICOM objects: written to files, or sent to a PACS.

The patient's name is not stored, so the source series is read again, from its files or its PACS.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Literal

from highdicom.seg import Segmentation
from pydicom import Dataset, dcmread

from brainsieve.db.admin import audit
from brainsieve.db.queries import views
from brainsieve.db.queries.listing import iterate_study_pages
from brainsieve.db.queries.views import StudyView
from brainsieve.errors import Skipped, Unreadable
from brainsieve.imaging.volume import Volume
from brainsieve.ingest import Part, read_volume
from brainsieve.ingest.dicom.study import read_source_frames
from brainsieve.ingest.identity import is_pacs
from brainsieve.ingest.records import unpack_payload
from brainsieve.pacs.search import StudyListing
from brainsieve.private_files import open_private_file
from brainsieve.reporting import SourceFrame, build_measurement_report, build_segmentation
from brainsieve.reporting.identity import PRODUCT
from brainsieve.schema.field_types import from_json
from brainsieve.schema.findings import NO_TUMOR, Finding, Series
from brainsieve.schema.records import Status
from brainsieve.schema.selection import Selection
from brainsieve.schema.tools import is_reviewer
from brainsieve.service.context import Service
from brainsieve.service.inputs import load_analysis_parts
from brainsieve.service.pacs.connection import connect
from brainsieve.service.pacs.retrieval import (
    create_fetch_directory,
    fetch_series,
    find_study_parts,
    list_pacs_parts,
)
from brainsieve.service.presenters.studies import serialize_study

ReportKind = Literal["seg", "sr"]


def iterate_report_candidates(service: Service, selection: Selection) -> Iterator[StudyView]:
    """Yield the selected studies with a tumour, then the rejected ones, for which a caller gives a reason."""
    selections = [selection]
    if selection.flagged is None:
        selections = [replace(selection, flagged=True)]
        if selection.model_flagged is not False:
            selections.append(replace(selection, flagged=False, model_flagged=True))
    for group in selections:
        yield from chain.from_iterable(iterate_study_pages(service.engine, group))


def write_report(service: Service, view: StudyView, kind: ReportKind, output_directory: Path) -> Path:
    """Write a study's SEG or SR into `output_directory`, as `<id>.<kind>.dcm`.

    Raises `Skipped` if the study has no tumour or is not DICOM, `Unreadable` if its source or its mask is
    missing, and `OSError` for a transient failure.
    """
    finding, seg = _build_study_segmentation(service, view)
    dataset = seg if kind == "seg" else _build_study_report(view, finding, seg)
    path = output_directory / f"{view.id}.{kind}.dcm"
    with open_private_file(path) as file:
        dataset.save_as(file, enforce_file_format=True)
    return path


def remove_stale_reports(output_directory: Path, kind: ReportKind, current_ids: Collection[int]) -> int:
    """Remove the files that `write_report` wrote for other studies than `current_ids`; return their count."""
    removed_count = 0
    for path in output_directory.iterdir():
        match = re.fullmatch(rf"([1-9][0-9]*)\.{kind}\.dcm", path.name)
        if match and int(match[1]) not in current_ids and _is_brainsieve_report(path):
            path.unlink()
            removed_count += 1
    return removed_count


def _is_brainsieve_report(path: Path) -> bool:
    try:
        return bool(dcmread(path, specific_tags=["Manufacturer"]).get("Manufacturer") == PRODUCT)
    except Exception:  # pydicom raises many types for a file that is not DICOM
        return False


def send_reports(
    service: Service, study_id: int, pacs: str, actor: str, analysis_id: int | None = None
) -> list[Dataset]:
    """Send a study's SEG and SR to a PACS, and return them. Raises as `write_report` does, or `NotFound`.

    The audit entry is committed before the transfer. UIDs are deterministic, so resending is idempotent.
    """
    with service.engine.connect() as connection:
        view = views.get_study_view(connection, study_id, analysis_id)
    finding, seg = _build_study_segmentation(service, view)
    datasets: list[Dataset] = [seg, _build_study_report(view, finding, seg)]
    with connect(service, pacs) as client:
        with service.engine.begin() as connection:
            audit.record_event(connection, actor, "sent", study_id=view.row.id, pacs=pacs)
        client.store(datasets)
    return datasets


def _build_study_segmentation(service: Service, view: StudyView) -> tuple[Finding, Segmentation]:
    """Return the finding of `view`, with its final label, and its SEG. Raises as `write_report` does."""
    if view.row.status != Status.DONE:
        raise Skipped(f"the study has no result: it is {view.row.status}")
    study = serialize_study(view, service.store)
    finding = from_json(Finding, study | {"label": view.row.final_label})
    if finding.series[0].uid is None:
        raise Skipped("the study is not DICOM, so there is nothing to attach a report to")
    if view.row.final_label == NO_TUMOR and view.row.model_label != NO_TUMOR:
        raise Skipped("a reviewer rejected the tumour")
    if view.row.final_label == NO_TUMOR:
        raise Skipped("no tumour was found, so there is nothing to outline")
    if view.row.mask is None:
        raise Skipped("the tumour has no mask; paint or upload one")
    if not (parts := load_analysis_parts(service, view.row.analysis_id)):
        raise Unreadable("the study's files are no longer there")
    mask = read_volume(study["mask"])
    part_labels = study["parts_mask"] and read_volume(study["parts_mask"]).voxels
    frames = _load_source_frames(service, parts, finding.series[0], mask)
    return finding, build_segmentation(
        frames,
        mask,
        finding,
        view.row.finished_at,
        part_labels,
        is_corrected=is_reviewer(view.row.outlined_by),
    )


def _build_study_report(view: StudyView, finding: Finding, seg: Segmentation) -> Dataset:
    return build_measurement_report(
        seg,
        finding,
        view.row.finished_at,
        label_source=view.row.final_label_source,
        model_label=view.row.model_label,
    )


def _load_source_frames(
    service: Service, parts: list[Part], series: Series, mask: Volume
) -> list[SourceFrame]:
    """Read the headers of `series`, one frame per slice of `mask`. A PACS series is retrieved again."""
    if not is_pacs(parts[0].source):
        return read_source_frames([part for part in parts if not is_pacs(part.source)], series, mask)
    listed = [
        (payload, StudyListing(**payload.listing)) for payload in map(unpack_payload, list_pacs_parts(parts))
    ]
    payload, listing = max(listed, key=lambda item: (series.uid in item[1].counts, item[1].series is None))
    series_row = next((row for row in listing.series or () if row["SeriesInstanceUID"] == series.uid), None)
    with create_fetch_directory() as directory:
        with connect(service, payload.pacs) as client:
            fetch_series(client, listing.uid, series_row, directory / "series")
        return read_source_frames(find_study_parts(directory), series, mask)
