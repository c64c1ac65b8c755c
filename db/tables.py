"""Table definitions. docs/architecture.md describes their relationships."""

from enum import StrEnum
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    case,
    func,
    literal_column,
    text,
)

from brainsieve.db.columns import EnumText, Id, SanitizedText, UtcDateTime, build_columns, clock, now
from brainsieve.errors import ReasonCode
from brainsieve.schema.diagnoses import ImportState
from brainsieve.schema.findings import NO_TUMOR, Change, Lesion, Provenance, ResultFields, ScanFacts
from brainsieve.schema.jobs import JobState
from brainsieve.schema.quality import StudyQuality
from brainsieve.schema.readings import ReadingRole, ReadingState, Settlement
from brainsieve.schema.records import LabelSource, ReviewReason, StoredFields, StudyFacts
from brainsieve.schema.search_terms import TermKind
from brainsieve.schema.tools import TOOL_AUTHOR_PREFIX

SEQUENCE_BITS = {"flair": 1, "t1c": 2, "t2": 4, "t1": 8, "unknown": 16}
_IS_FLAGGED_SQL = f"coalesce(override_label, label) != '{NO_TUMOR}'"


class BatchState(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    CANCELLED = "cancelled"


class ReviewAction(StrEnum):
    GAVE = "gave"
    WITHDREW = "withdrew"
    UNDID = "undid"
    DISPUTED = "disputed"  # written only by migration 0009, for contradictory verdicts of 0.1.0


metadata = MetaData(
    naming_convention={
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "pk": "pk_%(table_name)s",
    }
)


def _build_foreign_key(name: str, target: str, **options: Any) -> Column[int]:
    """Return a foreign key column to the `id` of the table `target`, with ON DELETE CASCADE."""
    return Column(name, Id, ForeignKey(f"{target}.id", ondelete="CASCADE"), **options)


def _build_partial_index(name: str, *columns: str, where: str, **options: Any) -> Index:
    """The migrations create it, with `where` on both databases.

    `postgresql_where` is omitted here because it imports that dialect, which adds 60 ms to every command.
    """
    return Index(name, *columns, sqlite_where=text(where), **options)


# The record

# An ID within a namespace: see `brainsieve.ingest.identity.get_patient_namespace`.
patients = Table(
    "patients",
    metadata,
    Column("id", Id, primary_key=True),
    Column("namespace", SanitizedText, nullable=False),
    Column("identifier", SanitizedText, nullable=False),
    Column("pseudonym_namespace", SanitizedText),  # replaces `namespace` in pseudonyms created by 0.1.0
    Column("followed", Boolean, nullable=False, server_default=text("true")),  # its `changes` are up to date
    UniqueConstraint("identifier", "namespace"),
    sqlite_autoincrement=True,
)

# A patient's ID under another root, to which their data set was moved or copied.
patient_aliases = Table(
    "patient_aliases",
    metadata,
    Column("identifier", SanitizedText, primary_key=True),
    Column("namespace", SanitizedText, primary_key=True),
    _build_foreign_key("patient", "patients", nullable=False, index=True),
)

# One examination. A file that cannot be read is a study too, so that it has an outcome. So is, with no key,
# a `shard` that could not be searched or held no scan.
studies = Table(
    "studies",
    metadata,
    Column("id", Id, primary_key=True),
    Column("key", Text, unique=True),
    Column("shard", JSON(none_as_null=True)),
    Column("patient", Id, ForeignKey("patients.id"), index=True),
    Column("source", SanitizedText, nullable=False),
    Column("visit", Integer),  # the number of a BIDS session
    *build_columns(StudyFacts),
    Column("version", Integer, nullable=False, default=0),
    Column("flagged_series", JSON(none_as_null=True)),  # of its last current result, if that was a tumour
    Column("doubts", JSON(none_as_null=True)),  # a list of `IdentityDoubt` values; null if there are none
    *(Index(None, name) for name in ("study_uid", "patient_id", "accession", "study_date", "patient_age")),
    sqlite_autoincrement=True,
)

# The identifiers and path components by which a study is found. See `brainsieve.schema.search_terms`.
search_terms = Table(
    "search_terms",
    metadata,
    _build_foreign_key("study_id", "studies", primary_key=True),
    Column("digest", BigInteger, primary_key=True),
    Index(None, "digest", "study_id"),
    sqlite_with_rowid=False,
)

# What identifies a study's files, also after they are gone: a list of `brainsieve.ingest.profiles.Profile`.
study_profiles = Table(
    "study_profiles",
    metadata,
    _build_foreign_key("study_id", "studies", primary_key=True, autoincrement=False),
    Column("profiles", JSON, nullable=False),
)

# Alias keys of a study, such as the key that its files produce after a file was added.
study_keys = Table(
    "study_keys",
    metadata,
    Column("key", Text, primary_key=True),
    Column("study_key", Text, nullable=False, index=True),
)

# 0.1.0 gave a study one id per model. Each surplus id resolves to the study's analysis in `batch_id`.
former_ids = Table(
    "former_ids",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),
    _build_foreign_key("study_id", "studies", nullable=False, index=True),
    Column("batch_id", Id, nullable=False),
)

