"""Keys, the audit trail, verdicts, the site's secrets, and the view for analysts."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

# Later migrations may add columns at the end, but never rename, retype or drop one.
STUDY_RESULTS = """
CREATE VIEW study_results AS
SELECT s.id, s.source, s.status, s.reason, s.label, s.tumor_probability, r.probabilities,
       r.tumor_area_px, r.image_area_px, r.tumor_area_mm2, r.tumor_volume_ml, r.psnr, r.mse, r.mask,
       r.key_slice, r.lesions, r.series, r.notes, r.seconds, r.features,
       s.method, s.model_checksum, s.batch_id,
       s.study_uid, s.patient_id, s.issuer, s.accession, s.study_date, s.description,
       s.created_at, s.finished_at,
       v.decision AS verdict_decision, v.label AS verdict_label,
       v.reviewer AS verdict_by, v.reviewed_at AS verdict_at
FROM studies s
LEFT JOIN results r ON r.study_id = s.id
LEFT JOIN verdicts v ON v.study_id = s.id
"""


def upgrade() -> None:
    op.create_table(
        "keys",
        sa.Column("id", ID, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("revoked_at", sa.DateTime(timezone=True)),
        sa.PrimaryKeyConstraint("id", name="pk_keys"),
        sa.UniqueConstraint("name", name="uq_keys_name"),
        sa.UniqueConstraint("digest", name="uq_keys_digest"),
    )
    op.create_table(
        "audit",
        sa.Column("id", ID, nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("study_id", ID),
        sa.Column("batch_id", ID),
        sa.Column("detail", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_audit"),
        sqlite_autoincrement=True,
    )
    for column in ("study_id", "actor", "action"):
        op.create_index(f"ix_audit_{column}_id", "audit", [column, "id"])
    op.create_table(
        "verdicts",
        sa.Column("study_id", ID, nullable=False),
        sa.Column("decision", sa.Text(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("reviewer", sa.Text(), nullable=False),
        sa.Column("reviewed_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(
            ["study_id"], ["results.study_id"], name="fk_verdicts_study_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("study_id", name="pk_verdicts"),
    )
    op.create_index("ix_verdicts_decision", "verdicts", ["decision"])
    op.create_table(
        "site_secrets",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_site_secrets"),
    )
    _partial_index("ix_studies_flagged", "studies", ["id"], "label != 'no_tumor'")
    _partial_index("ix_studies_worklist", "studies", ["tumor_probability", "id"], "label != 'no_tumor'")
    _partial_index("ix_batches_uploads", "batches", ["finished_at"], "upload IS NOT NULL")
    op.execute(STUDY_RESULTS)


def _partial_index(name: str, table: str, columns: list[str], where: str) -> None:
    op.create_index(name, table, columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where))
