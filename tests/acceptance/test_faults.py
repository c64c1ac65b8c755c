"""No study is lost or duplicated when real workers, Redis or PostgreSQL fail in the middle of a batch.

A gated file holds its worker in the decoder, so each fault strikes at a known point.
"""

import io
import os
import signal
import subprocess
from pathlib import Path

import pytest

from brainsieve.db.queue import enqueue
from brainsieve.db.queue.workers import list_live_workers
from brainsieve.db.tables import jobs
from brainsieve.service import broker
from brainsieve.service.submit import submit_paths, submit_upload
from tests.scanning import (
    check_record,
    count,
    create_site_service,
    get_batch,
    get_studies_by_name,
    install_faulty_decoder,
    is_settled,
    list_gated_pids,
    open_gate,
    read_decoder_log,
    spot_model,
    write_faulty_images,
    write_picture,
    write_pictures,
)
from tests.servers import PostgreSQL, Redis, Site, find_program, wait_until

STUDIES = 7


@pytest.fixture
def archive(tmp_path):
    """Studies on either side of a gated one, which holds a tumour."""
    write_pictures(tmp_path / "archive", STUDIES - 1)
    write_picture(tmp_path / "archive/scan-2-gated.png", 99, tumor=True)
    return tmp_path / "archive"


def start_gated_batch(site, archive, **settings):
    """Submit the archive, start a worker, and wait until it is at the gate."""
    install_faulty_decoder(site, **{"lease_seconds": 3, "max_attempts": 10} | settings)
    service = create_site_service(site)
    submit_paths(service, [archive], spot_model(), actor="test")
    worker = site.worker()
    worker.wait_until(lambda: list_gated_pids(site))
    return service, worker


def check_outcomes(service, worker, **options):
    worker.wait_until(lambda: is_settled(service))
    studies_by_name = get_studies_by_name(service, 1)
    assert get_batch(service, 1)["labels"] == {"glioma": 4, "no_tumor": 3} and len(studies_by_name) == STUDIES
    check_record(service, **options)
    return studies_by_name["scan-2-gated.png"]


def test_a_killed_child_is_replaced_without_waiting_for_the_lease(cluster, archive, redis_server):
    service, worker = start_gated_batch(cluster, archive, lease_seconds=3600)
    with redis_server.client() as redis:
        # Acknowledged late, and nothing prefetched: the worker holds the one message that it is working on.
        assert redis.hlen("unacked") == 1
        assert broker.get_queue_lengths(redis)["segment", enqueue.BULK_PRIORITY] == 4
    os.kill(list_gated_pids(cluster)[0], signal.SIGKILL)
    open_gate(cluster)
    assert check_outcomes(service, worker)["attempts"] == 2


@pytest.mark.slow
def test_a_killed_worker_and_a_killed_client_lose_nothing(cluster, archive):
    model = install_faulty_decoder(cluster, lease_seconds=3, max_attempts=10)
    client = cluster.start("scan", archive, *model)
    client.wait_until(lambda: "no worker is running" in client.output)
    killed_process = cluster.worker()
    killed_process.wait_until(lambda: list_gated_pids(cluster))
    client.kill()
    killed_process.kill()

    open_gate(cluster)
    service = create_site_service(cluster)
    assert check_outcomes(service, cluster.worker())["attempts"] >= 2
    with service.engine.connect() as connection:
        assert killed_process.pid not in [worker.pid for worker in list_live_workers(connection)]
    assert len(cluster.scan(archive, *model)) == STUDIES


@pytest.mark.slow
def test_the_api_may_be_killed_in_the_middle_of_a_batch(cluster, archive, tmp_path):
    api = cluster.serve(*install_faulty_decoder(cluster))
    http = cluster.client(api)
    batch = http.post("/v1/batches", json={"paths": [str(archive)]}).headers["Location"]
    worker = cluster.worker()
    worker.wait_until(lambda: list_gated_pids(cluster))
    image_path = write_picture(tmp_path / "upload.png", 50, tumor=True)
    upload = http.post("/v1/studies", files={"file": image_path.read_bytes()}).headers["Location"]
    api.kill()

    open_gate(cluster)
    assert check_outcomes(create_site_service(cluster), worker)["attempts"] == 1
    api.start()
    assert http.get(batch).json()["counts"]["done"] == STUDIES
    assert http.get(upload).json()["label"] == "glioma"


