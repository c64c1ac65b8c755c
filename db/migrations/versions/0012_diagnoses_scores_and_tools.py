"""Reference diagnoses, stored scores, site models and tool runs. It rewrites no existing row."""

import re

import sqlalchemy as sa
from alembic import op

from brainsieve.db.migrations.revision_0006.schema import is_sqlite

revision = "0012"
down_revision = "0011"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_TIME = sa.DateTime(timezone=True)

# `aggregate` builds a JSON object from rows, `json` keeps a nested one an object, and `equals` matches NULLs.
_NEW_VIEW_COLUMNS = """,
       (SELECT label FROM reference_labels WHERE study_id = s.id) AS reference_label,
       (SELECT coalesce({aggregate}(tool, {json}(numbers)), '{{}}') FROM (
            SELECT tool, {aggregate}(name, value) AS numbers FROM tool_measurements
            WHERE study_id = s.id AND fingerprint {equals} a.fingerprint GROUP BY tool
       ) AS tools) AS measurements"""
_SQLITE_SYNTAX = {"aggregate": "json_group_object", "json": "json", "equals": "IS"}
_POSTGRESQL_SYNTAX = {"aggregate": "json_object_agg", "json": "to_json", "equals": "IS NOT DISTINCT FROM"}


def upgrade() -> None:
    _create_diagnoses()
    _create_scores()
    _create_adaptations()
    _create_tool_runs()
    _create_tool_results()
    _extend_view()