# One run of a model on a study's files. Once it has ended, only `is_current`, `sources` and the
# columns that `brainsieve.db.record.final_labels` derives change.
analyses = Table(
    "analyses",
    metadata,
    Column("id", Id, primary_key=True),
    _build_foreign_key("study_id", "studies", nullable=False, index=True),
    Column("batch_id", Id, nullable=False),  # the batch that requested it
    Column("is_current", Boolean, nullable=False),
    Column("is_copy", Boolean, nullable=False),  # of an upload that has no series which the study lacks
    Column("status", Text, nullable=False),
    Column("cause", SanitizedText),  # the normalised reason, for grouping
    Column("reason", SanitizedText),
    Column("reason_code", EnumText(ReasonCode)),
    Column("attempts", Integer, nullable=False, default=0),
    Column("fingerprint", Text),  # of the files that it reads
    Column("sources", JSON(none_as_null=True)),  # of the parts that hold those; null for all of the study's
    Column("incomplete", Boolean),  # some of its files were missing when it finished
    # The analysis that it retries or recomputes, unless it reads new files; of a correction, the edited one.
    Column("repeats_id", Id),
    Column("created_at", UtcDateTime, nullable=False, default=now),
    Column("finished_at", UtcDateTime),
    Column("folder", Text),  # in the artifact store. `mask` and `parts_mask` are the names of files in it
    Column("placement", JSON(none_as_null=True)),  # see `brainsieve.schema.scores.Placement`
    Column("sequence_bits", Integer),  # its `sequences` as a mask of `SEQUENCE_BITS`, for filtering
    Column("is_shipped_model", Boolean),  # its versions were those of a model of the release that made it
    Column("override_label", SanitizedText),  # the final label, unless it is the model's own
    Column("override_source", EnumText(LabelSource)),
    Column("original_label", SanitizedText),  # the model's label, if a correction has another
    Column("scores_id", Id),  # its row of `analysis_scores`, which may be that of an earlier analysis
    # See `brainsieve.schema.findings.compute_uncertainty`. It is 0 in the results of 0.2.0 and earlier.
    Column("uncertainty", Double, nullable=False, server_default="0"),
    *build_columns(Provenance),
    *build_columns(StudyQuality),
    *build_columns(StoredFields),
    *build_columns(ResultFields, without="lesions"),
    _build_partial_index("ix_analyses_current", "study_id", where="is_current = true", unique=True),
    Index(None, "status", "study_id"),
    Index(None, "cause", "study_id"),
    Index(None, "tumor_probability", "study_id"),
    Index(None, "tumor_volume_ml", "study_id"),
    Index(None, "sequence_bits", "study_id"),
    Index(None, "uncertainty", "study_id"),
    _build_partial_index("ix_analyses_unreadable_series", "id", where="unreadable_series_count > 0"),
    _build_partial_index("ix_analyses_flagged", "study_id", where=_IS_FLAGGED_SQL),
    _build_partial_index("ix_analyses_worklist", "tumor_probability", "study_id", where=_IS_FLAGGED_SQL),
    *(
        _build_partial_index(f"ix_analyses_{name}", name, "study_id", where=f"{name} IS NOT NULL")
        for name in ("override_source", "reason_code", "usable_fraction", "min_snr", "max_motion")
    ),
    sqlite_autoincrement=True,
)
# Must match the partial index's predicate literally, or SQLite does not use that index.
IS_CURRENT = analyses.c.is_current.op("=", is_comparison=True)(text("true"))
IS_TOOL_MASK = analyses.c.outlined_by.startswith(TOOL_AUTHOR_PREFIX)  # NULL for the model's own result
# Each is NULL unless the analysis has a result.
FINAL_LABEL = func.coalesce(analyses.c.override_label, analyses.c.label)
MODEL_LABEL = func.coalesce(analyses.c.original_label, analyses.c.label)
FINAL_LABEL_SOURCE = func.coalesce(
    analyses.c.override_source, case((analyses.c.label.is_not(None), LabelSource.MODEL.value))
)
HAS_UNREADABLE_SERIES = analyses.c.unreadable_series_count > literal_column("0")
Index("ix_analyses_final_label", FINAL_LABEL, analyses.c.study_id)
Index("ix_analyses_final_label_probability", FINAL_LABEL, *analyses.c["tumor_probability", "study_id"])
Index("ix_analyses_model_label", MODEL_LABEL, analyses.c.study_id)

