"""Tools through the installed commands, with the local pool and with Celery."""

import json
import signal
import time

import pytest

from tests.scanning import install_faulty_decoder
from tests.servers import Site, wait_until
from tests.tooling import SPOT_ML, declare_tool, is_cleaned_up, list_calls, write_study

pytestmark = pytest.mark.slow


def scan_two_studies(site, directory, **settings):
    """The second study is marked, so the sample tool applies its mode to it."""
    options = install_faulty_decoder(site, **settings)
    site.scan(write_study(directory / "a/a_flair.nii.gz", 0), *options)
    site.scan(write_study(directory / "b/b_flair.nii.gz", 1, is_marked=True), *options)


def wait_for_hanging_call(home, call_count):
    wait_until(lambda: [call["mode"] for call in list_calls(home)].count("hang") == call_count)


def test_a_local_run_survives_a_kill_and_is_paused_cancelled_retried_and_backed_up(site, tmp_path):
    scan_two_studies(site, tmp_path)
    declare_tool(site.home, "hang")

    command = site.start("run-tool", "spots", "--concurrency", 1)
    wait_for_hanging_call(site.home, 1)
    command.send_signal_to_group(signal.SIGKILL)
    command.wait()
    wait_until(lambda: is_cleaned_up(site.home))

    command = site.start("run-tool", "spots", "--concurrency", 1)
    wait_for_hanging_call(site.home, 2)
    command.send_signal_to_group(signal.SIGINT)
    assert command.wait() == 130 and "Tool run 3 is paused" in command.output
    wait_until(lambda: is_cleaned_up(site.home))

    command = site.start("resume", 3)
    wait_for_hanging_call(site.home, 3)
    assert "is cancelled" in site.run("cancel", 3).stdout
    command.wait()
    wait_until(lambda: is_cleaned_up(site.home))

    (site.home / "gate").touch()
    assert "is done: 2 done" in site.run("retry", 3).stdout
    assert [call["mode"] for call in list_calls(site.home)].count("mask") == 1

    site.run("backup", tmp_path / "backup")
    with Site(tmp_path / "restored") as restored:
        restored.run("restore", tmp_path / "backup")
        studies = map(
            json.loads, restored.run("export", "--format", "jsonl", "--out", "-").stdout.splitlines()
        )
        assert [one["measurements"]["spots"]["tumor_volume_ml"] for one in studies] == pytest.approx(
            [SPOT_ML] * 2
        )
        assert len(list(restored.home.rglob("mask.nii.gz"))) == 4
        assert "Dice: mean 1.000" in restored.run("compare", "--tool", "spots").stdout


def test_only_a_celery_worker_with_the_tool_takes_its_jobs(cluster, tmp_path):
    options = install_faulty_decoder(cluster, lease_seconds=5)
    cluster.worker()
    cluster.scan(write_study(tmp_path / "b/b_flair.nii.gz", 1, is_marked=True), *options)
    tool_home = tmp_path / "gpu"
    declare_tool(tool_home, "crash", name="other")
    declare_tool(cluster.home, command='["not-installed"]')

    command = cluster.start("run-tool", "spots", "--json")
    command.wait_until(lambda: "is waiting: no worker has the tool spots" in command.output)
    # The tool has its own time limit, and is declared only after its worker has started.
    worker = cluster.worker(
        "--stages", "tool", BRAINSIEVE_TOOLS_FILE=tool_home / "tools.toml", BRAINSIEVE_TIME_LIMIT_SECONDS=1
    )
    worker.wait_until(lambda: "worker started" in worker.output)
    declare_tool(tool_home, "hang", time_limit_seconds=200)
    wait_for_hanging_call(tool_home, 1)
    assert cluster.scan(write_study(tmp_path / "a/a_flair.nii.gz", 0), *options)[0]["label"] == "glioma"

    time.sleep(4)  # past the hard limit of a stage
    assert len(list_calls(tool_home)) == 1 and not is_cleaned_up(tool_home)

    worker.send_signal_to_group(signal.SIGKILL)
    wait_until(lambda: is_cleaned_up(tool_home))
    (tool_home / "gate").touch()
    declare_tool(cluster.home, "hang-all", env=f'{{ CALL_LOG = "{tool_home / "calls"}" }}')

    assert command.wait(120) == 0
    task = json.loads(command.output.splitlines()[-1])
    assert (task["status"], task["measurements"]) == ("done", {"tumor_volume_ml": pytest.approx(SPOT_ML)})
