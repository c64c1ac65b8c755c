"""How long the database of an earlier release takes to open, with a million studies.

    python -m benchmarks.migration [--studies N] [--release 0.1.0]

A tenth of them are still queued, a tenth skipped or failed, one in twenty flagged and one in fifty reviewed.
A database of 0.2.0 is that of 0.1.0, migrated, with a part of 1 kB for each study. The exit status is 1
if the migration changes the number of studies with any status and label.
"""

import json
import time

import click
from sqlalchemy import Engine, text

from benchmarks.common import print_table, scratch, timed
from brainsieve.db.engine import begin_migration, migrate_to, open_engine
from brainsieve.service.presenters.batches import serialize_summary
from brainsieve.settings import Settings
from tests.servers import PostgreSQL

POSTGRES_OPTIONS = ("-c", "max_wal_size=8GB", "-c", "full_page_writes=off")
_REVISIONS = {"0.1.0": "0004", "0.2.0": "0007"}
_LESION = {"voxels": 9, "volume_ml": 1.5, "longest_diameter_px": 3, "longest_diameter_mm": 9, "side": "left"}
_VALUES = {
    "lesions": json.dumps([_LESION | {"centre_ras_mm": [-30, 0, 0], "centre_voxel": [1, 2, 3]}]),
    "features": json.dumps({f"feature_{number}": number / 7 for number in range(20)}),
    "probabilities": json.dumps({"glioma": 0.5, "no_tumor": 0.5}),
    "series": json.dumps([{"sequence": "flair", "uid": "1.2.3", "description": "", "why": ""}]),
    "seconds": json.dumps({"segment": 0.3}),
}
# Batch 2 is the first hundred studies, and batch 1 the rest.
_FILL = """
INSERT INTO batches (id, state, method, model_checksum, sources, source_count, signature, urgent, local,
                     whole_studies, created_at, timed_from, timed_base)
SELECT n, 'running', 'network', 'model', '["/archive"]', 1, n, false, false, false, current_timestamp,
       current_timestamp, 0
FROM (SELECT 1 AS n UNION SELECT 2) AS two;

INSERT INTO studies (id, key, method, model_checksum, batch_id, source, study_uid, patient_id, accession,
                     status, reason, cause, attempts, label, tumor_probability, created_at)
WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count}),
states AS (
    SELECT n, CASE WHEN n > {count} * 0.9 THEN 'queued' WHEN n % 40 = 0 THEN 'failed'
                   WHEN n % 10 = 0 THEN 'skipped' ELSE 'done' END AS status FROM numbers
),
reasons AS (
    SELECT *, CASE status WHEN 'failed' THEN 'truncated' WHEN 'skipped' THEN 'CT' END AS reason FROM states
)
SELECT n, 'key ' || n, 'network', 'model', CASE WHEN n <= 100 THEN 2 ELSE 1 END, '/archive/' || n, '1.' || n,
       'P' || (n / 3), 'A' || n, status, reason, reason, 1,
       CASE WHEN status != 'done' THEN NULL WHEN n % 20 = 1 THEN 'glioma' ELSE 'no_tumor' END,
       CASE WHEN status = 'done' THEN CASE WHEN n % 20 = 1 THEN 0.5 ELSE 0 END + n * 997 % 10007 / 20014.0
       END, current_timestamp FROM reasons;

INSERT INTO results (study_id, label, tumor_probability, probabilities, tumor_area_px, image_area_px, mse,
                     key_slice, folder, lesions, series, notes, seconds, features)
SELECT id, label, tumor_probability, '{probabilities}', 0, 65536, 9, 12, 'studies',
       CASE label WHEN 'glioma' THEN json('{lesions}') ELSE '[]' END, '{series}', '[]', '{seconds}',
       '{features}' FROM studies WHERE status = 'done';

INSERT INTO members (batch_id, study_id, sources) SELECT batch_id, id, '["/archive"]' FROM studies;

INSERT INTO jobs (batch_id, study_id, is_shard, stage, state, priority, turn, failures, payload)
SELECT 1, id, false, 'segment', 'waiting', 6, 0, 0, '{{}}' FROM studies WHERE status = 'queued' ORDER BY id;

INSERT INTO verdicts (study_id, decision, label, reviewer, reviewed_at)
SELECT id, 'confirmed', label, 'benchmark', current_timestamp FROM studies WHERE status = 'done' AND id % 40 =
1
"""
_ADD_PARTS = """
INSERT INTO file_indexes (id, place, marks, ignored) SELECT id, key, :marks, '[]' FROM studies;

INSERT INTO parts (index_id, key, source, files, payload, study_uid, patient_id, accession)
SELECT id, key, source || '/series', 24, :payload, study_uid, patient_id, accession FROM studies
"""
_COUNT_OUTCOMES = "SELECT status, label, count(*) FROM study_results GROUP BY status, label"


def fill_released(database_url: str, count: int, release: str = "0.1.0") -> None:
    """Write a database at the revision that `release` wrote."""
    engine = open_engine(Settings(database_url=database_url), migrate=False)
    is_postgres = engine.name == "postgresql"
    with begin_migration(engine) as connection:
        migrate_to(connection, _REVISIONS["0.1.0"])
        if is_postgres:
            connection.execute(text("SET LOCAL session_replication_role = replica"))  # checks no reference
        for statement in _FILL.format(count=count, **_VALUES).split(";"):
            connection.execute(text(statement.replace(":", r"\:")))
        if is_postgres:
            connection.execute(text(f"SELECT setval('studies_id_seq', {count}); ANALYZE"))
        if release != "0.1.0":
            migrate_to(connection, _REVISIONS[release])
            for statement in _ADD_PARTS.split(";"):
                connection.execute(text(statement), {"marks": bytes(8 * 24), "payload": bytes(1000)})
            if is_postgres:
                connection.execute(text("ANALYZE"))
    engine.dispose()


def count_outcomes(database_url: str) -> set[tuple[object, ...]]:
    engine = open_engine(Settings(database_url=database_url), migrate=False)
    with engine.connect() as connection:
        counts = set(map(tuple, connection.execute(text(_COUNT_OUTCOMES))))
    engine.dispose()
    return counts


def migrate(database_url: str) -> tuple[Engine, float]:
    start = time.perf_counter()
    return open_engine(Settings(database_url=database_url)), time.perf_counter() - start


@click.command(help=__doc__)
@click.option("--studies", default=1_000_000, show_default=True)
@click.option("--release", type=click.Choice(list(_REVISIONS)), default="0.2.0", show_default=True)
def main(studies: int, release: str) -> None:
    rows = []
    with scratch() as directory, PostgreSQL(*POSTGRES_OPTIONS) as postgres:
        for url in (f"sqlite:///{directory / 'old.sqlite'}", postgres.create_database()):
            with timed() as building:
                fill_released(url, studies, release)
            expected_counts = count_outcomes(url)
            engine, seconds = migrate(url)
            with engine.connect() as connection:
                total = serialize_summary(connection)["total"]
            engine.dispose()
            if total != studies or count_outcomes(url) != expected_counts:
                raise SystemExit(f"the migration changed the studies or their outcomes on {engine.name}")
            rows.append((engine.name, f"{total:,}", building.wall, building.cpu, seconds))
    header = ["database", "studies", "seconds to build", "CPU seconds to build", "seconds to migrate"]
    print_table(f"Migration from {release}", header, rows)


if __name__ == "__main__":
    main()
