"""Small archives, a model that needs no training, and the checks that must hold after any scan."""

import os
import subprocess
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image
from sqlalchemy import MetaData, func, select

from brainsieve.db.queries.listing import iterate_study_pages
from brainsieve.db.queries.versions import build_outdated_condition
from brainsieve.db.record.final_labels import store_final_labels
from brainsieve.db.record.review_requests import ReviewRequest, refresh_for_studies
from brainsieve.db.record.scores import load_reused_scores
from brainsieve.db.tables import (
    FINAL_LABEL,
    analyses,
    batches,
    jobs,
    locations,
    parts,
    patients,
    pending_deletions,
    review_requests,
    uploads,
)
from brainsieve.imaging.volume import Volume
from brainsieve.models import Model
from brainsieve.schema.findings import PREVIEW_FILES, SNAPSHOT_FILE, Series
from brainsieve.schema.scores import CANDIDATE_DIRECTORY, CANDIDATE_FILE, SLICE_EMBEDDINGS_FILE
from brainsieve.schema.selection import Selection
from brainsieve.service.context import Service
from brainsieve.service.presenters.batches import serialize_batch, serialize_batches, serialize_summary
from brainsieve.service.presenters.studies import iterate_batch_lines, serialize_study
from brainsieve.settings import Settings

AFFINE = np.array([[0, 0, -3, 0], [0, -3, 0, 0], [10, 0, 0, 0], [0, 0, 0, 1]], float)
POISON = Path(__file__).with_name("poison")


def spot_model(version=1):
    return Model.build({"method": "bright-spot", "classes": ["no_tumor", "glioma"], "version": version}, {})


