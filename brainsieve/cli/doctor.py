"""`brainsieve doctor`. Each check returns a status line, or raises an error that states the remedy."""

import os
import re
import secrets
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import batched, chain
from typing import Any
from urllib.parse import unquote

import click

from brainsieve import __version__, ingest
from brainsieve.db.engine import (
    check_encoding,
    get_current_revision,
    get_head_revision,
    is_read_only,
    open_engine,
)
from brainsieve.db.queue.stages import QUEUE_STAGES
from brainsieve.db.queue.workers import LiveWorker, list_live_workers
from brainsieve.errors import BrainsieveError
from brainsieve.models import load_model
from brainsieve.pacs.config import load_config
from brainsieve.schema.event_settings import event_settings
from brainsieve.schema.findings import METHODS
from brainsieve.service.artifacts import open_store
from brainsieve.service.storage import describe_full_disks
from brainsieve.settings import Settings, load_settings

_RESULTS_TIMEOUT_SECONDS = 20
_MAX_LISTED_STUDIES = 10
_PAGE_SIZE = 500

# Matches a query's password, or that in `scheme://user:password@host` up to the last @ (it may be unescaped).
_PASSWORD_PATTERN = re.compile(r"://[^:/\s]*:(\S+)@|password=([^&\s]+)", re.IGNORECASE)


def check_decoders(_: Settings) -> str:
    from brainsieve.ingest.dicom import codecs

    if failed_syntaxes := codecs.find_failing_codecs():
        raise BrainsieveError(f"{', '.join(failed_syntaxes)} cannot be decoded; install imagecodecs again")
    return "every compressed transfer syntax survives a round trip"


def check_models(_: Settings) -> str:
    """Run each model on a synthetic head, which also verifies that its libraries load."""
    from brainsieve.demo.heads import make_head
    from brainsieve.pipeline.stages import analyse_volumes

    head, _mask = make_head(0, tumor="glioma")
    findings = [analyse_volumes([head], load_model(method))[0] for method in METHODS]
    return ", ".join(f"{finding.method} {finding.model_checksum[:12]}" for finding in findings)


def check_database(settings: Settings) -> str:
    engine = open_engine(settings, migrate=False)
    current, head = get_current_revision(engine), get_head_revision()
    if current is not None and current > head:
        raise BrainsieveError(f"it is at migration {current}, which needs a newer brainsieve")
    with engine.connect() as connection:
        check_encoding(connection)
    if reason := describe_full_disks(engine, open_store(settings)):
        raise BrainsieveError(reason)
    if is_read_only(engine):
        raise BrainsieveError("this user cannot write to it, so results can only be read and exported")
    state = f"migration {head}" if current == head else f"the next command migrates it to {head}"
    return f"{engine.url.set(query={})}, {state}"


def check_redis(settings: Settings) -> str:
    if settings.broker_url is None:
        return "no broker is set, so scans run on this machine"
    from brainsieve.service.broker import create_redis_client

    with create_redis_client(settings) as client:
        info: Any = client.info()  # Hosted Redis often forbids CONFIG GET.
    if info.get("cluster_enabled"):
        raise BrainsieveError("this is Redis Cluster, which Celery cannot use; use a single Redis")
    if (policy := info["maxmemory_policy"]) != "noeviction":
        raise BrainsieveError(f"maxmemory-policy is {policy}, which drops queued work; set it to noeviction")
    return f"version {info['redis_version']}, noeviction, {info['used_memory_human']} in use"


def check_artifacts(settings: Settings) -> str:
    store, name, content = open_store(settings), f"doctor-{secrets.token_hex(4)}", secrets.token_bytes(16)
    try:
        store.write(name, content)
        read_content = store.read(name)
        store.remove_file(name)
    except OSError as error:
        raise BrainsieveError(f"cannot write to {store.root}: {error}") from error
    if read_content != content:
        raise BrainsieveError(f"{store.root} returned other bytes than were written")
    return f"{store.root} is writable"


def check_results(settings: Settings) -> str:
    """Verify artifacts, newest result first, for `_RESULTS_TIMEOUT_SECONDS`.

    With `--only results` there is no timeout.
    """
    from brainsieve.db.admin import artifact_references
    from brainsieve.schema.artifacts import ArtifactFault
    from brainsieve.service.artifact_checks import describe_faults, find_faults

    engine, store = open_engine(settings, migrate=False), open_store(settings)
    if get_current_revision(engine) != get_head_revision():
        return "not checked until the database is migrated"
    is_only_check = click.get_current_context().params["only"] == ("results",)
    deadline, checked_count, is_partial = time.monotonic() + _RESULTS_TIMEOUT_SECONDS, 0, False
    faults: list[ArtifactFault] = []
    with engine.connect() as connection:
        for references in batched(artifact_references.list_references(connection), _PAGE_SIZE, strict=False):
            if is_partial := not is_only_check and time.monotonic() > deadline:
                break
            faults += chain.from_iterable(store.map_requests(partial(find_faults, store), references))
            checked_count += sum(reference.study_id is not None for reference in references)
    with engine.connect() as connection:
        accepted = artifact_references.get_accepted_losses(connection)
        faults = artifact_references.drop_unreferenced(connection, faults)
    faults = [fault for fault in faults if fault.name not in accepted]
    if current_faults := [fault for fault in faults if not fault.reference.is_history]:
        study_ids = sorted({id_ for fault in current_faults if (id_ := fault.reference.study_id) is not None})
        examples = ", ".join(map(str, study_ids[:_MAX_LISTED_STUDIES])) + ", ..." * (
            len(study_ids) > _MAX_LISTED_STUDIES
        )
        affected = f"{len(study_ids):,} studies have lost artifacts (study {examples}): " if study_ids else ""
        raise BrainsieveError(
            f"{affected}{describe_faults(current_faults)} in {store.root};"
            " copy them from a backup, or remove the damaged files and scan their sources again"
        )
    notes = [f"{checked_count:,} results and uploads were checked"]
    notes += [f"earlier results have {describe_faults(faults)}"] * bool(faults)
    notes += ["`--only results` checks the older ones too"] * is_partial
    return "; ".join(notes)


