"""Tool runs through the API, with real tool processes."""

import gzip
import io
import json
import zipfile
from contextlib import closing
from pathlib import Path

import nibabel
import numpy as np
import pytest

from brainsieve import methods
from brainsieve.db import tables
from brainsieve.db.admin.artifact_references import list_references
from brainsieve.service.artifact_checks import find_faults
from brainsieve.workers.runner import Runner
from brainsieve.workers.scheduler import Scheduler
from tests.api.test_follow_up import write_visit
from tests.scanning import POISON, check_totals, count, write_dicom, write_picture
from tests.serving import Api, get_problem_detail
from tests.tooling import SPOT_ML, declare_tool, is_cleaned_up, list_calls, write_study


class ToolApi(Api):
    @property
    def home(self):
        return self.service.settings.home

    def add_studies(self, **options_by_name):
        """Scan a study for each name, with those options of `write_study`, and return their ids."""
        for seed, (name, options) in enumerate(options_by_name.items()):
            write_study(self.archive / name / f"{name}_flair.nii.gz", seed, **options)
        self.scan()
        studies = self.studies()
        return [
            next(one["id"] for one in studies if f"/{name}/" in one["source"] + "/")
            for name in options_by_name
        ]

    def start_tool(self, tool="spots", **body):
        return self.post(f"/v1/tools/{tool}/runs", json=body).raise_for_status().json()["id"]

    def run_tool(self, tool="spots", **body):
        """Return the finished run, and its tasks by study id."""
        run_id = self.start_tool(tool, **body)
        self.work()
        tasks = self.read(f"/v1/tool-runs/{run_id}/studies")["items"]
        return self.read(f"/v1/tool-runs/{run_id}"), {task["study_id"]: task for task in tasks}

    def study(self, study_id):
        return self.read(f"/v1/studies/{study_id}")

    def correct(self, study_id, voxel_slices):
        image = parse_nifti(self.get(f"/v1/studies/{study_id}/series/0", params={"labels": True}).content)
        labels = np.zeros(image.shape, np.uint8)
        labels[voxel_slices] = 1
        content = nibabel.Nifti1Image(labels, image.affine).to_bytes()
        self.put(f"/v1/studies/{study_id}/mask?wait=0", files={"file": ("m.nii", content)}).raise_for_status()


def parse_nifti(content):
    return nibabel.Nifti1Image.from_bytes(gzip.decompress(content))


@pytest.fixture
def api(request, tmp_path, monkeypatch):
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(POISON)])
    database_url = (
        request.getfixturevalue("migrated_postgres_url") if getattr(request, "param", None) else None
    )
    with closing(ToolApi(tmp_path, database_url=database_url)) as api:
        yield api


on_both_databases = pytest.mark.parametrize(
    "api",
    [pytest.param(False, id="sqlite"), pytest.param(True, id="postgresql", marks=pytest.mark.slow)],
    indirect=True,
)


