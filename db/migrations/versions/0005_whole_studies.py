"""A tumour's parts, other findings, and what keeps a study from being cleared on some of its files."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

# Later migrations may add columns at the end, but never rename, retype or drop one.
STUDY_RESULTS = """
VIEW study_results AS
SELECT s.id, s.source, s.status, s.reason, s.label, s.tumor_probability, r.probabilities,
       r.tumor_area_px, r.image_area_px, r.tumor_area_mm2, r.tumor_volume_ml, r.psnr, r.mse, r.mask,
       r.key_slice, r.lesions, r.series, r.notes, r.seconds, r.features,
       s.method, s.model_checksum, s.batch_id,
       s.study_uid, s.patient_id, s.issuer, s.accession, s.study_date, s.description,
       s.created_at, s.finished_at,
       v.decision AS verdict_decision, v.label AS verdict_label,
       v.reviewer AS verdict_by, v.reviewed_at AS verdict_at,
       r.caution, r.parts_mask, r.core_volume_ml, r.enhancing_volume_ml, r.edema_volume_ml, r.other_findings
FROM studies s
LEFT JOIN results r ON r.study_id = s.id
LEFT JOIN verdicts v ON v.study_id = s.id
"""
UNDER_WAY = "stage IN ('extract', 'classify')"


def upgrade() -> None:
    for name in ("caution", "parts_mask"):
        op.add_column("results", sa.Column(name, sa.Text()))
    for name in ("core_volume_ml", "enhancing_volume_ml", "edema_volume_ml"):
        op.add_column("results", sa.Column(name, sa.Double()))
    op.add_column("results", sa.Column("other_findings", sa.JSON()))
    op.add_column("surveys", sa.Column("again", sa.JSON()))
    op.add_column("studies", sa.Column("flagged_series", sa.JSON()))
    op.add_column("studies", sa.Column("incomplete", sa.Boolean()))
    # Its series are not known, so a study that is being analysed again is cleared only on request.
    op.execute("""UPDATE studies SET flagged_series = '[{"uid": "unknown"}]' WHERE was_flagged""")
    op.drop_column("studies", "was_flagged")
    op.drop_column("studies", "files")

    # What the first stage hands on has changed, so studies that are past it start again.
    op.execute(
        f"INSERT INTO litter (folder, due) SELECT folder, 0 FROM jobs WHERE {UNDER_WAY} AND folder != ''"
    )
    op.execute(
        "UPDATE jobs SET stage = 'segment', state = 'waiting', turn = turn + 1, folder = NULL, payload = '{}'"
        f" WHERE {UNDER_WAY}"
    )
    if op.get_bind().dialect.name == "sqlite":
        op.execute("DROP VIEW study_results")
        op.execute(f"CREATE {STUDY_RESULTS}")
    else:  # which keeps what was granted on it
        op.execute(f"CREATE OR REPLACE {STUDY_RESULTS}")