def check_roots(settings: Settings) -> str:
    for root in settings.archive_roots:
        root_entry = ingest.stat(root)
        first_entry = next(ingest.list_directory(root_entry.url), None) if root_entry.is_dir else None
        if first_entry is not None and first_entry.url == root_entry.url and first_entry.problem:
            raise BrainsieveError(f"{root}: {first_entry.problem}")
    return ", ".join(settings.archive_roots) or "none is set, so the API takes uploads only"


def _list_worker_daemons(settings: Settings) -> list[LiveWorker]:
    engine = open_engine(settings, migrate=False)
    if get_current_revision(engine) is None:
        return []
    with engine.connect() as connection:
        return [worker for worker in list_live_workers(connection) if not worker.local]


def check_workers(settings: Settings) -> str:
    daemons = _list_worker_daemons(settings)
    if not daemons and settings.broker_url is None:
        return "none is needed without a broker"
    if missing := [stage for stage in QUEUE_STAGES if not any(stage in worker.stages for worker in daemons)]:
        raise BrainsieveError(f"no worker is running {', '.join(missing)}; start `brainsieve worker`")
    if other_versions := {worker.version for worker in daemons} - {__version__}:
        raise BrainsieveError(
            f"this is version {__version__}, but a worker runs {', '.join(sorted(other_versions))}"
        )
    return f"{len(daemons)} running, with {sum(worker.concurrency for worker in daemons)} processes"


def check_tools(settings: Settings) -> str:
    """A tool that is declared here must be valid, and installed here or on a live worker."""
    from brainsieve.service.tools import config

    names = config.list_declared_tools(settings)
    installed_names = config.list_installed_tools(settings)
    for name in names:
        declaration = config.load_declaration(settings, name)
        if name not in installed_names and not any(
            name in worker.tools for worker in _list_worker_daemons(settings)
        ):
            try:
                declaration.resolve_command(settings)
            except BrainsieveError as error:
                raise BrainsieveError(f"no worker has the tool {name}, and here {error}") from error
    return ", ".join(names) or "none is declared"


def check_webhooks(settings: Settings) -> str:
    hosts = [str(url.host) for url in event_settings().webhook_urls]
    notes = [f"signed calls go to {', '.join(hosts)}"] if hosts else []
    if name := event_settings().send_to:
        load_config(settings).named(name)
        notes.append(f"{event_settings().send_when} tumours go to the PACS {name}")
    return "; ".join(notes) or "none is set"


def check_host_worker(settings: Settings) -> str:
    if not any(worker.host == socket.gethostname() for worker in _list_worker_daemons(settings)):
        raise BrainsieveError("no worker on this host has reached the database lately")
    return "a worker on this host is alive"


DEFAULT_CHECKS: dict[str, Callable[[Settings], str]] = {
    "decoders": check_decoders,
    "models": check_models,
    "database": check_database,
    "redis": check_redis,
    "artifacts": check_artifacts,
    "results": check_results,
    "roots": check_roots,
    "workers": check_workers,
    "tools": check_tools,
    "webhooks": check_webhooks,
}
CHECKS = DEFAULT_CHECKS | {"this-worker": check_host_worker}


def _redact_passwords(text: str) -> str:
    """Replace in `text` every password that occurs in a `BRAINSIEVE_*` environment variable."""
    values = [value for name, value in os.environ.items() if name.upper().startswith("BRAINSIEVE_")]
    for value in values:
        for password in filter(None, (match for pair in _PASSWORD_PATTERN.findall(value) for match in pair)):
            # A URL parser reports the text after an unescaped @, / or # as the host, so redact each fragment.
            fragments = [password, unquote(password), *re.split("[@/#?]", password)]
            for fragment in filter(None, fragments):
                text = re.sub(rf"(?<!\w){re.escape(fragment)}(?!\w)", "***", text, flags=re.IGNORECASE)
    return text


@click.command()
@click.option(
    "--only",
    multiple=True,
    type=click.Choice(list(CHECKS)),
    help="Run this check alone; may be repeated. this-worker, a container's health check, runs only so.",
)
def doctor(only: tuple[str, ...]) -> None:
    """Check the installation and its settings. The exit status is 1 if anything needs mending."""
    settings = load_settings()
    is_healthy = True
    for name in only or DEFAULT_CHECKS:
        try:
            status, message = click.style("ok  ", fg="green"), CHECKS[name](settings)
        except Exception as error:  # One failed check must not stop the others.
            is_healthy = False
            message = str(getattr(error, "orig", error)).partition("\n")[0] or type(error).__name__
            status = click.style("FAIL", fg="red", bold=True)
        click.echo(f"{status} {name:<10} {_redact_passwords(message)}")
    sys.exit(0 if is_healthy else 1)