def _create_diagnoses() -> None:
    _create_table(
        "diagnosis_imports",
        "id",
        sa.Column("id", _ID),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("imported_by", sa.Text(), nullable=False),
        sa.Column("imported_at", _TIME, nullable=False),
        sa.Column("withdrawn_by", sa.Text()),
        sa.Column("withdrawn_at", _TIME),
        sa.Column("row_count", sa.Integer(), nullable=False),
        *(sa.Column(name, sa.JSON(), nullable=False) for name in ("labels", "causes", "added_labels")),
        sqlite_autoincrement=True,
    )
    _create_table(
        "diagnoses",
        "id",
        sa.Column("id", _ID),
        sa.Column("import_id", _ID, nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("digest", sa.BigInteger(), nullable=False),
        sa.Column("patient_digest", sa.BigInteger()),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("date", sa.Text()),
        sa.UniqueConstraint("import_id", "position", name="uq_diagnoses_import_id_position"),
        sqlite_autoincrement=True,
        import_id="diagnosis_imports",
    )
    _create_index("diagnoses", "digest")
    _create_table(
        "diagnosis_matches",
        "diagnosis_id study_id",
        sa.Column("diagnosis_id", _ID),
        sa.Column("study_id", _ID),
        sa.Column("is_initial", sa.Boolean(), nullable=False),
        diagnosis_id="diagnoses",
        study_id="studies",
    )
    _create_index("diagnosis_matches", "study_id")
    _create_table(
        "reference_labels",
        "study_id",
        sa.Column("study_id", _ID, autoincrement=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("diagnosis_id", _ID),
        study_id="studies",
    )


def _create_scores() -> None:
    op.add_column("analyses", sa.Column("scores_id", _ID))
    op.add_column("lesions", sa.Column("embedding", sa.LargeBinary()))
    _create_table(
        "analysis_scores",
        "analysis_id",
        sa.Column("analysis_id", _ID, autoincrement=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("directory", sa.Text(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        analysis_id="analyses",
    )
    _create_table(
        "lesion_embeddings",
        "analysis_id number",
        sa.Column("analysis_id", _ID),
        sa.Column("number", sa.Integer()),
        sa.Column("segmenter_version", sa.Text(), nullable=False),
        sa.Column("embedding", sa.LargeBinary(), nullable=False),
        analysis_id="analyses",
    )


def _create_adaptations() -> None:
    _create_table(
        "adaptations",
        "id",
        sa.Column("id", _ID, autoincrement=False),
        sa.Column("requested_by", sa.Text(), nullable=False),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("report", sa.JSON()),
        sa.Column("model_checksum", sa.Text()),
    )
    op.add_column("analyses", sa.Column("uncertainty", sa.Double(), nullable=False, server_default="0"))
    _create_index("analyses", "uncertainty", "study_id")


def _create_tool_runs() -> None:
    _create_table(
        "tool_runs",
        "id",
        sa.Column("id", _ID, autoincrement=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("tool", "state")),
        *(sa.Column(name, sa.Boolean(), nullable=False) for name in ("use_mask", "local")),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("signature", "requested_by")),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("finished_at", _TIME),
    )
    _create_index("tool_runs", "finished_at")
    _create_table(
        "tool_tasks",
        "run_id study_id",
        sa.Column("run_id", _ID),
        sa.Column("study_id", _ID),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("job_id", _ID),
        sa.Column("result_id", _ID),
        sa.Column("reused", sa.Boolean()),
        *(sa.Column(name, sa.Text()) for name in ("mask_use", "reason_code", "reason", "log")),
        run_id="tool_runs",
        study_id="studies",
    )
    _create_index("tool_tasks", "study_id")
    _create_index("tool_tasks", "job_id")
    _create_index("tool_tasks", "run_id", "status", "study_id")


def _create_tool_results() -> None:
    _create_table(
        "tool_results",
        "id",
        sa.Column("id", _ID),
        sa.Column("study_id", _ID, nullable=False),
        sa.Column("analysis_id", _ID, nullable=False),
        sa.Column("tool", sa.Text(), nullable=False),
        sa.Column("is_current", sa.Boolean(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("fingerprint", sa.Text()),
        sa.Column("directory", sa.Text()),
        *(sa.Column(name, sa.JSON(), nullable=False) for name in ("labels", "measurements", "notes")),
        sa.Column("mask_analysis_id", _ID),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("created_at", _TIME, nullable=False),
        sqlite_autoincrement=True,
        study_id="studies",
    )
    _create_index("tool_results", "study_id")
    _create_index("tool_results", "tool", "is_current", "study_id")
    _create_table(
        "tool_measurements",
        "study_id tool name",
        sa.Column("study_id", _ID),
        sa.Column("tool", sa.Text()),
        sa.Column("name", sa.Text()),
        sa.Column("value", sa.Double(), nullable=False),
        sa.Column("fingerprint", sa.Text()),
        study_id="studies",
    )
    _create_index("tool_measurements", "tool", "name", "value")
    _create_table(
        "tool_overlaps",
        "result_id analysis_id",
        sa.Column("result_id", _ID),
        sa.Column("analysis_id", _ID),
        *(sa.Column(name, sa.Double()) for name in ("dice", "tool_volume_ml", "other_volume_ml")),
        result_id="tool_results",
        analysis_id="analyses",
    )
    _create_index("tool_overlaps", "analysis_id")


def _extend_view() -> None:
    """Append `_NEW_VIEW_COLUMNS` to `study_results`. On PostgreSQL it keeps its grants."""
    definition = sa.inspect(op.get_bind()).get_view_definition("study_results")
    select_list, tables = re.split(r"(?=\nFROM studies s|\n +FROM \(*studies s)", definition)
    if is_sqlite():
        op.execute("DROP VIEW study_results")
    else:
        select_list = f"CREATE OR REPLACE VIEW study_results AS {select_list}"
    new_columns = _NEW_VIEW_COLUMNS.format_map(_SQLITE_SYNTAX if is_sqlite() else _POSTGRESQL_SYNTAX)
    op.execute(f"{select_list}{new_columns}{tables}")


def _create_table(
    name: str,
    primary_key: str,
    *items: sa.schema.SchemaItem,
    sqlite_autoincrement: bool = False,
    **referenced_tables: str,
) -> None:
    """`primary_key` names columns, separated by spaces. Each of `referenced_tables` adds a foreign key."""
    op.create_table(
        name,
        *items,
        sa.PrimaryKeyConstraint(*primary_key.split(), name=f"pk_{name}"),
        *(
            sa.ForeignKeyConstraint([column], [f"{table}.id"], name=f"fk_{name}_{column}", ondelete="CASCADE")
            for column, table in referenced_tables.items()
        ),
        sqlite_autoincrement=sqlite_autoincrement,
    )


def _create_index(table: str, *columns: str) -> None:
    op.create_index(f"ix_{table}_{'_'.join(columns)}", table, list(columns))
