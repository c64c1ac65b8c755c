"""The artifacts that the rows refer to, and the losses among them that an operator has accepted."""

import json
from collections.abc import Collection, Iterator, Sequence

from sqlalchemy import Connection, case, exists, func, select, union

from brainsieve.db.admin import site
from brainsieve.db.engine import is_read_only
from brainsieve.db.tables import adaptations, analyses, analysis_scores, batches, tool_results, uploads
from brainsieve.db.tables import set_aside as saved_outcomes
from brainsieve.schema.artifacts import ArtifactFault, ArtifactReference
from brainsieve.schema.findings import PREVIEW_FILES
from brainsieve.schema.tools import TOOL_MASK_FILE

_ACCEPTED_LOSSES = "accepted_artifact_losses"
_STREAMING = {"yield_per": 2000}


def list_references(connection: Connection) -> Iterator[ArtifactReference]:
    """Yield the models, the stored uploads, and then the results, newest first."""
    checksums = connection.scalars(
        union(*(select(table.c.model_checksum) for table in (batches, analyses, adaptations)))
    )
    yield ArtifactReference("models", tuple(f"{checksum}.model" for checksum in checksums if checksum))
    stored_uploads = select(uploads).where(uploads.c.folder.is_not(None))
    for row in connection.execute(stored_uploads, execution_options=_STREAMING):
        yield ArtifactReference(row.folder, (row.name,), row.study_id or row.id)
    # The results that were derived from the same stored scores share a directory.
    results = select(
        analyses.c.folder,
        *(func.max(analyses.c[name]).label(name) for name in ("mask", "parts_mask", "study_id")),
        func.count(case((analyses.c.is_current, 1))).label("current_count"),
    )
    results = results.where(analyses.c.folder.is_not(None)).group_by(analyses.c.folder)
    for row in connection.execute(
        results.order_by(func.max(analyses.c.id).desc()), execution_options=_STREAMING
    ):
        files = (*PREVIEW_FILES, *filter(None, (row.mask, row.parts_mask)))
        yield ArtifactReference(row.folder, files, row.study_id, is_history=not row.current_count)
    others = analyses.alias("others")
    has_result = exists().where(
        others.c.study_id == analyses.c.study_id, others.c.folder == analysis_scores.c.directory
    )
    scores = select(analysis_scores.c.directory, analyses.c.study_id).join(analyses).where(~has_result)
    for row in connection.execute(scores, execution_options=_STREAMING):
        yield ArtifactReference(row.directory, study_id=row.study_id)
    tool_masks = select(*tool_results.c["directory", "study_id", "is_current"])
    tool_masks = tool_masks.where(tool_results.c.directory.is_not(None))
    for row in connection.execute(tool_masks, execution_options=_STREAMING):
        yield ArtifactReference(row.directory, (TOOL_MASK_FILE,), row.study_id, is_history=not row.is_current)
    for directory in connection.scalars(select(saved_outcomes.c.folder), execution_options=_STREAMING):
        yield ArtifactReference(directory)


def drop_unreferenced(connection: Connection, faults: Sequence[ArtifactFault]) -> list[ArtifactFault]:
    """Return `faults` without those of studies and uploads that were deleted while they were checked."""
    if not faults:
        return []
    directories = {fault.reference.directory for fault in faults}
    referenced = directories.intersection(reference.directory for reference in list_references(connection))
    return [fault for fault in faults if fault.reference.directory in referenced]


def get_accepted_losses(connection: Connection) -> set[str]:
    """Return the names of the artifacts that `backup --accept-loss` has accepted as lost."""
    return set(json.loads(site.get_setting(connection, _ACCEPTED_LOSSES) or "[]"))


def set_accepted_losses(connection: Connection, names: Collection[str]) -> None:
    if not is_read_only(connection.engine):
        site.set_setting(connection, _ACCEPTED_LOSSES, json.dumps(sorted(names)))