@pytest.mark.slow
def test_a_worker_that_returns_after_its_lease_changes_nothing(cluster, archive):
    service, frozen = start_gated_batch(cluster, archive)
    frozen.send_signal_to_group(signal.SIGSTOP)
    open_gate(cluster)
    other = cluster.worker()
    before = check_outcomes(service, other)

    frozen.send_signal_to_group(signal.SIGCONT)
    frozen.wait_until(lambda: "no longer ours" in frozen.output)
    assert frozen.stop() == 0
    assert check_outcomes(service, other) == before


@pytest.mark.slow
def test_a_slow_study_keeps_its_lease_and_sigterm_lets_it_finish(cluster, archive):
    service, worker = start_gated_batch(cluster, archive)
    worker.send_signal_to_group(signal.SIGTERM)
    other = cluster.worker()
    other.wait_until(lambda: get_batch(service, 1)["counts"]["done"] == STUDIES - 1)
    with service.engine.connect() as connection:
        lease = connection.scalar(jobs.select().with_only_columns(jobs.c.due))
    worker.wait_until(lambda: count(service, jobs, jobs.c.due > lease + 4))

    open_gate(cluster)
    assert worker.wait() == 0
    assert check_outcomes(service, other)["attempts"] == 1 and len(read_decoder_log(cluster)) == STUDIES


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["empty", "restart"])
def test_a_batch_survives_redis_data_loss(tmp_path, migrated_postgres_url, archive, fault):
    with (
        Redis() as redis,
        Site(
            tmp_path, BRAINSIEVE_BROKER_URL=redis.url, BRAINSIEVE_DATABASE_URL=migrated_postgres_url
        ) as site,
    ):
        service, worker = start_gated_batch(site, archive)
        if fault == "empty":
            redis.client().flushall()
            open_gate(site)
        else:
            redis.kill()
            open_gate(site)  # the stage finishes, but cannot publish the next task of the chain
            worker.wait_until(lambda: count(service, jobs, jobs.c.stage == "extract"))
            submit_paths(service, [archive / "scan-0.png"], spot_model(), actor="test")
            redis.start()
        assert check_outcomes(service, worker)["attempts"] == 1 and len(read_decoder_log(site)) == STUDIES


@pytest.mark.slow
def test_postgresql_may_crash_under_workers_and_a_waiting_client(tmp_path, redis_url, archive):
    with PostgreSQL() as postgres:
        settings = {"BRAINSIEVE_BROKER_URL": redis_url, "BRAINSIEVE_DATABASE_URL": postgres.create_database()}
        with Site(tmp_path, **settings) as site:
            client = site.start("scan", archive, *install_faulty_decoder(site), "--json")
            worker = site.worker()
            worker.wait_until(lambda: list_gated_pids(site))
            postgres.kill()
            open_gate(site)
            worker.wait_until(lambda: "cannot use the database" in worker.output)
            postgres.start()

            assert check_outcomes(create_site_service(site), worker)["attempts"] == 1
            assert client.wait() == 0 and client.output.count('"status": "done"') == STUDIES


def test_a_full_artifact_disk_postpones_studies_until_space_is_freed(cluster, archive):
    if subprocess.run([find_program("unshare"), "-rm", "true"], check=False).returncode:
        pytest.skip("this user may not mount a private file system")
    install_faulty_decoder(cluster, lease_seconds=3, max_attempts=1)
    open_gate(cluster)
    service = create_site_service(cluster)
    submit_paths(service, [archive], spot_model(), actor="test")
    disk = f"{service.store.root}/studies"
    mount = 'mkdir "$0" && mount -t tmpfs -o size=1m none "$0" && fallocate -l 1m "$0/filler" && exec "$@"'
    worker = cluster.start("worker", "--concurrency", 1, prefix=["unshare", "-rm", "sh", "-c", mount, disk])
    worker.wait_until(lambda: count(service, jobs, jobs.c.last_error.contains("no space left")) == STUDIES)

    seen_by_worker = Path(f"/proc/{worker.pid}/root{service.store.root}")
    (seen_by_worker / "studies/filler").unlink()
    assert check_outcomes(service, worker, artifacts=seen_by_worker)["attempts"] == 1


