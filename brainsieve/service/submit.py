"""Submits paths, uploads and known studies. It decodes nothing, and imports no imaging library."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import BinaryIO

from sqlalchemy import Connection

from brainsieve.db.admin import audit
from brainsieve.db.queries import progress
from brainsieve.db.queries.views import StudyView
from brainsieve.db.queue import enqueue, pending_deletions
from brainsieve.db.queue.shards import RecomputeShard, parse_shard
from brainsieve.db.record import batches, retries, search_outcomes, uploads
from brainsieve.db.record.counters import update_counters
from brainsieve.db.rows import Batch
from brainsieve.errors import BrainsieveError, Conflict, NotFound
from brainsieve.ingest import resolve_input_path
from brainsieve.ingest.identity import is_pacs
from brainsieve.ingest.records import compute_digest, escape_path
from brainsieve.models import Model
from brainsieve.models.versions import compute_digests
from brainsieve.service.artifacts import generate_directory_name
from brainsieve.service.context import Service
from brainsieve.service.sharding import build_initial_shards, is_covered_by
from brainsieve.service.shared_models import publish_model

_MAX_STORED_SOURCES = 20
_STUDIES_PER_SHARD = 500
_MAX_FILENAME_BYTES = 200
_UPLOAD_TIMEOUT_SECONDS = 6 * 3600


def submit_paths(
    service: Service,
    paths: Sequence[str | Path],
    model: Model,
    *,
    actor: str,
    roots: Sequence[str] | None = None,
    local: bool = False,
    resume: bool = False,
    settle_seconds: float | None = None,
) -> int:
    """Queue files, directories and URLs to scan, and return the batch's id.

    Raises `BrainsieveError` if a path is missing or outside `roots`. Discovery also stays inside `roots`;
    None allows every path, and PACS queries. `local` means that the caller will run the batch. `resume`
    reuses an unfinished batch with the same paths and model. `settle_seconds` marks the paths as watched:
    their batch is resumed even if it has finished, and files modified more recently than that are not read.
    """
    if not paths:
        raise BrainsieveError("name at least one file or folder")
    queries = sorted({str(path) for path in paths if roots is None and is_pacs(str(path))})
    located = (
        resolve_input_path(path, roots=roots) for path in paths if roots is not None or not is_pacs(str(path))
    )
    entries = sorted(set(located), key=lambda entry: entry.url)
    sources = [escape_path(entry.url) for entry in entries] + queries
    urls = {*queries, *(entry.url for entry in entries)}
    request = _BatchRequest(
        model,
        actor,
        sources,
        repr(roots) if settle_seconds is None else f"watched {settle_seconds}",
        roots=roots,
        local=local,
        settle_seconds=settle_seconds,
        whole_studies=not entries,
        urgent=len(sources) == 1 and not queries and not entries[0].is_dir,
    )
    with _open_submission(service, request, resume=resume) as (connection, batch, _):
        shards = build_initial_shards(entries, queries)
        enqueue.add_shards(connection, batch.id, shards[:1], enqueue.URGENT_PRIORITY)
        enqueue.add_shards(connection, batch.id, shards[1:], enqueue.BULK_PRIORITY)
        with update_counters(connection) as counters:
            search_outcomes.retire_covered(
                connection, batch.id, lambda shard: is_covered_by(parse_shard(shard), urls), counters
            )
    return batch.id


def submit_upload(
    service: Service, stream: BinaryIO, filename: str, model: Model, *, actor: str, urgent: bool = True
) -> tuple[int, int]:
    """Store a seekable upload and queue it, ahead of bulk scans if `urgent`.

    Returns `(batch id, study id)`. The study id resolves to the upload's first study; any others join the
    batch. Raises `OSError` if the artifact store fails.
    """
    checksum = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
    stream.seek(0)
    directory, name = generate_directory_name("uploads"), sanitize_filename(filename)
    with service.engine.begin() as connection:  # so that no file is left behind if this process dies
        pending_deletions.schedule_deletions(connection, [directory], after_seconds=_UPLOAD_TIMEOUT_SECONDS)
    try:
        service.store.write_stream(f"{directory}/{name}", stream)
    except OSError:
        service.store.remove(directory)
        raise
    request = _BatchRequest(model, actor, [name], checksum, urgent=urgent, is_upload=True)
    with (
        _open_submission(service, request) as (connection, batch, event),
        update_counters(connection) as counters,
    ):
        event["study_id"] = study_id = uploads.add_upload(connection, batch, directory, name, counters)
    return batch.id, study_id


def submit_reanalysis(
    service: Service,
    studies: Sequence[StudyView],
    model: Model,
    *,
    actor: str,
    local: bool = False,
    reuses_scores: bool = False,
) -> int:
    """Queue known studies for reanalysis, regardless of their results, and return the batch's id.

    With `reuses_scores`, a study that has stored scores of the model's segmenter is not read again.
    A single study inherits the `roots` of the batch that requested its analysis.
    """
    if any(view.row.key is None for view in studies):
        raise Conflict("no study was found there, so there is nothing to recompute; retry it instead")
    roots = None
    if len(studies) == 1:
        with service.engine.connect() as connection, suppress(NotFound):
            roots = progress.find_batch(connection, studies[0].row.batch_id).roots
    sources = [view.row.source for view in studies]
    request = _BatchRequest(
        model, actor, sources, "again", roots=roots, urgent=len(studies) == 1, local=local
    )
    analysis_ids = [view.row.analysis_id for view in studies]
    with (
        _open_submission(service, request) as (connection, batch, event),
        update_counters(connection) as counters,
    ):
        event["study_id"] = studies[0].row.id if len(studies) == 1 else None
        retries.recompute_analyses(connection, batch, analysis_ids, reuses_scores, counters)
    return batch.id


def submit_recomputation(
    service: Service,
    analysis_ids: Sequence[int],
    model: Model,
    *,
    actor: str,
    local: bool,
    reuses_scores: bool,
) -> int:
    """`submit_reanalysis` for any number of studies. Jobs queue all but the first `_STUDIES_PER_SHARD`."""
    count = len(analysis_ids)
    request = _BatchRequest(model, actor, [f"recomputation of {count:,} studies"], "again", local=local)
    shards = [
        RecomputeShard(
            f"recomputation of studies {start + 1:,} to {min(start + _STUDIES_PER_SHARD, count):,}",
            analysis_ids[start : start + _STUDIES_PER_SHARD],
            reuses_scores,
        )
        for start in range(_STUDIES_PER_SHARD, count, _STUDIES_PER_SHARD)
    ]
    with (
        _open_submission(service, request) as (connection, batch, _),
        update_counters(connection) as counters,
    ):
        retries.recompute_analyses(
            connection, batch, analysis_ids[:_STUDIES_PER_SHARD], reuses_scores, counters
        )
        enqueue.add_shards(connection, batch.id, shards, enqueue.BULK_PRIORITY)
    return batch.id


@dataclass(frozen=True)
class _BatchRequest:
    """A batch to create. Its signature covers `model`, `signature_key` and, if no upload, `sources`."""

    model: Model
    actor: str
    sources: Sequence[str]
    signature_key: str
    _: KW_ONLY
    roots: Sequence[str] | None = None
    urgent: bool = False
    local: bool = False
    whole_studies: bool = True
    is_upload: bool = False
    settle_seconds: float | None = None


@contextmanager
def _open_submission(
    service: Service, request: _BatchRequest, *, resume: bool = False
) -> Iterator[tuple[Connection, Batch, dict[str, int | None]]]:
    """Yield the connection, batch and mutable audit fields of one transaction; then dispatch."""
    model = request.model
    digests = compute_digests(model.content)
    publish_model(service.store, model)
    stored_sources = list(request.sources[:_MAX_STORED_SOURCES])
    names = () if request.is_upload else request.sources
    signature = compute_digest(model.checksum, str(model.threshold), request.signature_key, *names)
    with service.engine.begin() as connection:
        is_watched = request.settle_seconds is not None
        resumed_batch = (
            batches.restart_batch(
                connection, signature, stored_sources, local=request.local, is_watched=is_watched
            )
            if resume
            else None
        )
        batch = resumed_batch or batches.create_batch(
            connection,
            method=model.method,
            model_checksum=model.checksum,
            segmenter_digest=digests.segmenter,
            classifier_digest=digests.classifier,
            threshold=model.threshold,
            sources=stored_sources,
            source_count=len(request.sources),
            roots=request.roots and list(request.roots),
            signature=signature,
            urgent=request.urgent,
            local=request.local,
            whole_studies=request.whole_studies,
            settle_seconds=request.settle_seconds,
            submitted_by=request.actor,
        )
        event: dict[str, int | None] = {"batch_id": batch.id}
        yield connection, batch, event
        if not (is_watched and resumed_batch):
            audit.record_event(connection, request.actor, "submitted", **event)
    if not request.local:
        service.dispatch(batch.id)


def sanitize_filename(filename: str) -> str:
    """Return the base name of `filename`, without characters that a file system or fsspec interprets."""
    name = re.sub(r"[^\w .,()+=@-]", "_", re.split(r"[/\\]", filename)[-1])
    return name.encode()[-_MAX_FILENAME_BYTES:].decode(errors="ignore").lstrip(". ") or "upload"