lesions = Table(
    "lesions",
    metadata,
    _build_foreign_key("analysis_id", "analyses", primary_key=True),
    Column("number", Integer, primary_key=True),  # from 0, which is the largest
    *build_columns(Lesion),
    Column("embedding", LargeBinary),  # the network's, as little-endian float16
    *(
        _build_partial_index(f"ix_lesions_{name}", name, "analysis_id", where="number = 0")
        for name in ("region", "side")
    ),
)

# What an analysis read from the images, independent of the threshold and the classifier.
analysis_scores = Table(
    "analysis_scores",
    metadata,
    _build_foreign_key("analysis_id", "analyses", primary_key=True, autoincrement=False),
    Column("version", Integer, nullable=False),  # of the format of `content`
    Column("directory", Text, nullable=False),  # in the artifact store; a skipped analysis has one too
    Column("content", LargeBinary, nullable=False),  # see `brainsieve.db.record.scores`
)

# The `lesions.embedding` of the current analyses, so that a search reads no other row. It is derived.
lesion_embeddings = Table(
    "lesion_embeddings",
    metadata,
    _build_foreign_key("analysis_id", "analyses", primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("segmenter_version", Text, nullable=False),
    Column("embedding", LargeBinary, nullable=False),
)

# A current analysis compared with the patient's earlier studies. Recomputed whenever its `inputs` change.
changes = Table(
    "changes",
    metadata,
    _build_foreign_key("analysis_id", "analyses", primary_key=True, autoincrement=False),
    Column("patient", Id, nullable=False, index=True),
    Column("inputs", Text, nullable=False),  # a digest
    *build_columns(Change),
    Index(None, "trend", "analysis_id"),
)

# The sources at which a batch found a study, the study's identifiers there, and the batch's analysis of it.
locations = Table(
    "locations",
    metadata,
    _build_foreign_key("batch_id", "batches", primary_key=True),
    _build_foreign_key("study_id", "studies", primary_key=True, index=True),
    _build_foreign_key("analysis_id", "analyses", nullable=False, index=True),
    Column("sources", JSON, nullable=False),
    Column("patient_id", SanitizedText),
    Column("description", SanitizedText),
    Column("reused", Boolean, nullable=False),  # the analysis had ended before the batch found the study
    Column("for_review", Boolean),  # true if the study has a review request, for counting by batch; else null
    _build_partial_index("ix_locations_for_review", "batch_id", "for_review", where="for_review IS NOT NULL"),
)

# Each action on a study's verdict, and the verdict in effect after it, if any.
reviews = Table(
    "reviews",
    metadata,
    Column("id", Id, primary_key=True),
    _build_foreign_key("study_id", "studies", nullable=False, index=True),
    _build_foreign_key(
        "analysis_id", "analyses", nullable=False, index=True
    ),  # the one that the reviewer saw
    Column("action", EnumText(ReviewAction), nullable=False),
    Column("actor", SanitizedText, nullable=False),
    Column("recorded_at", UtcDateTime, nullable=False, default=now),
    Column("decision", Text, index=True),
    Column("label", SanitizedText),  # the reviewer's label for the study
    Column("reviewer", SanitizedText),
    Column("reviewed_at", UtcDateTime),
    Column("replaces_id", Id),  # the review in effect when this verdict was first given
    sqlite_autoincrement=True,
)

comments = Table(
    "comments",
    metadata,
    Column("id", Id, primary_key=True),
    _build_foreign_key("study_id", "studies", nullable=False, index=True),
    Column("analysis_id", Id, nullable=False),
    Column("author", SanitizedText, nullable=False),
    Column("written_at", UtcDateTime, nullable=False, default=now),
    Column("text", SanitizedText, nullable=False),
    sqlite_autoincrement=True,
)

# A cleared study that needs a verdict because of the patient's study `prior_id`. It is derived.
review_requests = Table(
    "review_requests",
    metadata,
    _build_foreign_key("study_id", "studies", primary_key=True, autoincrement=False),
    _build_foreign_key("prior_id", "studies", nullable=False, index=True),
    Column("reason", EnumText(ReviewReason), nullable=False),
)

# Cleared studies that were drawn at random for review.
samples = Table(
    "samples", metadata, _build_foreign_key("study_id", "studies", primary_key=True, autoincrement=False)
)

# The study that each reviewer has open.
holds = Table(
    "holds",
    metadata,
    _build_foreign_key("study_id", "studies", primary_key=True, autoincrement=False),
    Column("reviewer", Text, nullable=False),
    Column("due", Double, nullable=False),  # on the database's clock
)

# A reviewer's unsaved mask and unsent comment for a study. `author` is the name of the key.
drafts = Table(
    "drafts",
    metadata,
    Column("author", SanitizedText, primary_key=True),
    _build_foreign_key("study_id", "studies", primary_key=True, index=True),
    Column("comment", SanitizedText),
    Column("mask", LargeBinary),  # gzipped NIfTI, as the page sent it
    Column("mask_analysis_id", Id),  # the analysis that was painted on
    Column("mask_has_parts", Boolean),
    Column("updated_at", UtcDateTime, nullable=False, default=now),
)

# A blinded double reading.
readings = Table(
    "readings",
    metadata,
    Column("id", Id, primary_key=True),
    Column("name", SanitizedText, nullable=False),
    Column("state", EnumText(ReadingState), nullable=False),
    Column("filters", JSON, nullable=False),  # as in the audit trail, so without patient data
    Column("exclusions", JSON, nullable=False),  # the number of matching studies left out, by reason
    Column("initial_study_count", Integer, nullable=False),
    Column("created_by", SanitizedText, nullable=False),
    Column("created_at", UtcDateTime, nullable=False, default=now),
    Column("unblinded_at", UtcDateTime),
    Column("ended_at", UtcDateTime),
    sqlite_autoincrement=True,
)

reading_participants = Table(
    "reading_participants",
    metadata,
    _build_foreign_key("reading_id", "readings", primary_key=True),
    Column("role", EnumText(ReadingRole), primary_key=True),
    Column("key_name", Text, nullable=False),
    Column("finished_at", UtcDateTime),
)

# A study of a reading, with the analysis that all participants are shown.
reading_studies = Table(
    "reading_studies",
    metadata,
    _build_foreign_key("reading_id", "readings", primary_key=True),
    _build_foreign_key("study_id", "studies", primary_key=True, index=True),
    _build_foreign_key("analysis_id", "analyses", nullable=False, index=True),
    Column("position", Integer, nullable=False),  # in the reading's random order, from 1
    Column("settlement", EnumText(Settlement)),
    UniqueConstraint("reading_id", "position"),
)

# Each change of a participant's answer. A role's last row is in effect; its `label` is null if withdrawn.
reading_answers = Table(
    "reading_answers",
    metadata,
    Column("id", Id, primary_key=True),
    _build_foreign_key("reading_id", "readings", nullable=False),
    _build_foreign_key("study_id", "studies", nullable=False),
    Column("role", EnumText(ReadingRole), nullable=False),
    Column("label", SanitizedText),
    Column("actor", SanitizedText, nullable=False),
    Column("recorded_at", UtcDateTime, nullable=False, default=now),
    Column("replaces_id", Id),  # the row that an undo restores
    Index(None, "study_id", "reading_id", "role", "id"),
    sqlite_autoincrement=True,
)

# A file of reference diagnoses. `labels` counts its studies and `causes` its unused rows, as of the import.
diagnosis_imports = Table(
    "diagnosis_imports",
    metadata,
    Column("id", Id, primary_key=True),
    Column("name", SanitizedText, nullable=False),
    Column("state", EnumText(ImportState), nullable=False, default=ImportState.IMPORTING),
    Column("imported_by", SanitizedText, nullable=False),
    Column("imported_at", UtcDateTime, nullable=False, default=now),
    Column("withdrawn_by", SanitizedText),
    Column("withdrawn_at", UtcDateTime),
    Column("row_count", Integer, nullable=False),
    Column("labels", JSON, nullable=False, default={}),
    Column("causes", JSON, nullable=False, default={}),
    Column("added_labels", JSON, nullable=False, default=[]),  # the site labels that the import created
    sqlite_autoincrement=True,
)

# A row of an import that has a label. Its IDs are stored only as digests: see `db.record.diagnosis_matching`.
diagnoses = Table(
    "diagnoses",
    metadata,
    Column("id", Id, primary_key=True),
    _build_foreign_key("import_id", "diagnosis_imports", nullable=False),
    Column("position", Integer, nullable=False),  # among the file's data rows, from 0
    Column("kind", EnumText(TermKind), nullable=False),
    Column("digest", BigInteger, nullable=False, index=True),
    Column("patient_digest", BigInteger),  # of the patient ID beside an accession number or a source
    Column("label", SanitizedText, nullable=False),
    Column("date", Text),  # YYYY-MM-DD; only a row that names a patient has one
    UniqueConstraint("import_id", "position"),
    sqlite_autoincrement=True,
)

# The studies that have a diagnosis's identifier, whatever their dates. They outlast a withdrawal.
diagnosis_matches = Table(
    "diagnosis_matches",
    metadata,
    _build_foreign_key("diagnosis_id", "diagnoses", primary_key=True),
    _build_foreign_key("study_id", "studies", primary_key=True, index=True),
    Column("is_initial", Boolean, nullable=False),  # made by the import, not by a later scan
)

# A study's reference label, and the diagnosis that decided it. `db.record.references` derives the rows.
reference_labels = Table(
    "reference_labels",
    metadata,
    _build_foreign_key("study_id", "studies", primary_key=True, autoincrement=False),
    Column("label", SanitizedText, nullable=False),
    Column("diagnosis_id", Id),
)

# A deleted study, by the id that it had. Discovery excludes its files until an admin lifts the tombstone.
tombstones = Table(
    "tombstones",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),
    Column("deleted_at", UtcDateTime, nullable=False, default=now),
    Column("deleted_by", SanitizedText, nullable=False),
)