@pytest.mark.slow
def test_a_poison_study_fails_after_max_attempts_and_the_worker_survives(cluster, tmp_path):
    model = install_faulty_decoder(cluster, max_attempts=2, time_limit_seconds=4)
    causes = write_faulty_images(tmp_path / "archive") | {"dawdle.png": "time limit"}
    del causes["toxic.png"]
    (tmp_path / "archive/toxic.png").rename(tmp_path / "archive/dawdle.png")
    write_pictures(tmp_path / "archive", 2)
    worker = cluster.worker(concurrency=2)

    studies_by_name = {
        Path(study["source"]).name: study for study in cluster.scan(tmp_path / "archive", *model)
    }
    for name, cause in causes.items():
        study = studies_by_name.pop(name)
        assert (study["status"], study["attempts"]) == ("failed", 2) and cause in study["reason"]
        assert [started for started, _ in read_decoder_log(cluster)].count(name) <= 2
    assert [study["status"] for study in studies_by_name.values()] == ["done"] * 2
    service = create_site_service(cluster)
    worker.wait_until(lambda: is_settled(service))
    check_record(service)
    assert ".png" not in worker.output


@pytest.mark.slow
def test_an_upload_has_priority_over_a_bulk_scan(cluster, archive, tmp_path):
    service, worker = start_gated_batch(cluster, archive)
    image_path = write_picture(tmp_path / "upload.png", 50)
    submit_upload(service, io.BytesIO(image_path.read_bytes()), image_path.name, spot_model(), actor="test")
    open_gate(cluster)
    check_outcomes(service, worker)
    assert [name for name, _ in read_decoder_log(cluster)][2:5] == [
        "scan-2-gated.png",
        "upload.png",
        "scan-2.png",
    ]


@pytest.mark.slow
def test_stages_on_separate_workers_over_tls_with_artifacts_on_s3(
    tmp_path, migrated_postgres_url, s3_server, s3_url, archive
):
    with Redis(password="s3cret", tls=True) as redis:
        settings = {"BRAINSIEVE_BROKER_URL": redis.url, "BRAINSIEVE_DATABASE_URL": migrated_postgres_url}
        with Site(tmp_path, BRAINSIEVE_ARTIFACT_URL=s3_url, **settings, **s3_server.client_env) as site:
            install_faulty_decoder(site)
            open_gate(site)
            service = create_site_service(site)
            submit_paths(service, [archive], spot_model(), actor="test")
            early = site.worker("--stages", "discover,segment", BRAINSIEVE_HOME=tmp_path / "early")
            early.wait_until(lambda: count(service, jobs, jobs.c.stage == "extract") == STUDIES)
            assert get_batch(service, 1)["waiting_for"] == "no worker is running the extract stage"

            late = site.worker("--stages", "extract,classify", BRAINSIEVE_HOME=tmp_path / "late")
            wait_until(lambda: is_settled(service))
            s3_server.filesystem().get(f"{s3_url}/studies", f"{tmp_path}/copy/studies", recursive=True)
            assert check_outcomes(service, late, artifacts=tmp_path / "copy")["mask"].startswith(s3_url)
            assert "s3cret" not in early.output + late.output


def test_the_brokers_sockets_time_out(cluster):
    with create_site_service(cluster).celery.connection_for_read() as connection:
        options = connection.default_channel.client.connection_pool.connection_kwargs
    assert options["socket_timeout"] and options["socket_connect_timeout"] and options["socket_keepalive"]
