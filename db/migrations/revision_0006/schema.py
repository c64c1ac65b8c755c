"""The tables, indexes and view of revision 0006."""

from typing import Any

import sqlalchemy as sa
from alembic import op

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TIME = sa.DateTime(timezone=True)

_RENAMED = {"surveys": "file_indexes", "tallies": "counters", "litter": "pending_deletions"}
_REPLACED = {"studies": "old_studies", "jobs": "old_jobs"}
_LESION_COLUMNS: dict[str, Any] = {
    "voxels": sa.BigInteger,
    "volume_ml": sa.Double,
    "longest_diameter_px": sa.Double,
    "longest_diameter_mm": sa.Double,
    "side": sa.Text,
    "centre_ras_mm": sa.JSON(none_as_null=True),
    "centre_voxel": sa.JSON(none_as_null=True),
    "region": sa.Text,
    "perpendicular_diameter_mm": sa.Double,
    "series": sa.BigInteger,
}
LESIONS = sa.table(
    "lesions", *map(sa.column, ("analysis_id", "number")), *(sa.column(*c) for c in _LESION_COLUMNS.items())
)
_INDEXES = {
    "studies": ["patient", "study_uid", "patient_id", "accession", "study_date", "patient_age"],
    "changes": ["patient", "trend analysis_id"],
    "comments": ["study_id"],
    "study_keys": ["study_key"],
    "former_ids": ["study_id"],
    "analyses": [
        "study_id",
        "status study_id",
        "cause study_id",
        "label study_id",
        "tumor_probability study_id",
        "label tumor_probability study_id",
        "tumor_volume_ml study_id",
        "sequence_bits study_id",
    ],
    "locations": ["study_id", "analysis_id"],
    "reviews": ["study_id", "analysis_id", "decision"],
    "uploads": ["study_id"],
    "file_indexes": ["place"],
    "parts": ["index_id"],
    "jobs": ["batch_id is_shard state id", "state due"],
}
_PARTIAL_INDEXES = [
    ("analyses", "current", "study_id", "is_current = true"),
    ("analyses", "flagged", "study_id", "label != 'no_tumor'"),
    ("analyses", "worklist", "tumor_probability study_id", "label != 'no_tumor'"),
    ("lesions", "region", "region analysis_id", "number = 0"),
    ("lesions", "side", "side analysis_id", "number = 0"),
    ("jobs", "patient", "patient", "patient IS NOT NULL"),
    ("uploads", "stored", "created_at", "folder IS NOT NULL"),
]

# Later migrations may add columns at the end, but never rename, retype or drop one.
_STUDY_RESULTS = """
VIEW study_results AS
SELECT s.id, s.source, a.status, a.reason, a.label, a.tumor_probability, a.probabilities,
       a.tumor_area_px, a.image_area_px, a.tumor_area_mm2, a.tumor_volume_ml, a.psnr, a.mse,
       {root} || '/' || a.folder || '/' || a.mask AS mask,
       CAST(a.key_slice AS integer) AS key_slice,
       CASE WHEN a.status = 'done' THEN
           (SELECT {lesions} FROM lesions l WHERE l.analysis_id = a.id) END AS lesions,
       a.series, a.notes, a.seconds, a.features, a.method, a.model_checksum, a.batch_id,
       s.study_uid, s.patient_id, s.issuer, s.accession, s.study_date, s.description,
       a.created_at, a.finished_at,
       v.decision AS verdict_decision, v.label AS verdict_label,
       v.reviewer AS verdict_by, v.reviewed_at AS verdict_at,
       a.caution, {root} || '/' || a.folder || '/' || a.parts_mask AS parts_mask,
       a.core_volume_ml, a.enhancing_volume_ml, a.edema_volume_ml, a.other_findings,
       s.patient, a.id AS analysis_id, a.threshold, a.pipeline_version, a.models,
       v.analysis_id AS verdict_analysis_id, a.outlined_by, a.model_analysis_id,
       a.sequences, s.patient_age, s.patient_sex, s.manufacturer, s.scanner_model, s.field_strength_t,
       c.prior_id AS change_prior_id, c.days AS change_days, c.trend AS change_trend,
       c.volume_percent AS change_volume_percent, c.enhancing_percent AS change_enhancing_percent,
       c.diameters_percent AS change_diameters_percent, c.new_lesions AS change_new_lesions,
       c.vanished_lesions AS change_vanished_lesions, c.nadir_id AS change_nadir_id,
       c.nadir_volume_percent AS change_nadir_volume_percent
FROM studies s
JOIN analyses a ON a.study_id = s.id AND a.is_current = true
LEFT JOIN changes c ON c.analysis_id = a.id
LEFT JOIN reviews v
    ON v.id = (SELECT max(id) FROM reviews WHERE study_id = s.id) AND v.decision IS NOT NULL
"""


def is_sqlite() -> bool:
    return op.get_bind().dialect.name == "sqlite"


