"""Site-defined tumour types, which reviewers may use besides the model's labels."""

from collections.abc import Iterable

from sqlalchemy import Connection, delete, select

from brainsieve.db.admin import audit
from brainsieve.db.engine import LABELS_LOCK, acquire_advisory_lock, upsert
from brainsieve.db.tables import site_labels
from brainsieve.errors import BrainsieveError, NotFound
from brainsieve.schema.findings import NO_TUMOR, UNSURE_TYPE, parse_label_name

_MAX_LABEL_COUNT = 50
_SHIPPED_LABELS = (NO_TUMOR, UNSURE_TYPE, "glioma", "meningioma", "pituitary")


def list_labels(connection: Connection) -> list[str]:
    return list(list_label_positions(connection))


def list_label_positions(connection: Connection) -> dict[str, int]:
    """Return each label's position, from 0 and in that order. It never changes, so it may select a key."""
    query = select(*site_labels.c["name", "position"]).order_by(site_labels.c.position)
    return dict(connection.execute(query).all())


def add_label(connection: Connection, text: str, actor: str) -> None:
    name = parse_label_name(text)
    if not _insert_label(connection, name):
        raise BrainsieveError(f"a site may have {_MAX_LABEL_COUNT} labels")
    audit.record_event(connection, actor, "added_label", label=name)


def add_imported_labels(connection: Connection, names: Iterable[str]) -> list[str]:
    """Add the types among `names` that are new, while positions are free. Returns those added."""
    known_names = {*_SHIPPED_LABELS, *list_labels(connection)}
    return [name for name in names if name not in known_names and _insert_label(connection, name)]


def remove_label(connection: Connection, name: str, actor: str) -> None:
    """Remove the label `name`. Existing verdicts with that label are unchanged."""
    if not connection.execute(delete(site_labels).filter_by(name=name)).rowcount:
        raise NotFound("the site has no such label")
    audit.record_event(connection, actor, "removed_label", label=name)


def _insert_label(connection: Connection, name: str) -> bool:
    """Return False if no position is free."""
    acquire_advisory_lock(connection, LABELS_LOCK)
    if free_positions := set(range(_MAX_LABEL_COUNT)) - set(list_label_positions(connection).values()):
        statement = upsert(connection, site_labels).values(name=name, position=min(free_positions))
        connection.execute(statement.on_conflict_do_nothing())
    return bool(free_positions)