@on_both_databases
def test_a_mask_is_stored_measured_viewed_compared_and_deleted(api):
    same_id, half_id, clear_id = api.add_studies(same={}, half={"is_marked": True}, clear={"tumor": False})
    declare_tool(api.home, "half", sequences='["flair"]')
    before = api.study(half_id)

    run, _ = api.run_tool()

    assert (run["status"], run["counts"]["done"], run["reused"]) == ("done", 3, 0)
    assert run["finished_at"] and is_cleaned_up(api.home) and not count(api.service, tables.jobs)
    expected = {"tumor_volume_ml": SPOT_ML / 2, "label_17_volume_ml": SPOT_ML / 2}
    assert api.study(half_id) == before | {"measurements": {"spots": pytest.approx(expected)}}
    assert api.study(clear_id)["measurements"] == {"spots": {"tumor_volume_ml": 0}}
    assert [study["id"] for study in api.studies(measurement="spots.tumor_volume_ml>3")] == [same_id]
    downloaded = parse_nifti(api.get(f"/v1/studies/{half_id}/tools/spots/mask").content)
    assert set(np.unique(downloaded.dataobj)) == {0, 1, 17}
    shown, ours = (
        parse_nifti(
            api.get(f"/v1/studies/{half_id}/series/0", params={"labels": True} | query).content
        ).get_fdata()
        for query in ({"tool": "spots"}, {})
    )
    assert (shown.sum(), (shown * ours).sum(), ours.sum()) == (18, 18, 36)

    api.correct(same_id, np.s_[40:44, 40:44, 3])
    comparison = api.read("/v1/tools/spots/comparison")
    model = comparison["model"]
    assert (model["study_count"], model["both_empty_count"], comparison["pending_count"]) == (2, 1, 0)
    assert (model["mean_dice"], model["median_dice"]) == pytest.approx((5 / 6, 5 / 6))
    assert list(model["differences"][0].values()) == pytest.approx([half_id, 2 / 3, SPOT_ML / 2, SPOT_ML])
    assert [(row["study_id"], row["dice"]) for row in comparison["reviewers"]["differences"]] == [
        (same_id, 0)
    ]

    mask_path = Path(api.read(f"/v1/studies/{clear_id}/tools")["results"][0]["mask"])
    api.start_tool()
    api.delete(f"/v1/studies/{clear_id}").raise_for_status()
    assert not mask_path.parent.exists()
    api.work()
    for table in (tables.tool_results, tables.tool_tasks, tables.tool_measurements):
        assert count(api.service, table) and not count(api.service, table, table.c.study_id == clear_id)


def test_a_result_is_reused_until_the_declaration_script_or_input_changes_or_its_mask_is_lost(api):
    (study_id,) = api.add_studies(one={})
    declare_tool(api.home)

    def count_new_calls():
        call_count = len(list_calls(api.home))
        run, _ = api.run_tool()
        assert run["reused"] == (len(list_calls(api.home)) == call_count)
        return len(list_calls(api.home)) - call_count

    assert (count_new_calls(), count_new_calls()) == (1, 0)
    declare_tool(api.home, time_limit_seconds=99)
    assert count_new_calls() == 0
    declare_tool(api.home, labels='{ 1 = "enhancing" }')
    assert count_new_calls() == 1
    with (api.home / "sample_tool.py").open("a") as script:
        script.write("# edited\n")
    assert count_new_calls() == 1

    Path(api.read(f"/v1/studies/{study_id}/tools")["results"][0]["mask"]).write_bytes(b"damaged")
    with api.service.engine.connect() as connection:
        references = [reference for reference in list_references(connection) if reference.study_id]
    assert sum(len(find_faults(api.service.store, reference)) for reference in references) == 1
    assert count_new_calls() == 1

    write_study(api.archive / "one/one_t2.nii.gz", 5)
    api.scan()
    assert api.study(study_id)["measurements"] == {}
    assert api.read(f"/v1/studies/{study_id}/tools")["results"][0]["outdated"]
    assert count_new_calls() == 1
    assert count(api.service, tables.tool_results) == 5


@pytest.mark.parametrize(
    ("mode", "keys", "code", "cause"),
    [
        ("crash", {}, "crashed", "status 3"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                ("shifted", {}, "wrong_grid", "by 10.0 voxels"),
                ("segfault", {}, "crashed", "signal 11"),
                ("hang", {"time_limit_seconds": 4}, "timeout", "time limit of 4 s"),
                ("greedy", {"memory_limit_mb": 100}, "out_of_memory", "100 MB"),
                ("fill", {"disk_limit_mb": 1}, "invalid_output", "disk limit"),
                ("malformed", {}, "invalid_output", "not valid JSON"),
                ("symlink", {}, "invalid_output", "regular file"),
                ("nothing", {}, "no_output", "neither"),
            )
        ),
    ],
)
def test_a_fault_fails_its_study_alone_and_leaves_nothing(api, mode, keys, code, cause):
    good_id, bad_id = api.add_studies(good={}, bad={"is_marked": True})
    declare_tool(api.home, mode, **keys)

    run, tasks = api.run_tool()

    assert (tasks[good_id]["status"], tasks[bad_id]["status"], run["reasons"]) == (
        "done",
        "failed",
        {code: 1},
    )
    assert cause in tasks[bad_id]["reason"]
    assert tasks[bad_id]["log"].endswith({"crash": "are corrupt\n", "hang": "still loading\n"}.get(mode, ""))
    assert len(tasks[bad_id]["log"]) <= 4000
    assert (api.study(bad_id)["measurements"], api.study(bad_id)["final_label"]) == ({}, "glioma")
    assert len(list_calls(api.home)) == 2 and is_cleaned_up(api.home)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["reserve", "daemon"])
