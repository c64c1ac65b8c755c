"""Recomputing from stored scores gives the result of a fresh scan, and reads no image."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sqlalchemy import delete, func, select, update

import brainsieve
from brainsieve import methods
from brainsieve.cli import recompute as recompute_command
from brainsieve.db import tables
from brainsieve.db.record import batches, retries, scores
from brainsieve.demo.archive import write_nifti
from brainsieve.demo.dicom import write_series
from brainsieve.demo.heads import make_head
from brainsieve.imaging.volume import Volume
from brainsieve.models import Model, SiteManifest, load_model
from brainsieve.schema.findings import Series
from brainsieve.schema.scores import CANDIDATE_FILE, SLICE_EMBEDDINGS_FILE
from brainsieve.schema.selection import Selection
from brainsieve.service import follow_up, submit
from brainsieve.service.context import Service
from brainsieve.service.deletion import delete_study
from brainsieve.service.recomputing import Recomputation, submit_selection
from brainsieve.settings import Settings
from brainsieve.workers import analysis, rescoring
from brainsieve.workers.runner import Runner, run_inline
from tests.scanning import (
    AFFINE,
    POISON,
    check_record,
    count,
    create_site_service,
    get_batch,
    list_study_json,
)
from tests.servers import wait_until

MODEL = Model.build({"method": "graded-spot", "classes": ["no_tumor", "glioma"]}, {})
# The peak values of spots with a probability of about 0.02, 0.27, 0.73 and 0.98.
FAINT, WEAK, MODERATE, STRONG = 210, 225, 235, 250
RUN_FIELDS = ("id", "analysis_id", "batch_id", "patient", "version", "seconds", "created_at", "finished_at")


def build_volume(peak, sequence="flair", *, slice_count=12, corner=12, side=6):
    voxels = np.zeros((slice_count, 64, 64), np.uint8)
    voxels[:, 4:-4, 4:-4] = np.random.default_rng(peak).integers(100, 200, (slice_count, 56, 56))
    voxels[slice_count // 2, corner : corner + side, corner : corner + side] = peak
    return Volume(voxels, AFFINE, Series(sequence))


def write_study(directory, *volumes, **tags):
    for volume in volumes:
        write_series(volume, directory / volume.series.sequence, study=directory.name, **tags)


def write_pictures(directory, peaks):
    directory.mkdir(exist_ok=True)
    for index, peak in enumerate(peaks):
        volume = build_volume(peak, slice_count=1, corner=10 + index)
        Image.fromarray(volume.voxels[0]).save(directory / f"{index}.png")


def submit_recomputation(service, threshold=None, model=None, **filters):
    (batch_id,) = submit_selection(
        service, Selection(**filters), Recomputation(model, threshold), actor="test"
    )
    return batch_id


def recompute(service, threshold=None, model=None, **filters):
    batch_id = submit_recomputation(service, threshold, model, **filters)
    run_inline(service)
    return get_batch(service, batch_id)


def get_studies(service):
    """The studies, by the name of their file or of the directory that holds their series."""
    studies = list_study_json(service.engine, service.store)
    return {Path(study["source"].removesuffix("/flair")).name: study for study in studies}


def describe_results(service):
    """Each study's fields, the content of the files that its result names, and its lesions' embeddings."""
    results = {}
    for name, study in get_studies(service).items():
        with service.engine.connect() as connection:
            columns = tables.analyses.c["folder", "placement"]
            directory, placement = connection.execute(
                select(*columns).filter_by(id=study["analysis_id"])
            ).one()
            embeddings = scores.list_analysis_embeddings(connection, study["analysis_id"])
        files = {file.name: file.read_bytes() for file in Path(service.store.url(str(directory))).glob("*.*")}
        masks = {field: study[field] and Path(study[field]).name for field in ("mask", "parts_mask")}
        results[name] = study | dict.fromkeys(RUN_FIELDS) | masks, placement, files, embeddings
    return results


def list_current_embeddings(service):
    with service.engine.connect() as connection:
        rows = connection.execute(select(tables.lesion_embeddings)).all()
    return [(row.analysis_id, np.frombuffer(row.embedding, "<f2").tolist()) for row in rows]


def scan_afresh(directory, archive, model):
    service = Service(Settings(home=directory))
    submit.submit_paths(service, [archive], model, actor="test")
    run_inline(service)
    return service


@pytest.fixture
def forbid_images(monkeypatch):
    """Returns a function after whose call an analysis that opens its images fails the test."""
    return lambda: monkeypatch.setattr(analysis, "open_study", lambda *_: pytest.fail("an image was read"))


@pytest.fixture(scope="module")
def graded_archive(tmp_path_factory):
    archive = tmp_path_factory.mktemp("archive")
    write_pictures(archive, [FAINT, MODERATE])
    write_nifti(build_volume(WEAK), archive / "weak.nii.gz")
    write_study(archive / "second-series", build_volume(FAINT), build_volume(WEAK, "t2", corner=40))
    write_study(archive / "skipped", build_volume(WEAK, slice_count=4))
    write_study(
        archive / "two-lesions", build_volume(MODERATE, side=9), build_volume(STRONG, "t2", corner=44)
    )
    return archive


@pytest.mark.slow
@settings(max_examples=8)
@given(st.lists(st.sampled_from([0.001, 0.1, 0.6, 0.9, 0.999]), min_size=2, max_size=4))
def test_any_sequence_of_thresholds_ends_as_a_fresh_scan(graded_archive, tmp_path_factory, thresholds):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(methods, "__path__", [*methods.__path__, str(POISON)])
        first, last = (MODEL.with_threshold(thresholds[index]) for index in (0, -1))
        expected = describe_results(scan_afresh(tmp_path_factory.mktemp("home"), graded_archive, last))
        service = scan_afresh(tmp_path_factory.mktemp("home"), graded_archive, first)
        patch.setattr(analysis, "open_study", lambda *_: pytest.fail("an image was read"))
        for threshold in thresholds[1:]:
            recompute(service, threshold)
    assert describe_results(service) == expected
    assert count(service, tables.analyses) == len(thresholds) * len(expected)
    assert count(service, tables.analysis_scores) == len(expected)
    check_record(service)


def test_a_threshold_flags_the_series_with_the_highest_log_odds(service, scan, graded_archive, forbid_images):
    scan(graded_archive, model=MODEL)
    assert get_studies(service)["skipped"]["reason_code"] == "partial_coverage"
    assert get_studies(service)["second-series"]["series"][0]["sequence"] == "flair"
    forbid_images()
    recompute(service, 0.2)
    studies = get_studies(service)
    assert [name for name, study in studies.items() if study["label"] == "no_tumor"] == ["0.png"]
    assert [series["sequence"] for series in studies["second-series"]["series"]] == ["t2", "flair"]
    assert studies["second-series"]["lesions"][0]["voxels"] == 36
    assert "partial coverage" in studies["skipped"]["notes"][-1]
    embeddings = list_current_embeddings(service)
    assert (studies["second-series"]["analysis_id"], [WEAK, 6]) in embeddings and len(embeddings) == 6

    recompute(service, 0.9)  # above the main lesion's probability, and below the other's
    studies = get_studies(service)
    assert [name for name, study in studies.items() if study["label"] == "glioma"] == ["two-lesions"]
    assert studies["skipped"]["status"] == "skipped"
    assert count(service, tables.lesion_embeddings) == len(studies["two-lesions"]["lesions"]) == 1
    check_record(service)

    for study in studies.values():
        delete_study(service, study["id"], actor="test")
    assert count(service, tables.analysis_scores) == count(service, tables.lesion_embeddings) == 0
    check_record(service)


def test_a_repeated_scan_reuses_scores_only_of_the_same_files(service, scan, archive, monkeypatch):
    write_study(archive / "same", build_volume(WEAK))
    write_study(archive / "grown", build_volume(FAINT))
    scan(archive, model=MODEL)
    write_study(archive / "grown", build_volume(STRONG, "t2"))
    scan(archive, model=MODEL.with_threshold(0.2))
    assert {study["label"] for study in get_studies(service).values()} == {"glioma"}
    assert count(service, tables.analysis_scores) == 3

    shutil.rmtree(archive / "grown" / "t2")  # which leaves the files of its first, cleared analysis
    scan(archive, model=MODEL.with_threshold(0.4))
    assert {name: study["label"] for name, study in get_studies(service).items()} == {
        "same": "no_tumor",
        "grown": "glioma",
    }
    check_record(service)


def test_a_recomputation_is_cancelled_and_retried_without_images(
    service, scan, archive, forbid_images, monkeypatch
):
    write_pictures(archive, [WEAK] * 7)
    scan(archive, model=MODEL)
    forbid_images()
    monkeypatch.setattr(submit, "_STUDIES_PER_SHARD", 3)
    batch_id = submit_recomputation(service, 0.2)
    with service.engine.begin() as connection:
        batches.cancel_batch(connection, batch_id)
    run_inline(service)
    assert get_batch(service, batch_id)["counts"]["done"] == 0
    retries.retry_batch(service.engine, batch_id)
    run_inline(service)
    batch = get_batch(service, batch_id)
    assert (batch["status"], batch["total"], batch["labels"]) == ("done", 7, {"glioma": 7})
    assert len(get_studies(service)) == 7
    check_record(service)


def test_one_task_finishes_the_waiting_jobs_but_not_a_deleted_study(service, scan, archive, monkeypatch):
    write_pictures(archive, [WEAK] * 4)
    scan(archive, model=MODEL)
    batch_id, classify, study_ids = submit_recomputation(service, 0.2), rescoring._classify, [4]

    def classify_during_deletion(store, reused, model):
        if reused.scores_id == 4:  # its candidate is read before the deletion, and written after it
            content = store.read(name := f"{reused.stored.directory}/{CANDIDATE_FILE}")
            delete_study(service, study_ids.pop(), actor="test")
            store.write(name, content)
            outcome = classify(store, reused, model)
            store.remove_file(name)
            return outcome
        return classify(store, reused, model)

    monkeypatch.setattr(rescoring, "_classify", classify_during_deletion)
    with service.engine.begin() as connection:
        job_id = connection.scalar(select(func.min(tables.jobs.c.id)))
        connection.execute(update(tables.jobs).values(state="waiting"))
        connection.execute(update(tables.jobs).filter_by(id=job_id).values(state="dispatched"))
    Runner(service, "test").run(job_id, "segment")
    assert (get_batch(service, batch_id)["labels"], study_ids) == ({"glioma": 3}, [])
    run_inline(service)
    check_record(service)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(("name", "peak"), [(CANDIDATE_FILE, WEAK), ("mask.png", STRONG)])
def test_a_study_with_a_lost_artifact_is_read_again(service, scan, archive, name, peak):
    write_pictures(archive, [peak])
    scan(archive, model=MODEL)
    next(Path(service.store.root).rglob(name)).write_bytes(b"")
    assert recompute(service, 0.2)["labels"] == {"glioma": 1}
    assert np.count_nonzero(Image.open(get_studies(service)["0.png"]["mask"])) == 36


def run_batch(service, batch_id, is_local):
    with service.engine.begin() as connection:
        batches.reopen_batch(connection, batch_id, local=False)
    run_inline(service)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_the_command_reads_only_studies_without_scores(service, scan, archive, monkeypatch):
    write_pictures(archive, [WEAK] * 3)
    scan(archive, model=MODEL)
    with service.engine.begin() as connection:  # as 0.2.0 left them
        connection.execute(delete(tables.analysis_scores).where(tables.analysis_scores.c.analysis_id > 1))
    for name in ("0.png", "1.png"):
        (archive / name).unlink()
    monkeypatch.setattr(recompute_command, "Service", lambda: service)
    monkeypatch.setattr(recompute_command, "run_or_dispatch_batch", run_batch)

    def run_command(*arguments):
        return CliRunner().invoke(recompute_command.recompute, arguments).output

    assert run_command("--threshold", "0.2").splitlines() == [
        "Studies recomputed: 2.",
        "Studies that have no stored scores for this model"
        " and could not be read again keep their results: 1.",
    ]
    assert [study["label"] for study in get_studies(service).values()] == ["glioma", "no_tumor", "glioma"]
    assert run_command("--flagged", "--threshold", "0.4") == "Studies recomputed: 2.\n"
    assert "could not be read again keep their results: 1" in run_command("1")
    assert all("name either studies or filters" in run_command(*bad) for bad in ([], ["1", "--flagged"]))


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_follow_up_and_review_requests_follow_the_threshold(service, scan, archive, monkeypatch):
    for name, peak, side in (("20200101", WEAK, 12), ("20210101", FAINT, 24)):
        write_study(archive / name, build_volume(peak, side=side), PatientID="P1", StudyDate=name)
    scan(archive, model=MODEL)
    recompute(service, 0.2)
    assert get_studies(service)["20210101"]["review_reason"] == "flagged_prior"
    recompute(service, 0.01)
    later = get_studies(service)["20210101"]
    assert (later["review_reason"], later["change"]["trend"]) == (None, "growing")
    monkeypatch.setattr(follow_up, "compute_change", lambda *_: pytest.fail("the same masks were compared"))
    recompute(service, 0.001)
    assert get_studies(service)["20210101"]["change"] == later["change"]
    check_record(service)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["network", "dwt-pnn", "entropy-hu"])
def test_each_method_gives_the_result_of_a_fresh_scan(tmp_path, method, forbid_images):
    archive, model = tmp_path / "archive", load_model(method)
    archive.mkdir()
    healthy = make_head(5)[0]
    write_nifti(healthy, archive / "healthy.nii.gz")
    Image.fromarray((healthy.voxels[12] / healthy.voxels.max() * 255).astype("uint8")).save(archive / "a.png")
    models = [model.with_threshold(1 - 1e-12), model.with_threshold(1e-9)]
    if method == "network":
        write_study(archive / "two", make_head(6)[0], make_head(6, sequence="t2")[0])
        write_study(archive / "glioma", make_head(1, sequence="t1c", tumor="glioma")[0])
        models.insert(1, model.with_site_classifier(SiteManifest(model.manifest["format"], [], 1.5, 40), {}))
    expected = [
        describe_results(scan_afresh(tmp_path / str(index), archive, one)) for index, one in enumerate(models)
    ]
    library_masks = {
        Path(result.source).name: result.mask
        for result in brainsieve.scan(archive, method=method, threshold=1e-9)
    }
    service = scan_afresh(tmp_path / "home", archive, model)
    forbid_images()
    for one, results in zip(models, expected, strict=True):
        recompute(service, model=one)
        assert describe_results(service) == results
    for name, study in get_studies(service).items():
        assert Path(study["mask"]).read_bytes() == library_masks[name]
    check_record(service)

    with service.engine.connect() as connection:
        record_size = connection.scalar(select(func.max(func.length(tables.analysis_scores.c.content))))
    assert record_size < 16_000
    for name, max_size in ((CANDIDATE_FILE, 250_000), (SLICE_EMBEDDINGS_FILE, 30_000)):
        assert all(file.stat().st_size < max_size for file in Path(service.store.root).rglob(name))


@pytest.mark.slow
def test_celery_recomputes_after_the_sources_are_gone(cluster, tmp_path):
    (archive := tmp_path / "archive").mkdir()
    write_nifti(make_head(5)[0], archive / "healthy.nii.gz")
    expected = describe_results(scan_afresh(tmp_path / "home", archive, load_model().with_threshold(1e-9)))
    cluster.worker(concurrency=1)
    cluster.scan(archive)
    shutil.rmtree(archive)
    assert cluster.run("recompute", "--threshold", "1e-9").stdout == "Studies queued: 1.\n"
    service = create_site_service(cluster)
    wait_until(lambda: get_batch(service, 2)["status"] == "done", what="the recomputation")
    assert describe_results(service) == expected
