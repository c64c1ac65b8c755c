"""Writes a cohort in parallel. A receipt file per finished study lets a later run resume."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import batched
from pathlib import Path

from joblib import Parallel, delayed

from brainsieve.db.queries.listing import select_in_patient_order
from brainsieve.db.queries.views import StudyView, load_analysis_views
from brainsieve.db.record.tool_results import get_latest_result_ids
from brainsieve.errors import BrainsieveError
from brainsieve.imaging.threads import count_usable_cores
from brainsieve.private_files import write_private_file
from brainsieve.schema.findings import SequenceName
from brainsieve.schema.jobs import CohortFormat
from brainsieve.schema.selection import Selection
from brainsieve.service.child_processes import exit_with_parent
from brainsieve.service.context import Service
from brainsieve.service.exports.cohorts import encoding
from brainsieve.service.exports.cohorts.encoding import Layout
from brainsieve.service.exports.cohorts.members import StudyMetadata
from brainsieve.service.exports.cohorts.nnunet import NnUnetLayout
from brainsieve.service.exports.omissions import StudyOutcome
from brainsieve.service.exports.pseudonyms import Pseudonyms
from brainsieve.settings import Settings

_RECEIPT_DIRECTORY = ".brainsieve"
_TABLE_MANIFEST = f"{_RECEIPT_DIRECTORY}/tables"
_RECEIPT_FORMAT = 2  # incrementing it invalidates all receipts; 2 added text removal and private modes
_MIN_STUDIES_FOR_POOL = 8
_VIEWS_PER_QUERY = 1000


def write_cohort(
    service: Service,
    selection: Selection,
    kind: CohortFormat,
    output_directory: Path,
    *,
    pseudonymise: bool,
) -> dict[int, StudyOutcome]:
    """Synchronise `output_directory` with the selected studies, and return each outcome by study id."""
    pseudonyms = Pseudonyms.for_site(service.engine)
    views = {view.id: view for view in _iterate_views(service, selection)}
    studies = dict(zip(views, encoding.build_metadata(service, views.values(), pseudonymise), strict=True))
    request = pseudonyms.derive_pseudonym("export", f"{kind} {pseudonymise} {selection.given}")
    channels = _claim_directory(
        output_directory, request, selection.sequences or NnUnetLayout.select_channels(studies.values())
    )
    layout = encoding.create_layout(kind, channels, pseudonymise)

    with service.engine.connect() as connection:
        tool_result_ids = get_latest_result_ids(connection) if kind == "bids" else {}
    versions = {id_: _get_receipt_version(view, tool_result_ids.get(id_)) for id_, view in views.items()}
    outcomes = dict(_prune_receipts(output_directory, versions))
    pending_ids = [study_id for study_id in views if study_id not in outcomes]
    pool = Parallel(
        count_usable_cores() if len(pending_ids) >= _MIN_STUDIES_FOR_POOL else 1,
        return_as="generator_unordered",
        initializer=exit_with_parent,
        initargs=(os.getpid(),),
    )
    settings_json = service.settings.model_dump_json()
    # Only this process writes, so a worker that outlives a killed export cannot add files to a later one.
    for study_id, outcome, files in pool(
        delayed(_encode_study)(settings_json, views[study_id], studies[study_id], layout, pseudonymise)
        for study_id in pending_ids
    ):
        outcomes[study_id] = outcome
        receipt = vars(outcome) | {"cause": None, "version": versions[study_id]}
        # Write the receipt first: it is invalid while a file is missing, and lists the files to remove.
        write_private_file(
            output_directory / _RECEIPT_DIRECTORY / f"{study_id}.json", json.dumps(receipt).encode()
        )
        for name, content in files.items():
            write_private_file(output_directory / name, content)

    exported_studies = [metadata for study_id, metadata in studies.items() if outcomes[study_id].files]
    _replace_tables(output_directory, encoding.encode_index_files(layout, exported_studies, outcomes))
    return outcomes


def _iterate_views(service: Service, selection: Selection) -> Iterator[StudyView]:
    with service.engine.connect() as connection:
        analysis_ids = connection.scalars(select_in_patient_order(connection, selection)).all()
        for page_ids in batched(analysis_ids, _VIEWS_PER_QUERY, strict=False):
            yield from load_analysis_views(connection, page_ids, batch_id=selection.batch)


def _claim_directory(
    output_directory: Path, request: str | None, channels: list[SequenceName]
) -> list[SequenceName]:
    """Mark an empty directory as belonging to `request`, and return the channels of its first export.

    Raises `BrainsieveError` if it has other content, such as the same studies without defacing.
    """
    marker = output_directory / _RECEIPT_DIRECTORY / "export"
    if not any(output_directory.iterdir()):
        write_private_file(marker, json.dumps({"request": request, "channels": channels}).encode())
    if not marker.exists() or (stored := json.loads(marker.read_bytes()))["request"] != request:
        raise BrainsieveError(
            f"{output_directory} holds other files, or an export with other options; name an empty folder"
        )
    return list(stored["channels"] or channels)


def _prune_receipts(
    output_directory: Path, versions: Mapping[int, list[int | str | None]]
) -> Iterator[tuple[int, StudyOutcome]]:
    """Yield the outcomes whose receipts are valid. Remove the other receipts, with their files."""
    for path in (output_directory / _RECEIPT_DIRECTORY).glob("*.json"):
        study_id, receipt = int(path.stem), json.loads(path.read_bytes())
        version, outcome = receipt.pop("version"), StudyOutcome(**receipt)
        is_complete = not outcome.failed and all((output_directory / name).exists() for name in outcome.files)
        if is_complete and version == versions.get(study_id):
            yield study_id, outcome
        else:
            _remove_files(output_directory, outcome.files)
            path.unlink()


def _get_receipt_version(view: StudyView, tool_result_id: int | None) -> list[int | str | None]:
    """Return the values that must match for a receipt to be valid."""
    row = view.row
    return [_RECEIPT_FORMAT, row.analysis_id, row.version, row.patient, row.final_label, tool_result_id]


def _replace_tables(output_directory: Path, tables: Mapping[str, bytes]) -> None:
    """Write `tables`, and remove those of the previous run that are not among them."""
    manifest = output_directory / _TABLE_MANIFEST
    if manifest.exists():
        previous_names = json.loads(manifest.read_bytes())
    else:  # 0.2.0 kept no manifest, and left drafts if it was killed
        paths = [
            *output_directory.glob("sub-*/sub-*_sessions.tsv"),
            *output_directory.glob(f"{_RECEIPT_DIRECTORY}/*.draft"),
        ]
        previous_names = [str(path.relative_to(output_directory)) for path in paths]
    _remove_files(output_directory, set(previous_names) - tables.keys())
    for name, content in {_TABLE_MANIFEST: json.dumps(list(tables)).encode(), **tables}.items():
        write_private_file(output_directory / name, content)


def _remove_files(output_directory: Path, names: Iterable[str]) -> None:
    """Remove the files `names`, and each parent directory that becomes empty."""
    for name in names:
        (output_directory / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):  # it is not empty
                (output_directory / parent).rmdir()


def _encode_study(
    settings_json: str, view: StudyView, metadata: StudyMetadata, layout: Layout, pseudonymise: bool
) -> tuple[int, StudyOutcome, dict[str, bytes]]:
    """Return the study's id, its outcome, and the content of its files by relative path."""
    return view.id, *encoding.encode_study(_get_service(settings_json), view, metadata, layout, pseudonymise)


@cache
def _get_service(settings_json: str) -> Service:
    return Service(Settings(**json.loads(settings_json)))