# SHA-256 digests by which a deleted study's files and directories are recognised.
tombstone_digests = Table(
    "tombstone_digests",
    metadata,
    Column("digest", Text, primary_key=True),
    _build_foreign_key("tombstone_id", "tombstones", primary_key=True, index=True),
)

# Requests

# A request to analyse some paths or an upload with one model.
batches = Table(
    "batches",
    metadata,
    Column("id", Id, primary_key=True),
    Column("state", EnumText(BatchState), nullable=False, default=BatchState.RUNNING),
    Column("method", Text, nullable=False),
    Column("model_checksum", Text, nullable=False),
    Column("threshold", Double, nullable=False, server_default="0.5"),
    Column("sources", JSON, nullable=False),  # the first few, for display
    Column("source_count", Integer, nullable=False),
    Column("roots", JSON(none_as_null=True)),  # what discovery may read; null allows all
    Column("signature", Text, nullable=False, index=True),  # equal for identical requests
    Column("urgent", Boolean, nullable=False),
    Column("local", Boolean, nullable=False),  # run by the command that submitted it, not by workers
    Column("whole_studies", Boolean, nullable=False),  # its source never splits a study over shards
    Column("settle_seconds", Double),  # minimum time since a directory changed; null unless watched
    Column("submitted_by", SanitizedText),
    Column("created_at", UtcDateTime, nullable=False, default=now),
    Column("finished_at", UtcDateTime, index=True),
    Column(
        "timed_from", UtcDateTime, nullable=False, default=now
    ),  # the rate excludes work before the last resume
    Column("timed_base", BigInteger, nullable=False, default=0),
    Column("segmenter_digest", Text),  # see `brainsieve.models.versions`; null in batches of 0.2.0
    Column("classifier_digest", Text),
    sqlite_autoincrement=True,
)