def make_room() -> None:
    """Rename the tables that stay, and move aside those whose names new ones take."""
    if is_sqlite():
        op.execute("DROP VIEW study_results")
    for table, new_name in (_RENAMED | _REPLACED).items():
        for index in sa.inspect(op.get_bind()).get_indexes(table):
            if "duplicates_constraint" not in index:
                op.drop_index(str(index["name"]))
        op.execute(f"ALTER TABLE {table} RENAME TO {new_name}")
        if not is_sqlite():
            op.execute(f"ALTER INDEX pk_{table} RENAME TO pk_{new_name}")
            op.execute(f"ALTER SEQUENCE IF EXISTS {table}_id_seq RENAME TO {new_name}_id_seq")
    op.drop_index("ix_parts_survey_id")
    op.execute("ALTER TABLE parts RENAME COLUMN survey_id TO index_id")
    if not is_sqlite():
        op.execute("ALTER TABLE parts RENAME CONSTRAINT fk_parts_survey_id TO fk_parts_index_id")
    op.add_column("file_indexes", sa.Column("upload", sa.Text))
    for column in _scan_facts():
        op.add_column("parts", column)
    op.add_column("batches", sa.Column("threshold", sa.Double, nullable=False, server_default="0.5"))
    op.add_column("batches", sa.Column("settle_seconds", sa.Double))


def create_tables() -> None:
    _create(
        "patients",
        *_required(sa.Text, "namespace identifier"),
        *_optional(sa.Text, "pseudonym_namespace"),
        sa.Column("followed", sa.Boolean, nullable=False, server_default=sa.text("true")),
        sa.UniqueConstraint("identifier", "namespace", name="uq_patients_identifier_namespace"),
    )
    _create(
        "studies",
        *_optional(sa.Text, "key"),
        *_optional(sa.JSON, "shard"),
        *_optional(ID, "patient"),
        *_required(sa.Text, "source"),
        *_optional(sa.Text, "study_uid patient_id issuer accession study_date description file_name"),
        *_scan_facts(),
        *_required(sa.Integer, "version"),
        *_optional(sa.JSON, "flagged_series"),
        sa.ForeignKeyConstraint(["patient"], ["patients.id"], name="fk_studies_patient"),
        sa.UniqueConstraint("key", name="uq_studies_key"),
    )
    _create("study_keys", *_required(sa.Text, "key study_key"), key="key")
    _create("former_ids", *_required(ID, "id study_id batch_id"), key="id", owners={"study_id": "studies"})
    _create(
        "analyses",
        *_required(ID, "study_id batch_id"),
        *_required(sa.Boolean, "is_current is_copy"),
        *_required(sa.Text, "status"),
        *_optional(sa.Text, "cause reason"),
        *_required(sa.Integer, "attempts"),
        *_optional(sa.Text, "fingerprint"),
        *_optional(sa.JSON, "sources"),
        *_optional(sa.Boolean, "incomplete"),
        *_required(TIME, "created_at"),
        *_optional(TIME, "finished_at"),
        *_optional(sa.Text, "folder method model_checksum pipeline_version mask parts_mask label caution"),
        *_optional(sa.Double, "threshold tumor_probability tumor_area_mm2 tumor_volume_ml psnr mse"),
        *_optional(sa.Double, "core_volume_ml enhancing_volume_ml edema_volume_ml"),
        *_optional(sa.BigInteger, "tumor_area_px image_area_px key_slice"),
        *_optional(sa.JSON, "models seconds probabilities series sequences notes other_findings placement"),
        *_optional(sa.Integer, "sequence_bits"),
        *_optional(sa.Text, "outlined_by"),
        *_optional(sa.BigInteger, "model_analysis_id"),
        *_optional(sa.JSON, "features"),  # last, so that SQLite reaches the others without reading past it
        owners={"study_id": "studies"},
    )
    _create(
        "lesions",
        *_required(ID, "analysis_id"),
        *_required(sa.Integer, "number"),
        *(sa.Column(*column) for column in _LESION_COLUMNS.items()),
        key="analysis_id number",
        owners={"analysis_id": "analyses"},
    )
    _create(
        "locations",
        *_required(ID, "batch_id study_id analysis_id"),
        *_required(sa.JSON, "sources"),
        *_optional(sa.Text, "patient_id description"),
        *_required(sa.Boolean, "reused"),
        key="batch_id study_id",
        owners={"batch_id": "batches", "study_id": "studies", "analysis_id": "analyses"},
    )
    _create(
        "reviews",
        *_required(ID, "study_id analysis_id"),
        *_required(sa.Text, "action actor"),
        *_required(TIME, "recorded_at"),
        *_optional(sa.Text, "decision label reviewer"),
        *_optional(TIME, "reviewed_at"),
        *_optional(ID, "replaces_id"),
        owners={"study_id": "studies", "analysis_id": "analyses"},
    )
    _create(
        "changes",
        *_required(ID, "analysis_id patient"),
        *_required(sa.Text, "inputs"),
        *_optional(sa.Text, "trend"),
        *_optional(sa.BigInteger, "prior_id days new_lesions vanished_lesions nadir_id"),
        *_optional(sa.Double, "volume_percent enhancing_percent diameters_percent"),
        *_optional(sa.Double, "nadir_volume_percent nadir_enhancing_percent nadir_diameters_percent"),
        *_optional(sa.JSON, "sequences notes"),
        key="analysis_id",
        owners={"analysis_id": "analyses"},
    )
    of_study = {"study_id": "studies"}
    _create(
        "comments",
        *_required(ID, "study_id analysis_id"),
        *_required(sa.Text, "author text"),
        *_required(TIME, "written_at"),
        owners=of_study,
    )
    _create("samples", *_required(ID, "study_id"), key="study_id", owners=of_study)
    held = (*_required(ID, "study_id"), *_required(sa.Text, "reviewer"), *_required(sa.Double, "due"))
    _create("holds", *held, key="study_id", owners=of_study)
    _create("site_labels", *_required(sa.Text, "name"), key="name")
    _create(
        "uploads",
        *_required(ID, "id batch_id"),
        *_optional(ID, "study_id"),
        *_required(sa.Text, "name"),
        *_optional(sa.Text, "folder"),
        *_required(TIME, "created_at"),
        sa.UniqueConstraint("batch_id", name="uq_uploads_batch_id"),
        key="id",
        owners={"batch_id": "batches"},
    )
    _create(
        "jobs",
        *_required(ID, "batch_id"),
        *_optional(ID, "analysis_id patient"),
        *_required(sa.Boolean, "is_shard"),
        *_required(sa.Text, "stage state"),
        *_required(sa.Integer, "priority backoff fencing_token failures"),
        *_optional(sa.Double, "due stalled_since"),
        *_optional(sa.Text, "worker last_error folder"),
        *_required(sa.JSON, "payload"),
        sa.UniqueConstraint("analysis_id", name="uq_jobs_analysis_id"),
        owners={"batch_id": "batches", "analysis_id": "analyses"},
    )
    _create("site_settings", *_required(sa.Text, "name value"), key="name")