def test_reserved_address_space_and_a_leftover_process_are_no_failure(api, mode):
    api.add_studies(one={"is_marked": True})
    declare_tool(api.home, mode, memory_limit_mb=100)

    assert api.run_tool()[0]["counts"]["done"] == 1
    assert is_cleaned_up(api.home)


@pytest.mark.slow
def test_a_tool_gets_the_current_mask_and_no_secret_and_may_leave_only_numbers(api, monkeypatch):
    tumor_id, clear_id = api.add_studies(tumor={}, clear={"tumor": False})
    secrets = dict.fromkeys(("BRAINSIEVE_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "OTHER"), "hunter2")
    for name, value in (secrets | {"nnUNet_results": "/models"}).items():
        monkeypatch.setenv(name, value)
    declare_tool(api.home, "inspect-all", "{masks}", f"; touch {api.home}/shell")

    run, _ = api.run_tool(use_mask=True)

    environment = json.loads((api.home / "environment").read_text())
    assert "hunter2" not in environment.values() and environment["nnUNet_results"] == "/models"
    assert not (api.home / "shell").exists() and run["mask_uses"] == {"no_mask": 2}
    assert api.study(tumor_id)["measurements"] == {"spots": {"mask.voxel count": 36}}
    assert api.study(clear_id)["measurements"] == {"spots": {"mask.voxel count": 0}}
    assert "'ratio'" in api.read(f"/v1/studies/{tumor_id}/tools")["results"][0]["notes"][0]
    assert "no mask" in get_problem_detail(api.get(f"/v1/studies/{tumor_id}/tools/spots/mask"), 404)
    assert "no tumour mask" in get_problem_detail(api.get("/v1/tools/spots/comparison"), 404)

    api.correct(tumor_id, np.s_[40:44, 40:44, 3])
    assert api.run_tool()[0]["reused"] == 1
    assert api.study(tumor_id)["measurements"] == {"spots": {"mask.voxel count": 16}}


@pytest.mark.slow
def test_channels_are_ordered_and_anonymous_and_unsuitable_studies_are_skipped(api, tmp_path):
    for sequence in ("flair", "t1c"):
        write_dicom(
            api.archive / "both" / sequence, "1", sequence=sequence, PatientName="Doe^Jane", PatientID="MRN77"
        )
    write_dicom(api.archive / "lacking", "2")
    write_picture(api.archive / "picture.png", 0)
    (api.archive / "damaged.nii.gz").write_bytes(b"\x1f\x8b damaged")
    api.scan()
    copy = json.dumps(
        ["sh", "-c", f'cp "$0"/* {tmp_path} && echo {{}} > "$1"/CASE.json', "{input}", "{output}"]
    )
    declare_tool(api.home, command=copy, sequences='["t1c", "flair"]')
    declare_tool(api.home, name="any", command=copy)

    run, tasks = api.run_tool()

    assert (run["counts"]["done"], run["reasons"]) == (1, {"missing_sequence": 2, "no_result": 1})
    assert "the study has no T1 after contrast" in [task["reason"] for task in tasks.values()]
    (study,) = (api.study(study_id) for study_id, task in tasks.items() if task["status"] == "done")
    for channel_index, sequence in enumerate(("t1c", "flair")):
        content = (tmp_path / f"CASE_{channel_index:04}.nii.gz").read_bytes()
        series_index = [series["sequence"] for series in study["series"]].index(sequence)
        expected = parse_nifti(api.get(f"/v1/studies/{study['id']}/series/{series_index}").content)
        assert parse_nifti(content).get_fdata().sum() == expected.get_fdata().sum()
        assert not any(text in gzip.decompress(content) for text in (b"Doe", b"MRN77"))
    assert api.run_tool("any")[0]["reasons"] == {"unsupported_input": 1, "no_result": 1}


@on_both_databases
def test_use_mask_yields_to_reviewers_and_is_neither_their_answer_nor_the_models(api):
    ids = api.add_studies(flagged={}, cleared={"tumor": False}, corrected={}, rejected={})
    flagged_id, cleared_id, corrected_id, rejected_id = ids
    api.correct(corrected_id, np.s_[40:44, 40:44, 3])
    api.review(rejected_id, "rejected").raise_for_status()
    model_analysis_id = api.study(flagged_id)["analysis_id"]
    declare_tool(api.home, "block-all", labels='{ 1 = "enhancing" }')

    _, tasks = api.run_tool(use_mask=True)

    assert [tasks[id_]["mask_use"] for id_ in ids] == [
        "used",
        "used",
        "kept_reviewer_mask",
        "kept_reviewer_verdict",
    ]
    fields = (
        "outlined_by",
        "final_label",
        "final_label_source",
        "model_label",
        "verdict",
        "enhancing_volume_ml",
    )
    block_ml = pytest.approx(64 * 0.09)
    assert [api.study(flagged_id)[name] for name in fields] == [
        "tool:spots",
        "glioma",
        "model",
        "glioma",
        None,
        block_ml,
    ]
    assert [api.study(cleared_id)[name] for name in fields] == [
        "tool:spots",
        "tumor",
        "model",
        "no_tumor",
        None,
        block_ml,
    ]
    assert (api.study(corrected_id)["outlined_by"], api.study(rejected_id)["final_label"]) == (
        "root",
        "no_tumor",
    )
    comparison = api.read("/v1/tools/spots/comparison")
    assert (comparison["model"]["mean_dice"], comparison["reviewers"]["study_count"]) == (0, 1)

    restoration = {"analysis_id": model_analysis_id}
    api.post(f"/v1/studies/{flagged_id}/mask/restore?wait=0", json=restoration).raise_for_status()
    analysis_count = count(api.service, tables.analyses)
    run, tasks = api.run_tool(use_mask=True)
    assert (run["reused"], tasks[flagged_id]["mask_use"], tasks[cleared_id]["mask_use"]) == (
        4,
        "kept_reviewer_mask",
        "used",
    )

    declare_tool(api.home, "empty-all")
    api.scan(write_study(api.archive / "new/new_flair.nii.gz", 9))
    new_id = api.studies()[0]["id"]
    assert api.run_tool(use_mask=True)[0]["mask_uses"]["empty_mask"] == 2
    assert [api.study(id_)["final_label"] for id_ in (new_id, cleared_id)] == ["glioma", "tumor"]
    assert count(api.service, tables.analyses) == analysis_count + 1
    check_totals(api.service)


@on_both_databases
def test_a_run_waits_for_a_worker_with_its_tool_and_can_be_paused_cancelled_and_retried(api):
    api.add_studies(one={})
    declare_tool(api.home, command='["not-installed"]')
    url = f"/v1/tool-runs/{api.start_tool()}"

    def change_and_work(action):
        api.post(f"{url}/{action}").raise_for_status()
        api.work()
        return api.read(url)["status"], len(list_calls(api.home))

    assert change_and_work("resume") == ("queued", 0)
    assert api.read(url)["waiting_for"] == "no worker has the tool spots"
    declare_tool(api.home)
    assert change_and_work("pause") == ("paused", 0)
    assert change_and_work("cancel") == ("cancelled", 0)
    assert "retry it" in get_problem_detail(api.post(f"{url}/resume"), 409)
    assert change_and_work("retry") == ("done", 1)
    actions = [event["action"] for event in api.read("/v1/audit")["items"] if "tool_run" in event["detail"]]
    assert actions == ["retried", "cancelled", "paused", "resumed", "submitted"]


def test_a_run_is_not_done_before_it_has_a_finish_time(api):
    api.add_studies(one={})
    declare_tool(api.home)
    url = f"/v1/tool-runs/{api.start_tool()}"
    (message,) = Scheduler(api.service).schedule(processes=1)

    Runner(api.service, "inline").run(message.job_id, message.stage)
    unfinished = api.read(url)
    api.work()
    finished = api.read(url)

    assert (unfinished["counts"]["done"], unfinished["status"], unfinished["finished_at"]) == (
        1,
        "running",
        None,
    )
    assert finished["status"] == "done" and finished["finished_at"]


def test_requests_that_cannot_succeed_are_refused(api):
    api.add_studies(one={})
    declare_tool(api.home, labels='{ 17 = "hippocampus" }')
    declare_tool(api.home, name="broken", command='"python script.py"')

    def get_refusal(tool, status, headers=None, **body):
        return get_problem_detail(api.post(f"/v1/tools/{tool}/runs", json=body, headers=headers), status)

    assert "declared: broken, spots" in get_refusal("other", 404)
    assert "broken.command" in get_refusal("broken", 422)
    assert "command" in get_refusal("spots", 422, command=["id"])
    assert "labels" in get_refusal("spots", 422, use_mask=True)
    assert "no study" in get_refusal("spots", 422, label="pituitary")
    get_refusal("spots", 403, api.key("viewer", "read"))
    assert api.read("/v1/tool-runs")["items"] == []


@pytest.mark.slow
def test_a_bids_export_has_the_tools_mask(api):
    api.add_studies(one={"is_marked": True})
    declare_tool(api.home, "half", name="my-unet")
    api.run_tool("my-unet", use_mask=True)

    export_id = api.post("/v1/cohorts", json={"format": "bids"}).json()["id"]
    api.work()

    with zipfile.ZipFile(io.BytesIO(api.get(f"/v1/cohorts/{export_id}/zip").content)) as cohort:
        files = {name.partition("desc-")[2]: cohort.read(name) for name in cohort.namelist()}
    assert set(np.unique(parse_nifti(files["toolmyunet_dseg.nii.gz"]).dataobj)) == {0, 1, 17}
    assert json.loads(files["tumor_mask.json"])["Description"] == "Labelled by the tool my-unet"


@pytest.mark.slow
def test_validation_scores_the_model_and_not_a_tools_mask(api):
    ids = api.add_studies(found={}, missed={"tumor": False})
    rows = "".join(f"{api.study(id_)['source']},glioma\n" for id_ in ids)
    api.post(
        "/v1/diagnoses/imports", files={"file": ("registry.csv", f"source,diagnosis\n{rows}")}
    ).raise_for_status()
    declare_tool(api.home, "block-all")

    assert api.run_tool(use_mask=True)[0]["mask_uses"] == {"used": 2}

    assert api.read("/v1/validation")["sensitivity"] == 0.5


@pytest.mark.slow
def test_follow_up_compares_a_tools_mask_only_with_another_of_that_tool(api):
    write_visit(api, 1, 6), write_visit(api, 5, 24)
    api.scan()
    declare_tool(api.home, command='["cp", "{masks}/CASE.nii.gz", "{output}"]')
    expected_trend = api.study(later_id := api.ids()["P5"])["change"]["trend"]

    api.run_tool(use_mask=True, accessions=["P5"])
    assert api.study(later_id)["change_reason"] == "other_segmenter"

    assert api.run_tool(use_mask=True)[0]["reused"] == 1
    assert api.study(later_id)["change"]["trend"] == expected_trend != "not_comparable"