# Its `id` is drawn from those of studies, and its first study takes that id unless it is known already.
uploads = Table(
    "uploads",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),
    _build_foreign_key("batch_id", "batches", nullable=False, unique=True),
    Column("study_id", Id, index=True),  # null until it is opened
    Column("name", SanitizedText, nullable=False),
    Column("folder", Text),  # in the artifact store; null once the file is removed
    Column("created_at", UtcDateTime, nullable=False, default=now),
    Column("purge_due", Double),  # on the database's clock; null unless the file holds a deleted study
    _build_partial_index("ix_uploads_stored", "created_at", where="folder IS NOT NULL"),
    _build_partial_index("ix_uploads_purge_due", "purge_due", where="purge_due IS NOT NULL"),
)

ignored = Table(
    "ignored",
    metadata,
    Column("id", Id, primary_key=True),
    _build_foreign_key("batch_id", "batches", nullable=False),
    Column("source", SanitizedText, nullable=False),
    Column("reason", SanitizedText, nullable=False),
    Index(None, "batch_id", "id"),
)

# Files that were read together, so that a later scan need not read them again.
file_indexes = Table(
    "file_indexes",
    metadata,
    Column("id", Id, primary_key=True),
    Column("place", Text, nullable=False, index=True),  # a digest of the directory's or file's URL
    Column("marks", LargeBinary, nullable=False),  # digests of the files' names, sizes and change stamps
    Column("ignored", JSON, nullable=False),
    Column("again", JSON(none_as_null=True)),  # a shard that repeats it, if access to some files was denied
    Column("upload", Text),  # the file's name in the artifact store, if it is one
    sqlite_autoincrement=True,
)