def create_indexes() -> None:
    for table, indexes in _INDEXES.items():
        for columns in map(str.split, indexes):
            op.create_index("_".join(["ix", table, *columns]), table, columns)
    for table, name, names, condition in _PARTIAL_INDEXES:
        where: dict[str, Any] = dict.fromkeys(("sqlite_where", "postgresql_where"), sa.text(condition))
        op.create_index(f"ix_{table}_{name}", table, names.split(), unique=name == "current", **where)
    for column in ("accession", "patient_id", "file_name"):
        op.create_index(f"ix_studies_lower_{column}", "studies", [sa.text(f"lower({column})")])


def create_view() -> None:
    root = "(SELECT value FROM site_settings WHERE name = 'artifact_root')"
    if is_sqlite():
        fields = ", ".join(f"'{name}', {_sqlite_json(name)}" for name in _LESION_COLUMNS)
        verb, lesions = "CREATE", f"json_group_array(json_object({fields}))"
    else:  # replacing a view keeps what was granted on it
        fields = ", ".join(f"'{name}', l.{name}" for name in _LESION_COLUMNS)
        verb = "CREATE OR REPLACE"
        lesions = f"coalesce(json_agg(json_build_object({fields}) ORDER BY l.number), '[]')"
    op.execute(verb + _STUDY_RESULTS.format(root=root, lesions=lesions))


def drop_old() -> None:
    for table in ("verdicts", "results", "members", "old_jobs", "old_studies"):
        op.drop_table(table)
    for index in ("ix_batches_uploads", "ix_batches_promised_id"):
        op.drop_index(index)
    for column in ("upload", "promised_id", "answer_id"):
        op.drop_column("batches", column)
    if not is_sqlite():
        op.execute("ANALYZE patients, studies, analyses, lesions, locations, reviews, uploads, jobs")


def _scan_facts() -> list[sa.Column[Any]]:
    return [
        *_optional(sa.Integer, "visit"),
        *_optional(sa.BigInteger, "patient_age"),
        *_optional(sa.Text, "patient_sex manufacturer scanner_model"),
        *_optional(sa.Double, "field_strength_t"),
    ]


def _sqlite_json(column: str) -> str:
    """Left to itself, SQLite would round a number to 15 digits and quote a list."""
    if _LESION_COLUMNS[column] is sa.Double:
        return f"json(CASE WHEN l.{column} IS NOT NULL THEN printf('%!.17g', l.{column}) END)"
    return f"json(l.{column})" if isinstance(_LESION_COLUMNS[column], sa.JSON) else f"l.{column}"


def _create(table: str, *items: Any, key: str = "", owners: dict[str, str] | None = None) -> None:
    """Without a `key`, rows are numbered. `owners` has the table that each of some columns refers to."""
    references = (
        sa.ForeignKeyConstraint([column], [f"{owner}.id"], name=f"fk_{table}_{column}", ondelete="CASCADE")
        for column, owner in (owners or {}).items()
    )
    numbering = [] if key else [sa.Column("id", ID, nullable=False)]
    primary_key = sa.PrimaryKeyConstraint(*(key or "id").split(), name=f"pk_{table}")
    op.create_table(table, *numbering, *items, primary_key, *references, sqlite_autoincrement=not key)


def _required(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False, autoincrement=False) for name in names.split()]


def _optional(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names.split()]