def _voxels(seed, shape, tumor):
    voxels = np.zeros(shape, np.uint8)
    voxels[:, 4:-4, 4:-4] = np.random.default_rng(seed).integers(100, 200, voxels[:, 4:-4, 4:-4].shape)
    if tumor:
        voxels[len(voxels) // 2, 12:18, 12:18] = 255
    return voxels


def write_picture(path, seed, tumor=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(_voxels(seed, (1, 64, 64), tumor)[0]).save(path)
    return path


def write_pictures(directory, count, name="scan", first=0):
    """Write images `name-N.png`. Those with an odd N contain a tumour."""
    return [write_picture(directory / f"{name}-{n}.png", n, n % 2) for n in range(first, first + count)]


def write_volume(path, seed, tumor=False):
    from brainsieve.demo.archive import write_nifti

    path.parent.mkdir(parents=True, exist_ok=True)
    write_nifti(Volume(_voxels(seed, (12, 64, 64), tumor), AFFINE, Series()), path)
    return path


def write_dicom(directory, study, *, sequence="flair", tumor=False, **tags):
    from brainsieve.demo.dicom import write_series

    voxels = _voxels(len(sequence), (12, 64, 64), tumor).astype(np.uint16)
    return write_series(Volume(voxels, AFFINE, Series(sequence)), directory, study=study, **tags)


def create_site_service(site):
    """A `Service` in this process with the settings of a `Site`."""
    prefix = "BRAINSIEVE_"
    overrides = {
        name.removeprefix(prefix).lower(): value
        for name, value in site.env.items()
        if name.removeprefix(prefix).lower() in Settings.model_fields and name.startswith(prefix)
    }
    return Service(Settings(**overrides))


def install_faulty_decoder(site, **settings):
    """Let a `Site` run `bright-spot`, with tests/poison's decoder. Returns the options that choose it."""
    model = site.folder / "spot.model"
    model.write_bytes(spot_model().content)
    site.env |= {
        "PYTHONPATH": str(POISON),
        "POISON_LOG": str(site.folder / "decoded"),
        "POISON_GATE": str(site.folder / "gate"),
    }
    site.env |= {f"BRAINSIEVE_{name.upper()}": str(value) for name, value in settings.items()}
    (site.folder / "decoded").touch()
    return ["--model", model]


def read_decoder_log(site):
    """The name and process id of each start of a poisoned site's decoder."""
    return [
        (name, int(pid)) for name, pid in map(str.split, (site.folder / "decoded").read_text().splitlines())
    ]


def list_gated_pids(site):
    """The processes that have reached a gated file."""
    return [pid for name, pid in read_decoder_log(site) if "gated" in name]


def open_gate(site):
    (site.folder / "gate").touch()


def write_faulty_images(directory):
    """Write an image for each failure mode of a process. Returns a substring of each reason, by name."""
    causes = {
        "crash.png": "SIGSEGV",
        "hang.png": "time limit",
        "greedy.png": "out of memory",
        "toxic.png": "SIGSEGV",
    }
    for seed, name in enumerate(causes, 10**9):
        write_picture(directory / name, seed)
    return causes


def get_batch(service, batch_id):
    with service.engine.connect() as connection:
        return serialize_batch(connection, batch_id)


def get_studies_by_name(service, batch_id):
    """The batch's studies, by the last part of their source."""
    with service.engine.connect() as connection:
        lines = iterate_batch_lines(connection, service.store, batch_id)
        return {Path(study["source"]).name: study for study in lines}


def list_study_json(engine, store, **filters):
    """The JSON of every chosen study, with its features as text."""
    pages = iterate_study_pages(engine, Selection(**filters), features=True)
    return [serialize_study(view, store) | {"features": view.row.features} for page in pages for view in page]


def count(service, table, *conditions):
    with service.engine.connect() as connection:
        return connection.scalar(select(func.count()).select_from(table).where(*conditions))


def dump_database(service):
    """Return every row of every table as text, with the payloads of parts decompressed."""
    metadata = MetaData()
    metadata.reflect(service.engine)
    with service.engine.connect() as connection:
        rows = [tuple(row) for table in metadata.tables.values() for row in connection.execute(select(table))]
        return repr([*rows, *map(zlib.decompress, connection.scalars(select(parts.c.payload)))])


def find_traces(service, traces):
    """Return those of the texts `traces` that are in the database, in SQLite's files or in the home."""
    files = [file for file in service.settings.home.rglob("*") if file.is_file()]
    if service.engine.name == "sqlite":
        database = Path(service.engine.url.database)
        files += database.parent.glob(f"{database.name}*")
    # Another process reads them: closing a database's file here would release this process's locks on it.
    content = subprocess.run(["cat", os.devnull, *files], capture_output=True, check=True).stdout
    text = dump_database(service) + repr([file.name for file in files]) + content.decode("latin-1")
    return [trace for trace in traces if trace in text]


def is_settled(service):
    return not (count(service, batches, batches.c.finished_at.is_(None)) or count(service, pending_deletions))


def check_totals(service):
    """Every running total equals what counting the rows gives."""

    def get_stored_totals(totals):
        counts = Counter(totals["counts"])
        counts["queued"] += counts.pop("running")
        return +counts, Counter(totals["labels"])

    def count_rows(query, unopened):
        rows = connection.execute(query).all()
        statuses = Counter("queued" if row.status == "running" else row.status for row in rows)
        return statuses + Counter(queued=unopened), Counter(row.label for row in rows if row.label)

    with service.engine.connect() as connection:
        all_analyses, summary = (
            select(analyses.c.status, FINAL_LABEL.label("label")),
            serialize_summary(connection),
        )
        unopened = connection.scalars(select(uploads.c.batch_id).filter_by(study_id=None)).all()
        assert get_stored_totals(summary) == count_rows(
            all_analyses.where(analyses.c.is_current), len(unopened)
        )
        for batch in serialize_batches(connection, connection.execute(select(batches)).all()):
            batch_analyses = all_analyses.join(locations).where(locations.c.batch_id == batch["id"])
            assert get_stored_totals(batch) == count_rows(batch_analyses, unopened.count(batch["id"]))
        marked = select(locations.c.study_id, locations.c.for_review)
        requested_ids = set(connection.scalars(select(review_requests.c.study_id)))
        assert all(bool(mark) == (id_ in requested_ids) for id_, mark in connection.execute(marked).all())
        stored_requests = set(ReviewRequest.from_rows(connection.execute(select(review_requests))))
        study_ids = connection.scalars(select(analyses.c.study_id).distinct()).all()
        assert store_final_labels(connection, study_ids) == []
        refresh_for_studies(connection, study_ids)
        assert stored_requests == set(ReviewRequest.from_rows(connection.execute(select(review_requests))))
    is_outdated = build_outdated_condition() & (analyses.c.status == "done")
    is_outdated &= analyses.c.outlined_by.is_(None)
    assert summary["outdated"] == count(service, analyses, analyses.c.is_current, is_outdated)


def check_record(service, *, artifacts=None):
    """Each analysis has one outcome, and the artifact store holds what the results name and no more."""
    check_totals(service)
    assert count(service, jobs) == count(service, patients, ~patients.c.followed) == 0
    with service.engine.connect() as connection:
        rows = connection.execute(select(analyses)).all()
        reused = load_reused_scores(connection, [row.id for row in rows])
    expected, reserved = set(), set()  # what the results name, and what another threshold needs
    for _, _, _, scores in reused.values():
        names = [SLICE_EMBEDDINGS_FILE, *([CANDIDATE_FILE] if scores.scores.candidate else [])]
        names += [*PREVIEW_FILES, SNAPSHOT_FILE, *scores.masks.values()] if scores.masks else []
        names += PREVIEW_FILES if scores.scores.fused and not scores.scores.clearance.blocker else []
        names += [f"{CANDIDATE_DIRECTORY}/{SLICE_EMBEDDINGS_FILE}"]
        reserved |= {f"{scores.directory}/{name}" for name in names}
    for row in rows:
        assert row.status in ("done", "skipped", "failed", "cancelled")
        assert (row.reason is None) == (row.status == "done") == (row.label is not None)
        assert (row.mask is None) == (row.label in (None, "no_tumor"))
        if row.status == "done":
            names = [
                "preview.json",
                "slices.jpg",
                "thumbnail.jpg",
                *filter(None, (row.mask, row.parts_mask)),
                *([SNAPSHOT_FILE] if row.mask and row.placement else []),
            ]
            expected |= {f"{row.folder}/{name}" for name in names}
    root = Path(artifacts or service.store.root)
    stored = {str(file.relative_to(root)) for file in root.glob("studies/**/*") if file.is_file()}
    assert expected <= stored <= expected | reserved