# The fields of `brainsieve.ingest.Part`. `key` is that of its study.
parts = Table(
    "parts",
    metadata,
    Column("id", Id, primary_key=True),
    _build_foreign_key("index_id", "file_indexes", nullable=False, index=True),
    Column("key", Text, nullable=False, index=True),
    Column("source", SanitizedText, nullable=False),
    Column("files", Integer, nullable=False),
    Column("payload", LargeBinary, nullable=False),
    *(
        Column(name, SanitizedText)
        for name in ("study_uid", "patient_id", "issuer", "accession", "date", "description")
    ),
    Column("visit", Integer),
    *build_columns(ScanFacts),
)

# Work

# Unfinished work only: a shard to search, an analysis to run, or a patient to follow.
jobs = Table(
    "jobs",
    metadata,
    Column("id", Id, primary_key=True),
    _build_foreign_key("batch_id", "batches"),
    _build_foreign_key("analysis_id", "analyses", unique=True),
    Column("patient", Id),
    Column("is_shard", Boolean, nullable=False),
    Column("stage", Text, nullable=False),
    Column("state", Text, nullable=False, default=JobState.WAITING),
    Column("priority", Integer, nullable=False),
    Column("due", Double),  # on the database's clock: when its message was sent, or its lease or delay ends
    Column("backoff", Integer, nullable=False, default=1),  # doubles each time that its message is sent again
    Column("fencing_token", Integer, nullable=False, default=0),  # counts claims; only the latest may write
    Column("worker", Text),
    Column("failures", Integer, nullable=False, default=0),
    Column("last_error", SanitizedText),  # or what it waits for
    Column("stalled_since", Double),
    Column("folder", Text),  # of this attempt, in the artifact store
    Column("payload", JSON, nullable=False, default={}),
    Column("progress", Double),  # the completed fraction of this attempt, if its handler reports one
    Index(None, "batch_id", "is_shard", "state", "id"),
    Index(None, "state", "due"),
    _build_partial_index("ix_jobs_patient", "patient", where="patient IS NOT NULL"),
    sqlite_autoincrement=True,
)

