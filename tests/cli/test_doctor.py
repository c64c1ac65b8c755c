import pytest
from click.testing import CliRunner

from brainsieve.cli.main import main
from brainsieve.db.engine import open_engine
from brainsieve.db.queue import workers
from brainsieve.settings import Settings
from tests.servers import LOOPBACK, Redis, find_free_port


@pytest.fixture
def doctor(tmp_path):
    def doctor(*only, **settings):
        env = {f"BRAINSIEVE_{name.upper()}": str(value) for name, value in settings.items()}
        options = [f"--only={name}" for name in only]
        result = CliRunner().invoke(main, ["doctor", *options], env={"BRAINSIEVE_HOME": str(tmp_path)} | env)
        assert result.exit_code == ("FAIL" in result.output), result.output
        return result.output

    return doctor


def test_a_fresh_install_is_healthy(doctor):
    statuses = [line.split()[:2] for line in doctor().splitlines()]
    names = [
        "decoders",
        "models",
        "database",
        "redis",
        "artifacts",
        "results",
        "roots",
        "workers",
        "tools",
        "webhooks",
    ]
    assert statuses == [["ok", name] for name in names]


def test_redis_must_not_evict(doctor, redis_url):
    assert doctor("redis", broker_url=redis_url).startswith("ok")
    with Redis("--maxmemory-policy", "allkeys-lru") as evicting_redis:
        assert "FAIL redis      maxmemory-policy is allkeys-lru" in doctor(
            "redis", broker_url=evicting_redis.url
        )


def test_redis_cluster_is_refused(doctor, tmp_path):
    options = ("--cluster-enabled", "yes", "--cluster-port", find_free_port())
    with Redis(*options, "--cluster-config-file", tmp_path / "nodes.conf") as node:
        assert "FAIL redis      this is Redis Cluster" in doctor("redis", broker_url=node.url)


def test_a_missing_stage_and_a_newer_schema_are_reported(doctor, redis_url, database_url):
    engine = open_engine(Settings(database_url=database_url))
    settings = {"broker_url": redis_url, "database_url": database_url}
    assert doctor("this-worker", **settings).startswith("FAIL")
    with engine.begin() as connection:
        workers.register_worker(connection, workers.Worker(3, ("discover", "segment")), 60)
    assert "no worker is running extract, classify" in doctor("workers", **settings)
    with engine.begin() as connection:
        workers.register_worker(connection, workers.Worker(1), 60)
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    assert "2 running, with 4 processes" in doctor("workers", "this-worker", **settings)
    assert "needs a newer brainsieve" in doctor("database", **settings)


def test_missing_roots_and_unwritable_stores_are_reported(doctor, tmp_path):
    (tmp_path / "file").touch()
    report = doctor("roots", "artifacts", archive_roots=tmp_path / "gone", artifact_url=tmp_path / "file/x")
    assert "gone: no such file or folder" in report
    assert "FAIL artifacts  cannot write to" in report


def test_buckets_are_checked_and_left_empty(doctor, s3_url, s3_server):
    assert "FAIL" not in doctor(
        "artifacts", "results", "roots", artifact_url=f"{s3_url}/a", archive_roots=s3_url
    )
    assert s3_server.filesystem().find(s3_url) == []


@pytest.mark.parametrize("password", ["hunter2", "hunter2%40home"])
def test_passwords_are_redacted_whether_or_not_servers_respond(doctor, postgres_url, password):
    closed = f"{LOOPBACK}:{find_free_port()}"
    for database_url in (
        postgres_url.replace("@", f":{password}@"),
        f"{postgres_url}?password={password}",
        f"postgresql://brainsieve:{password}@{closed}/brainsieve",
    ):
        report = doctor(
            "database", "redis", database_url=database_url, broker_url=f"redis://:{password}@{closed}"
        )
        assert "FAIL redis" in report
        assert ("FAIL database" in report) == (closed in database_url)
        assert "hunter2" not in report


def test_a_password_that_breaks_its_url_is_not_shown(doctor):
    report = doctor("redis", broker_url=f"redis://:hunter2/x@{LOOPBACK}:{find_free_port()}")
    assert report.startswith("FAIL") and "hunter2" not in report
