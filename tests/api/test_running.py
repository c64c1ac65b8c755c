"""Watching, events, and the faults of disks, shares and poolers."""

import json
import os
import shutil
import socket
import threading
from types import SimpleNamespace

import pytest
import uvicorn
from sqlalchemy import make_url, select, text

from brainsieve.api import middleware
from brainsieve.cli import json_lines
from brainsieve.db import tables
from brainsieve.errors import BrainsieveError
from brainsieve.schema.event_settings import event_settings
from brainsieve.schema.field_types import from_json
from brainsieve.schema.records import Batch
from brainsieve.schema.selection import Selection
from brainsieve.service.context import Service
from brainsieve.service.exports.tables import export_table
from brainsieve.settings import Settings
from tests.api.test_follow_up import write_visit
from tests.scanning import get_batch, write_picture, write_pictures
from tests.servers import LOOPBACK, Process, find_free_port, find_program, wait_until
from tests.serving import get_problem_detail


def test_webhooks_can_be_limited_to_tumours_and_growth(api, monkeypatch, request):
    settings = {
        "URLS": f"http://{LOOPBACK}:1/",
        "SECRET": "a" * 44,
        "EVENTS": "study.flagged,patient.growing",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"BRAINSIEVE_WEBHOOK_{name}", value)
    event_settings.cache_clear()
    request.addfinalizer(event_settings.cache_clear)
    write_visit(api, 2, 6), write_visit(api, 3, 12), write_picture(api.archive / "clear.png", 2)
    api.scan()
    write_visit(api, 1, 6)  # the growth is measured again, but raises no new event
    api.scan()
    with api.service.engine.connect() as connection:
        assert sorted(connection.scalars(select(tables.outbox.c.subject))) == [
            "patient.growing",
            *["study.flagged"] * 3,
        ]


def test_tumours_are_printed_during_a_long_discovery_and_not_again(api, monkeypatch, capsys):
    monkeypatch.setattr(json_lines, "EARLY_OUTPUT_INTERVAL_SECONDS", 0)
    write_pictures(api.archive, 2)
    batch, printer = get_batch(api.service, api.scan()), json_lines.LinePrinter(api.service)
    for discovering, labels in ((True, ["glioma"]), (True, []), (False, ["no_tumor"])):
        printer(from_json(Batch, batch | {"discovering": discovering}))
        assert [json.loads(line)["label"] for line in capsys.readouterr().out.splitlines()] == labels


def test_uploads_are_private_in_a_world_readable_directory(start_api, tmp_path):
    (tmp_path / "open/uploads").mkdir(parents=True)
    for directory in (tmp_path / "open", tmp_path / "open/uploads"):
        directory.chmod(0o755)
    start_api(artifact_url=str(tmp_path / "open")).upload("scan.png", b"content")
    assert {directory.stat().st_mode & 0o777 for directory in (tmp_path / "open").iterdir()} == {0o700}


def test_readiness_reports_a_full_disk(api, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4096))
    assert get_problem_detail(api.get("/readyz"), 503) == "the disk of the database and the artifacts is full"


def test_a_read_only_home_can_be_exported(start_api, tmp_path, monkeypatch):
    api = start_api(home=tmp_path / "50%41 off?")
    write_pictures(api.archive, 2)
    api.scan()
    api.close()
    assert (tmp_path / "50%41 off?/brainsieve.sqlite").stat().st_size
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    service = Service(api.service.settings)
    assert b"".join(export_table(service, Selection(), "jsonl", actor="test")).count(b"\n") == 2
    assert not (tmp_path / "50%41 off?/brainsieve.sqlite-wal").exists()
    service.engine.dispose()


def test_a_stalled_upload_times_out(api, monkeypatch):
    monkeypatch.setattr(middleware, "STALL_TIMEOUT_SECONDS", 0.2)
    server = uvicorn.Server(
        uvicorn.Config(api.app, host=LOOPBACK, port=(port := find_free_port()), log_config=None)
    )
    threading.Thread(target=server.run, daemon=True).start()
    wait_until(lambda: server.started)
    head = f"Authorization: {api.headers['Authorization']}\r\nContent-Type: multipart/form-data; boundary=x"
    with socket.create_connection((LOOPBACK, port), timeout=20) as client:
        client.sendall(
            f"POST /v1/studies HTTP/1.1\r\nHost: x\r\n{head}\r\nContent-Length: 999\r\n\r\n--x\r\n".encode()
        )
        assert client.recv(12) == b"HTTP/1.1 408"
    server.should_exit = True


def test_a_database_that_cannot_hold_all_text_is_refused(postgres_server):
    with postgres_server.connect() as connection:
        connection.execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    url = f"postgresql://brainsieve@{LOOPBACK}:{postgres_server.port}/latin"
    with pytest.raises(BrainsieveError, match="LATIN1"):
        Service(Settings(database_url=url)).engine  # noqa: B018


def test_scans_work_through_pgbouncer_in_transaction_mode(start_api, postgres_url, postgres_server):
    url, port, directory = make_url(postgres_url), find_free_port(), postgres_server.folder
    (directory / "users").write_text('"brainsieve" ""\n')
    (directory / "pgbouncer.ini").write_text(
        f"[databases]\n* = host={url.host} port={url.port}\n"
        f"[pgbouncer]\nlisten_addr={LOOPBACK}\nlisten_port={port}\n"
        f"unix_socket_dir=\nauth_type=trust\nauth_file={directory}/users\npool_mode=transaction\nserver_reset_query_always=1\n"
    )
    user = {"user": "nobody"} if os.geteuid() == 0 else {}
    with Process(
        [find_program("pgbouncer"), directory / "pgbouncer.ini"],
        directory / "pgbouncer.log",
        port=port,
        **user,
    ):
        api = start_api(database_url=url.set(port=port).render_as_string())
        write_pictures(api.archive, 12)
        assert get_batch(api.service, api.scan())["counts"]["done"] == 12
        with api.service.engine.connect() as connection:
            assert connection.scalar(text("SHOW jit")) == "off"