# A BIDS or nnU-Net cohort that a job writes to the artifact store. It has the id of that job.
cohort_exports = Table(
    "cohort_exports",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),
    Column("status", Text),  # `ready`, `expired` or `withdrawn`; null while it follows from the job's state
    Column("format", Text, nullable=False),
    Column("pseudonymised", Boolean, nullable=False),
    Column("channels", JSON(none_as_null=True)),  # of nnU-Net; null until they are selected
    Column("requested_by", SanitizedText, nullable=False),
    Column("created_at", UtcDateTime, nullable=False, default=now),
    Column("expires_at", UtcDateTime, index=True),  # null once its files are removed
    Column("directory", Text, nullable=False),  # in the artifact store
    Column("tables_part", Text),  # the zip in `directory` that has the data set's index files
    Column("study_count", Integer, nullable=False),
    Column("exported_count", Integer, nullable=False, default=0),
    Column("left_out_count", Integer, nullable=False, default=0),
    Column("failed_count", Integer, nullable=False, default=0),
    Column("size_bytes", BigInteger, nullable=False, default=0),
)

# The selected analyses of a cohort export that still has files, by patient and then by date.
cohort_members = Table(
    "cohort_members",
    metadata,
    _build_foreign_key("export_id", "cohort_exports", primary_key=True),
    Column("position", Integer, primary_key=True),
    _build_foreign_key("analysis_id", "analyses", nullable=False, index=True),
    Column("part", Text),  # the zip in the export's `directory` that has this study's files
    Column("receipt", JSON(none_as_null=True)),  # its outcome and metadata; null until it is exported
)

# A site model that a job fits. It has the id of that job.
adaptations = Table(
    "adaptations",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),
    Column("requested_by", SanitizedText, nullable=False),
    Column("created_at", UtcDateTime, nullable=False, default=now),
    Column("report", JSON(none_as_null=True)),  # an `AdaptationReport`; null until the job has ended
    Column("model_checksum", Text),  # of the model in the artifact store; null unless one was written
)

# A request to run one of the site's tools on some studies. Its `id` is drawn from those of batches.
tool_runs = Table(
    "tool_runs",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),
    Column("tool", Text, nullable=False),
    Column("state", EnumText(BatchState), nullable=False, default=BatchState.RUNNING),
    Column("use_mask", Boolean, nullable=False),
    Column("local", Boolean, nullable=False),  # run by the command that submitted it, not by workers
    Column("signature", Text, nullable=False),  # equal for identical requests
    Column("requested_by", SanitizedText, nullable=False),
    Column("created_at", UtcDateTime, nullable=False, default=now),
    Column("finished_at", UtcDateTime, index=True),
)

# One study of a tool run. It has a job only while it is in the run's window.
tool_tasks = Table(
    "tool_tasks",
    metadata,
    _build_foreign_key("run_id", "tool_runs", primary_key=True),
    _build_foreign_key("study_id", "studies", primary_key=True, index=True),
    Column("status", Text, nullable=False),
    Column("job_id", Id, index=True),
    Column("result_id", Id),
    Column("reused", Boolean),
    Column("mask_use", Text),  # a `MaskUse`, if the run has `use_mask`
    Column("reason_code", Text),  # a `ToolReasonCode`
    Column("reason", SanitizedText),
    Column("log", SanitizedText),  # the end of the tool's output, if it failed
    Index(None, "run_id", "status", "study_id"),
)

# What a tool made of the images of `analysis_id`. One for each study and tool is current.
tool_results = Table(
    "tool_results",
    metadata,
    Column("id", Id, primary_key=True),
    _build_foreign_key("study_id", "studies", nullable=False, index=True),
    Column("analysis_id", Id, nullable=False),
    Column("tool", Text, nullable=False),
    Column("is_current", Boolean, nullable=False),
    Column("digest", Text, nullable=False),  # of the declaration, the tool's files and the inputs
    Column("fingerprint", Text),  # that of the analysis
    Column("directory", Text),  # in the artifact store; null without a mask
    Column("labels", JSON, nullable=False),  # as declared
    Column("measurements", JSON, nullable=False),
    Column("notes", JSON, nullable=False),
    Column("mask_analysis_id", Id),  # the latest analysis that `--use-mask` derived from it
    Column("seconds", Double, nullable=False),
    Column("created_at", UtcDateTime, nullable=False, default=now),
    Index(None, "tool", "is_current", "study_id"),
    sqlite_autoincrement=True,
)

