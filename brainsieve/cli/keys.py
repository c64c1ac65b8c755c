"""`brainsieve keys`."""

import secrets

import click
from rich.console import Console
from rich.table import Table

from brainsieve.db.admin import audit
from brainsieve.db.admin import keys as stored_keys
from brainsieve.service.backup import journal
from brainsieve.service.context import Service


@click.group()
def keys() -> None:
    """Make, list and revoke API keys."""


@keys.command()
@click.argument("name", required=False)
@click.option(
    "--role",
    type=click.Choice(stored_keys.ROLES),
    default="submit",
    show_default=True,
    help="read: look and export. submit: also scan and review. admin: also delete, and read the audit trail.",
)
def create(name: str | None, role: stored_keys.Role) -> None:
    """Print a new key, which is not shown again. NAME stands for its holder in the audit trail."""
    name = name or f"{role}-{secrets.token_hex(3)}"
    with Service().engine.begin() as connection:
        secret = stored_keys.create_key(connection, name, role)
        audit.record_event(connection, audit.get_local_actor(), "granted", key=name, role=role)
    click.echo(secret)


@keys.command("list")
def list_keys() -> None:
    """Show each key's name and role, and when it was made and revoked."""
    table = Table("name", "role", "made (UTC)", "revoked (UTC)", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    with Service().engine.connect() as connection:
        for key in stored_keys.list_keys(connection):
            times = (f"{time:%Y-%m-%d %H:%M}" if time else "" for time in (key.created_at, key.revoked_at))
            table.add_row(key.name, key.role, *times)
    Console().print(table)


@keys.command()
@click.argument("name")
def revoke(name: str) -> None:
    """Refuse the key called NAME from its next request on."""
    service = Service()
    with service.engine.begin() as connection:
        stored_keys.revoke_key(connection, name)
        audit.record_event(connection, audit.get_local_actor(), "revoked", key=name)
    journal.record_revocation(service, name)
    click.echo(f"Revoked {name}.", err=True)
