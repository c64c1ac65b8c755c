"""All-clears that a cancelled batch had reached, and patients' IDs under other roots."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "set_aside",
        sa.Column("analysis_id", _ID, autoincrement=False),
        sa.Column("folder", sa.Text(), nullable=False),
        sa.Column("payload", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("analysis_id", name="pk_set_aside"),
        sa.ForeignKeyConstraint(
            ["analysis_id"], ["analyses.id"], name="fk_set_aside_analysis_id", ondelete="CASCADE"
        ),
    )
    op.create_table(
        "patient_aliases",
        sa.Column("identifier", sa.Text()),
        sa.Column("namespace", sa.Text()),
        sa.Column("patient", _ID, nullable=False),
        sa.PrimaryKeyConstraint("identifier", "namespace", name="pk_patient_aliases"),
        sa.ForeignKeyConstraint(
            ["patient"], ["patients.id"], name="fk_patient_aliases_patient", ondelete="CASCADE"
        ),
    )
    op.create_index("ix_patient_aliases_patient", "patient_aliases", ["patient"])
