"""The record around patients and studies. Each row of the old `studies` becomes the analysis with its id."""

from brainsieve.db.migrations.revision_0006 import rows, schema

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    schema.make_room()
    schema.create_tables()
    rows.copy()
    schema.create_indexes()
    schema.create_view()
    schema.drop_old()
