"""The time of `adapt` and of `find-similar` on a large record.

    python -m benchmarks.adaptation_speed [--studies 10000] [--lesions 100000] [--postgres]

One synthetic slice is scanned. Its rows are copied, with random embeddings around a centre for each type.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import batched

import numpy as np
from PIL import Image
from sqlalchemy import Connection, insert, select

from benchmarks.common import cpu_seconds, print_table, scratch, timed
from brainsieve.db import tables
from brainsieve.db.record.scores import add_scores, load_reused_scores
from brainsieve.demo.heads import make_head
from brainsieve.pipeline.embeddings import decode_embeddings, encode_embedding
from brainsieve.schema.scores import EMBEDDING_DTYPE
from tests.scanning import create_site_service
from tests.servers import PostgreSQL, Site

TYPES = ("glioma", "meningioma", "schwannoma", "metastasis")
REQUEST_COUNT = 21


def copy_study(connection: Connection, study_count: int, labelled_count: int) -> None:
    """Copy the only study until there are `study_count`. Those with a label have stored scores."""
    study, analysis, lesion, embedding = (
        connection.execute(select(table)).first()._asdict()
        for table in (tables.studies, tables.analyses, tables.lesions, tables.lesion_embeddings)
    )
    stored, rng = load_reused_scores(connection, [1])[1].stored, np.random.default_rng(0)
    vectors = decode_embeddings(stored.scores.fused.embeddings)
    centres = {name: rng.normal(0, 0.1, (len(TYPES), len(vector))) for name, vector in vectors.items()}
    for ids in batched(range(2, study_count + 1), 5000, strict=False):
        blobs = rng.normal(size=(len(ids), len(vectors["network"]))).astype(EMBEDDING_DTYPE)
        keys = [
            {"analysis_id": id_, "embedding": blob.tobytes()} for id_, blob in zip(ids, blobs, strict=True)
        ]
        analyses = [analysis | {"id": id_, "study_id": id_, "scores_id": id_, "features": {}} for id_ in ids]
        connection.execute(insert(tables.studies), [study | {"id": id_, "key": str(id_)} for id_ in ids])
        connection.execute(insert(tables.analyses), analyses)
        connection.execute(insert(tables.lesions), [lesion | key for key in keys])
        connection.execute(insert(tables.lesion_embeddings), [embedding | key for key in keys])
    for id_ in range(2, labelled_count + 2):
        index = id_ % len(TYPES)
        embeddings = {name: encode_embedding(rng.normal(centre[index])) for name, centre in centres.items()}
        scores = replace(stored.scores, fused=replace(stored.scores.fused, embeddings=embeddings))
        add_scores(connection, id_, stored.directory, replace(stored, scores=scores).to_text())
        connection.execute(insert(tables.reference_labels), {"study_id": id_, "label": TYPES[index]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=10_000, help="labelled studies")
    parser.add_argument("--lesions", type=int, default=100_000)
    parser.add_argument("--postgres", action="store_true", help="use PostgreSQL, not SQLite")
    options = parser.parse_args()
    with ExitStack() as stack:
        directory, settings = stack.enter_context(scratch()), {}
        if options.postgres:
            settings["BRAINSIEVE_DATABASE_URL"] = stack.enter_context(PostgreSQL()).create_database()
        site = stack.enter_context(Site(directory, **settings))
        volume, mask = make_head(0, sequence="t1c", tumor="meningioma")
        voxels = volume.voxels[mask.sum(axis=(1, 2)).argmax()]
        Image.fromarray((voxels / voxels.max() * 255).astype(np.uint8)).save(directory / "slice.png")
        site.scan("slice.png")
        engine = create_site_service(site).engine
        with engine.begin() as connection:
            copy_study(connection, max(options.lesions, options.studies + 1), options.studies)
            connection.exec_driver_sql("ANALYZE")
        engine.dispose()

        rows = []
        for arguments in (["adapt", "--out", "site.model"], ["find-similar", "1"]):
            with timed() as timing:
                site.run(*arguments, timeout=1800)
            rows.append([f"brainsieve {arguments[0]}", timing.wall, timing.cpu])
        client, timings = site.client(site.serve()), []
        for study_id in range(1, REQUEST_COUNT + 1):
            cpu_start, start = cpu_seconds(), time.perf_counter()
            assert client.get(f"/v1/studies/{study_id}/similar").raise_for_status().json()["items"]
            timings.append((time.perf_counter() - start, cpu_seconds() - cpu_start))
        rows.append(["GET similar, first of a server", *timings[0]])
        rows.append(["GET similar, median", *map(statistics.median, zip(*timings[1:], strict=True))])
    title = f"{options.studies:,} labelled studies, {options.lesions:,} lesions"
    print_table(title, ["", "seconds", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
