"""Batches, studies, results, jobs and the catalogue of what discovery has read."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "batches",
        sa.Column("id", ID, nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("method", sa.Text(), nullable=False),
        sa.Column("model_checksum", sa.Text(), nullable=False),
        sa.Column("sources", sa.JSON(), nullable=False),
        sa.Column("source_count", sa.Integer(), nullable=False),
        sa.Column("roots", sa.JSON()),
        sa.Column("signature", sa.Text(), nullable=False),
        sa.Column("upload", sa.Text()),
        sa.Column("promised_id", ID),
        sa.Column("answer_id", ID),
        sa.Column("urgent", sa.Boolean(), nullable=False),
        sa.Column("local", sa.Boolean(), nullable=False),
        sa.Column("whole_studies", sa.Boolean(), nullable=False),
        sa.Column("submitted_by", sa.Text()),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("finished_at", sa.DateTime(timezone=True)),
        sa.Column("timed_from", sa.DateTime(timezone=True), nullable=False),
        sa.Column("timed_base", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_batches"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_batches_finished_at", "batches", ["finished_at"])
    op.create_index("ix_batches_promised_id", "batches", ["promised_id"])
    op.create_index("ix_batches_signature", "batches", ["signature"])
    op.create_table(
        "litter",
        sa.Column("id", ID, nullable=False),
        sa.Column("folder", sa.Text(), nullable=False),
        sa.Column("due", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_litter"),
    )
    op.create_table(
        "studies",
        sa.Column("id", ID, nullable=False),
        sa.Column("key", sa.Text()),
        sa.Column("fingerprint", sa.Text()),
        sa.Column("files", sa.Integer()),
        sa.Column("superseded", sa.JSON()),
        sa.Column("shard", sa.JSON()),
        sa.Column("method", sa.Text(), nullable=False),
        sa.Column("model_checksum", sa.Text(), nullable=False),
        sa.Column("batch_id", ID, nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("study_uid", sa.Text()),
        sa.Column("patient_id", sa.Text()),
        sa.Column("issuer", sa.Text()),
        sa.Column("accession", sa.Text()),
        sa.Column("study_date", sa.Text()),
        sa.Column("description", sa.Text()),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column("cause", sa.Text()),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("label", sa.Text()),
        sa.Column("tumor_probability", sa.Double()),
        sa.Column("was_flagged", sa.Boolean()),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("finished_at", sa.DateTime(timezone=True)),
        sa.PrimaryKeyConstraint("id", name="pk_studies"),
        sa.UniqueConstraint("key", "model_checksum", name="uq_studies_key_model_checksum"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_studies_accession", "studies", ["accession"])
    op.create_index("ix_studies_cause_id", "studies", ["cause", "id"])
    op.create_index("ix_studies_label_id", "studies", ["label", "id"])
    op.create_index("ix_studies_label_tumor_probability_id", "studies", ["label", "tumor_probability", "id"])
    op.create_index("ix_studies_patient_id", "studies", ["patient_id"])
    op.create_index("ix_studies_status_id", "studies", ["status", "id"])
    op.create_index("ix_studies_study_uid", "studies", ["study_uid"])
    op.create_index("ix_studies_tumor_probability_id", "studies", ["tumor_probability", "id"])
    op.create_table(
        "surveys",
        sa.Column("id", ID, nullable=False),
        sa.Column("place", sa.Text(), nullable=False),
        sa.Column("marks", sa.LargeBinary(), nullable=False),
        sa.Column("ignored", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_surveys"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_surveys_place", "surveys", ["place"])
    op.create_table(
        "tallies",
        sa.Column("batch_id", ID, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("detail", sa.Text(), nullable=False),
        sa.Column("stripe", sa.Integer(), nullable=False),
        sa.Column("amount", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("batch_id", "kind", "detail", "stripe", name="pk_tallies"),
    )
    op.create_table(
        "workers",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("pid", sa.Integer(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("stages", sa.JSON(), nullable=False),
        sa.Column("concurrency", sa.Integer(), nullable=False),
        sa.Column("local", sa.Boolean(), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("due", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_workers"),
    )
    op.create_table(
        "ignored",
        sa.Column("id", ID, nullable=False),
        sa.Column("batch_id", ID, nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["batch_id"], ["batches.id"], name="fk_ignored_batch_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name="pk_ignored"),
    )
    op.create_index("ix_ignored_batch_id_id", "ignored", ["batch_id", "id"])
    op.create_table(
        "jobs",
        sa.Column("id", ID, nullable=False),
        sa.Column("batch_id", ID, nullable=False),
        sa.Column("study_id", ID),
        sa.Column("is_shard", sa.Boolean(), nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("due", sa.Double()),
        sa.Column("turn", sa.Integer(), nullable=False),
        sa.Column("worker", sa.Text()),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("trouble", sa.Text()),
        sa.Column("stalled_since", sa.Double()),
        sa.Column("folder", sa.Text()),
        sa.Column("payload", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["batch_id"], ["batches.id"], name="fk_jobs_batch_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["study_id"], ["studies.id"], name="fk_jobs_study_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name="pk_jobs"),
        sa.UniqueConstraint("study_id", name="uq_jobs_study_id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_jobs_batch_id_is_shard_state_id", "jobs", ["batch_id", "is_shard", "state", "id"])
    op.create_index("ix_jobs_state_due", "jobs", ["state", "due"])
    op.create_table(
        "members",
        sa.Column("batch_id", ID, nullable=False),
        sa.Column("study_id", ID, nullable=False),
        sa.Column("sources", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["batch_id"], ["batches.id"], name="fk_members_batch_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["study_id"], ["studies.id"], name="fk_members_study_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("batch_id", "study_id", name="pk_members"),
    )
    op.create_index("ix_members_study_id", "members", ["study_id"])
    op.create_table(
        "parts",
        sa.Column("id", ID, nullable=False),
        sa.Column("survey_id", ID, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("files", sa.Integer(), nullable=False),
        sa.Column("payload", sa.LargeBinary(), nullable=False),
        sa.Column("study_uid", sa.Text()),
        sa.Column("patient_id", sa.Text()),
        sa.Column("issuer", sa.Text()),
        sa.Column("accession", sa.Text()),
        sa.Column("date", sa.Text()),
        sa.Column("description", sa.Text()),
        sa.ForeignKeyConstraint(["survey_id"], ["surveys.id"], name="fk_parts_survey_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name="pk_parts"),
    )
    op.create_index("ix_parts_key", "parts", ["key"])
    op.create_index("ix_parts_survey_id", "parts", ["survey_id"])
    op.create_table(
        "results",
        sa.Column("study_id", ID, autoincrement=False, nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("tumor_probability", sa.Double(), nullable=False),
        sa.Column("probabilities", sa.JSON(), nullable=False),
        sa.Column("tumor_area_px", sa.BigInteger(), nullable=False),
        sa.Column("image_area_px", sa.BigInteger(), nullable=False),
        sa.Column("tumor_area_mm2", sa.Double()),
        sa.Column("tumor_volume_ml", sa.Double()),
        sa.Column("psnr", sa.Double()),
        sa.Column("mse", sa.Double(), nullable=False),
        sa.Column("key_slice", sa.Integer(), nullable=False),
        sa.Column("mask", sa.Text()),
        sa.Column("folder", sa.Text(), nullable=False),
        sa.Column("lesions", sa.JSON(), nullable=False),
        sa.Column("series", sa.JSON(), nullable=False),
        sa.Column("notes", sa.JSON(), nullable=False),
        sa.Column("seconds", sa.JSON(), nullable=False),
        sa.Column("features", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["study_id"], ["studies.id"], name="fk_results_study_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("study_id", name="pk_results"),
    )