# The measurements of the current `tool_results`, for filtering. It is derived. Every value is finite.
tool_measurements = Table(
    "tool_measurements",
    metadata,
    _build_foreign_key("study_id", "studies", primary_key=True),
    Column("tool", Text, primary_key=True),
    Column("name", SanitizedText, primary_key=True),
    Column("value", Double, nullable=False),
    Column("fingerprint", Text),  # a row applies to the study's analyses with this fingerprint
    Index(None, "tool", "name", "value"),
)

# A tool's tumour mask against that of an analysis. It is derived. The figures are null if not comparable.
tool_overlaps = Table(
    "tool_overlaps",
    metadata,
    _build_foreign_key("result_id", "tool_results", primary_key=True),
    _build_foreign_key("analysis_id", "analyses", primary_key=True, index=True),
    Column("dice", Double),  # null if both masks are empty
    Column("tool_volume_ml", Double),
    Column("other_volume_ml", Double),
)

# What a held job had when its analysis was cancelled.
set_aside = Table(
    "set_aside",
    metadata,
    _build_foreign_key("analysis_id", "analyses", primary_key=True, autoincrement=False),
    Column("folder", Text, nullable=False),
    Column("payload", JSON, nullable=False),
)

counters = Table(
    "counters",
    metadata,
    Column("batch_id", Id, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("detail", SanitizedText, primary_key=True),
    Column("stripe", Integer, primary_key=True),
    Column("amount", BigInteger, nullable=False),
)

workers = Table(
    "workers",
    metadata,
    Column("name", Text, primary_key=True),
    Column("host", Text, nullable=False),
    Column("pid", Integer, nullable=False),
    Column("version", Text, nullable=False),
    Column("stages", JSON, nullable=False),
    Column("concurrency", Integer, nullable=False),
    Column("local", Boolean, nullable=False),  # a scan command, which works on its own batch alone
    Column("started_at", UtcDateTime, nullable=False),
    Column("due", Double, nullable=False),  # on the database's clock: when it counts as dead
)

# Directories in the artifact store that no row references.
pending_deletions = Table(
    "pending_deletions",
    metadata,
    Column("id", Id, primary_key=True),
    Column("folder", Text, nullable=False),
    Column("due", Double, nullable=False),  # on the database's clock
)

pacs_connections = Table(
    "pacs_connections",
    metadata,
    Column("pacs", Text, primary_key=True),
    Column("slot", Integer, primary_key=True),
    Column("holder", Text, nullable=False),
    Column("due", Double, nullable=False),  # on the database's clock: when the slot is free again
)

outbox = Table(
    "outbox",
    metadata,
    Column("id", Text, primary_key=True),
    Column("address", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("subject_id", Id, nullable=False),
    Column("created_at", UtcDateTime, nullable=False, default=now),
    Column("attempts", Integer, nullable=False, default=0),
    Column("due", Double, nullable=False, default=clock()),
    Index(None, "address", "due"),
)

# The site

# A revoked key keeps its row and its name, so that a name in the audit trail means one key.
keys = Table(
    "keys",
    metadata,
    Column("id", Id, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("role", Text, nullable=False),
    Column("digest", Text, nullable=False, unique=True),
    Column("created_at", UtcDateTime, nullable=False, default=now),
    Column("revoked_at", UtcDateTime),
)

audit = Table(
    "audit",
    metadata,
    Column("id", Id, primary_key=True),
    Column("at", UtcDateTime, nullable=False, default=now),
    Column("actor", SanitizedText, nullable=False),  # a key's name, or `local:` and a user's
    Column("action", Text, nullable=False),
    Column("study_id", Id),
    Column("batch_id", Id),
    Column("detail", JSON, nullable=False),
    Index(None, "study_id", "id"),
    Index(None, "actor", "id"),
    Index(None, "action", "id"),
    sqlite_autoincrement=True,
)

# Labels that reviewers may give besides the model's own.
site_labels = Table(
    "site_labels",
    metadata,
    Column("name", Text, primary_key=True),
    Column("position", Integer, nullable=False, server_default="0"),  # from 0; it never changes
)

site_secrets = Table(
    "site_secrets",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", LargeBinary, nullable=False),
)

site_settings = Table(
    "site_settings",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", SanitizedText, nullable=False),
)
