"""Throughput of `recompute --threshold`, and the time to load stored scores.

    python -m benchmarks.recompute [--studies N] [--cluster]

The archive has copies of the records of twenty synthetic heads, two of them with a glioma. Every fifth
patient has two studies. The sources are deleted first. The lower threshold flags two more of the twenty.
"""

import argparse
import os
import shutil
import statistics
from contextlib import ExitStack
from dataclasses import replace

from sqlalchemy import Connection, Table, insert, select

from benchmarks.common import SMALL, print_table, running_cluster, scan_all, scratch, timed
from brainsieve.db import tables
from brainsieve.db.admin import ids
from brainsieve.db.record import analyses, scores
from brainsieve.db.record.counters import update_counters
from brainsieve.demo.archive import write_nifti
from brainsieve.demo.heads import make_head
from brainsieve.service.artifacts import generate_directory_name
from brainsieve.service.context import Service
from tests.scanning import check_totals, count, create_site_service
from tests.servers import Site, wait_until

TEMPLATE_COUNT, GLIOMA_COUNT, NEWLY_FLAGGED_COUNT = 20, 2, 2


def copy_studies(service: Service, study_count: int) -> None:
    """Add copies of the scanned studies, with their scores and hard links to their artifacts."""
    with service.engine.begin() as connection, update_counters(connection) as counters:
        templates = connection.execute(select(tables.analyses)).all()
        for index in range(len(templates), study_count):
            template = templates[index % len(templates)]._asdict()
            if index % 6 != 1:
                name = {"namespace": "benchmark", "identifier": str(index)}
                patient_id = insert_row(connection, tables.patients, name)
            study = {"key": str(index), "source": str(index), "patient": patient_id, "visit": index}
            directory = generate_directory_name("studies")
            shutil.copytree(*map(service.store.url, (template["folder"], directory)), copy_function=os.link)
            template_id, study_id = template.pop("id"), insert_row(connection, tables.studies, study)
            copy = template | {"study_id": study_id, "folder": directory, "scores_id": index + 1}
            analysis_id = insert_row(connection, tables.analyses, copy | {"id": index + 1})
            stored = scores.load_reused_scores(connection, [template_id])[template_id].stored
            scores.add_scores(
                connection, analysis_id, directory, replace(stored, directory=directory).to_text()
            )
            counters.add_current(analyses.get_current_analyses(connection, [study_id])[study_id])
        ids.advance_ids(connection, {"analyses": study_count})


def insert_row(connection: Connection, table: Table, row: dict[str, object]) -> int:
    return int(connection.execute(insert(table).values(row).returning(table.c.id)).scalar_one())


def recompute(site: Site, service: Service, threshold: float) -> None:
    site.run("recompute", "--threshold", threshold, timeout=3600)
    is_unfinished = tables.batches.c.finished_at.is_(None)
    wait_until(lambda: not count(service, tables.batches, is_unfinished), timeout=3600, what="the batch")


def measure_loading(service: Service, study_count: int) -> tuple[int, float, float]:
    with service.engine.connect() as connection, timed() as timing:
        loaded_count = len(scores.load_scores(connection, range(1, study_count + 1)))
    return loaded_count, timing.wall, timing.cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=10_000)
    parser.add_argument("--cluster", action="store_true", help="Use Celery, Redis and PostgreSQL.")
    options = parser.parse_args()
    with scratch() as directory, ExitStack() as stack:
        if options.cluster:
            site = stack.enter_context(running_cluster(directory / "site", 1, processes=2)).site
        else:
            site = stack.enter_context(Site(directory / "site"))
        (archive := directory / "archive").mkdir()
        for seed in range(TEMPLATE_COUNT):
            volume, _ = make_head(
                seed, tumor="glioma" if seed % (TEMPLATE_COUNT // GLIOMA_COUNT) == 0 else None, shape=SMALL
            )
            write_nifti(volume, archive / f"head-{seed}.nii.gz")
        scan_all(site, archive, TEMPLATE_COUNT)
        shutil.rmtree(archive)
        service = create_site_service(site)
        with service.engine.connect() as connection:
            probabilities = sorted(connection.scalars(select(tables.analyses.c.tumor_probability)))
        lower = statistics.mean(probabilities[-GLIOMA_COUNT - NEWLY_FLAGGED_COUNT - 1 :][:2])
        copy_studies(service, options.studies)
        rows = []
        for name, threshold in (("no label changes", 0.6), ("a tenth is newly flagged", lower)):
            with timed() as timing:
                recompute(site, service, threshold)
            rows.append((name, options.studies / timing.wall, 1000 * timing.cpu / options.studies))
        check_totals(service)
        assert not count(service, tables.analyses, tables.analyses.c.status != "done")
        print_table("recompute --threshold", ("Case", "Studies a second", "CPU ms a study"), rows)
        print_table(
            "load_scores", ("Studies", "Seconds", "CPU seconds"), [measure_loading(service, options.studies)]
        )


if __name__ == "__main__":
    main()
