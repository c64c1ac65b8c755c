"""The commands on one machine, with no server."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from brainsieve.service.submit import submit_paths
from brainsieve.settings import MIN_MEMORY_LIMIT_MB
from tests.scanning import (
    check_record,
    create_site_service,
    get_batch,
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
from tests.servers import find_program, wait_until

CONTRACT = {
    *(
        "id",
        "source",
        "status",
        "reason",
        "label",
        "tumor_probability",
        "probabilities",
        "psnr",
        "mse",
        "mask",
    ),
    *("tumor_area_px", "image_area_px", "tumor_area_mm2", "tumor_volume_ml"),
}


@pytest.fixture
def archive(tmp_path):
    write_pictures(tmp_path / "archive", 4)
    return tmp_path / "archive"


def test_scan_prints_json_or_a_summary_and_writes_a_report(site, archive):
    model = install_faulty_decoder(site)
    (archive / "cut\x1b[2J.png").write_bytes((archive / "scan-0.png").read_bytes()[:200])
    (archive / "notes.txt").write_text("no scan")

    printed = site.run("scan", archive, *model, "--json")
    found = [json.loads(line) for line in printed.stdout.splitlines()]
    assert all(study.keys() >= CONTRACT for study in found)
    assert [study["label"] for study in found] == [None, "no_tumor", "glioma", "no_tumor", "glioma"]
    assert "Ignored files" in printed.stderr

    summary = site.run("scan", archive, *model, "--report", "report.html").stdout
    assert summary.index("scan-1.png") < summary.index("cut\\x1b[2J.png") and "\x1b" not in summary
    assert "5 studies: 2 flagged, 2 with no tumour found, 1 failed" in summary
    assert "scan-3.png" in (site.folder / "report.html").read_text()
    assert "notes.txt" in site.run("status", 2, "--ignored").stdout
    assert json.loads(site.run("status", "--json").stdout)["labels"] == {"glioma": 2, "no_tumor": 2}


def test_usage_errors_print_one_line_and_exit_nonzero(site, archive):
    model = install_faulty_decoder(site)
    for command, message in [
        (["scan", archive, "nowhere", *model], "no such file"),
        (["retry", 7], "no batch 7"),
    ]:
        refused = site.run(*command, check=False)
        assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (1, "", 1)
        assert message in refused.stderr


def test_database_and_s3_credential_errors_print_one_line(site, archive, s3_server, s3_url):
    keyless = s3_server.client_env | {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "HOME": archive}
    for source, settings, message in [
        (archive, {"BRAINSIEVE_DATABASE_URL": f"sqlite:///{archive}/scan-0.png"}, "not a database"),
        (s3_url, keyless, "cannot use S3"),
    ]:
        refused = site.run("scan", source, check=False, **settings)
        assert (refused.returncode, refused.stderr.count("\n")) == (1, 1) and message in refused.stderr


def test_concurrent_scans_on_one_home_both_return_every_result(site, archive):
    model = install_faulty_decoder(site)
    write_picture(archive / "scan-1-gated.png", 9)
    first = site.start("scan", archive, *model, "--json", "--concurrency", 1)
    first.wait_until(lambda: list_gated_pids(site))
    second = site.start("scan", archive, *model, "--json", "--concurrency", 1)
    second.wait_until(lambda: len(read_decoder_log(site)) == 5)
    open_gate(site)
    for scan in (first, second):
        assert scan.wait() == 0 and scan.output.count('"status": "done"') == 5
    assert len(read_decoder_log(site)) == 5
    check_record(create_site_service(site))


def test_help_and_status_load_no_imaging_library(site):
    site.run("status")
    script = (
        "import sys; from brainsieve.cli.main import main\n"
        "for words in (['--help'], ['scan', '--help'], ['status']): main(words, standalone_mode=False)\n"
        "assert not {'numpy', 'cv2', 'pydicom', 'PIL', 'alembic', 'celery'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], env=site.env, check=True, capture_output=True)


def test_a_poison_study_fails_in_isolation_and_reports_its_cause(site, archive):
    model = install_faulty_decoder(site, max_attempts=2, time_limit_seconds=4)
    causes = write_faulty_images(archive)
    found = {Path(study["source"]).name: study for study in site.scan(archive, *model, "--concurrency", 2)}

    for name, cause in causes.items():
        study = found.pop(name)
        assert (study["status"], study["attempts"]) == ("failed", 2) and cause in study["reason"]
    assert [study["status"] for study in found.values()] == ["done"] * 4
    check_record(create_site_service(site))


def test_the_lowest_memory_limit_ends_a_scan_and_a_lower_one_is_refused(site, tmp_path):
    image = write_picture(tmp_path / "scan.png", 0)
    refused = site.run("scan", image, check=False, BRAINSIEVE_MEMORY_LIMIT_MB=MIN_MEMORY_LIMIT_MB - 1)
    assert refused.returncode == 1 and "BRAINSIEVE_MEMORY_LIMIT_MB" in refused.stderr
    [study] = site.scan(image, BRAINSIEVE_MEMORY_LIMIT_MB=MIN_MEMORY_LIMIT_MB, BRAINSIEVE_MAX_ATTEMPTS=1)
    assert study["attempts"] == 1


@pytest.mark.parametrize(("number", "attempts"), [(signal.SIGINT, 1), (signal.SIGKILL, 2)])
def test_the_same_command_resumes_an_interrupted_scan(site, archive, number, attempts):
    model = install_faulty_decoder(site, lease_seconds=3600)
    write_picture(archive / "scan-1-gated.png", 9)
    scan = site.start("scan", archive, *model, "--concurrency", 1)
    scan.wait_until(lambda: list_gated_pids(site))
    children = scan.children()
    (scan.send_signal_to_group if number == signal.SIGINT else scan.send)(number)
    assert scan.wait() == (130 if number == signal.SIGINT else -number) and "Traceback" not in scan.output
    wait_until(lambda: all(not child.is_running() or child.status() == "zombie" for child in children))

    open_gate(site)
    found = {Path(study["source"]).name: study for study in site.scan(archive, *model)}
    assert [study["status"] for study in found.values()] == ["done"] * 5
    assert found["scan-1-gated.png"]["attempts"] == attempts and found["scan-3.png"]["batch_id"] == 1
    assert len(read_decoder_log(site)) == 6  # only the study that was interrupted is decoded twice
    check_record(create_site_service(site))


@pytest.mark.slow
def test_a_scan_reports_a_full_database_and_resumes(site, archive):
    model = install_faulty_decoder(site)
    write_pictures(archive, 30, first=4)
    site.run("status")
    full = site.run("scan", archive, *model, check=False, prefix=[find_program("prlimit"), "--fsize=1600000"])
    assert full.returncode == 1 and full.stderr.startswith("Error: cannot use the database: ")
    assert 0 < len(read_decoder_log(site)) < 34

    assert [study["status"] for study in site.scan(archive, *model)] == ["done"] * 34
    check_record(create_site_service(site))


@pytest.mark.slow
def test_pause_resume_cancel_and_retry_from_the_command_line(site, archive):
    model = install_faulty_decoder(site)
    write_picture(archive / "gated.png", 9)
    scan = site.start("scan", archive, *model, "--concurrency", 1)
    scan.wait_until(lambda: list_gated_pids(site))
    site.run("pause", 1)
    open_gate(site)
    assert scan.wait() == 1 and "4 queued" in scan.output

    site.run("cancel", "--study", 5)
    assert "1 cancelled" in site.run("resume", 1).stdout
    assert "5 studies: 2 flagged, 3 with no tumour found." in site.run("retry", 1).stdout
    assert "already ended" in site.run("cancel", 1).stdout


def test_a_worker_without_a_broker_takes_its_work_from_the_database(site, archive):
    install_faulty_decoder(site)
    service = create_site_service(site)
    worker = site.worker()
    submit_paths(service, [archive], spot_model(), actor="test")
    worker.wait_until(lambda: is_settled(service))
    assert worker.stop() == 0 and get_batch(service, 1)["counts"]["done"] == 4
    check_record(service)
