"""Time to import and withdraw a CSV file of diagnoses, each of which labels a study.

    python -m benchmarks.diagnoses [--rows N] [--postgresql]

The archive is that of `benchmarks.migration`, with a study for each row. The accession numbers have leading
zeros that the file lacks, which is the slowest case. One row in five is a tumour.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import click
from sqlalchemy import Engine, insert, text

from benchmarks.common import print_table, scratch
from benchmarks.migration import POSTGRES_OPTIONS, fill_released, migrate
from brainsieve.db.tables import search_terms
from brainsieve.schema.search_terms import TermKind, compute_term_digest
from brainsieve.service.diagnoses import withdraw_import
from tests.diagnoses import import_diagnoses
from tests.servers import PostgreSQL

_DIAGNOSES = ('"Glioblastoma, IDH-wildtype"', "D32.0", *["normal"] * 8)


def set_numeric_accessions(engine: Engine, study_count: int) -> None:
    rows = [{"study_id": id_, "accession": f"{id_:08}"} for id_ in range(1, study_count + 1)]
    with engine.begin() as connection:
        connection.execute(text("UPDATE studies SET accession = :accession WHERE id = :study_id"), rows)
        terms = [
            {
                "study_id": row["study_id"],
                "digest": compute_term_digest(TermKind.ACCESSION, str(row["accession"])),
            }
            for row in rows
        ]
        connection.execute(insert(search_terms), terms)


@contextmanager
def record_time(rows: list[tuple[str, float, float]], name: str) -> Iterator[None]:
    start, cpu_start = time.perf_counter(), time.process_time()
    yield
    rows.append((name, time.perf_counter() - start, time.process_time() - cpu_start))


@click.command(help=__doc__)
@click.option("--rows", "row_count", default=100_000, show_default=True)
@click.option("--postgresql", "use_postgresql", is_flag=True)
def main(row_count: int, use_postgresql: bool) -> None:
    lines = (f"{id_},{_DIAGNOSES[id_ % len(_DIAGNOSES)]}" for id_ in range(1, row_count + 1))
    content, timings = "\n".join(["accession,diagnosis", *lines]), list[tuple[str, float, float]]()
    with ExitStack() as stack:
        url = f"sqlite:///{stack.enter_context(scratch()) / 'site.sqlite'}"
        if use_postgresql:
            url = stack.enter_context(PostgreSQL(*POSTGRES_OPTIONS)).create_database()
        fill_released(url, row_count)
        engine, _ = migrate(url)
        set_numeric_accessions(engine, row_count)
        with record_time(timings, "import"):
            report = import_diagnoses(engine, content)
        with record_time(timings, "withdrawal"):
            withdraw_import(engine, report.id, "benchmark")
        engine.dispose()
    title = f"{row_count:,} rows that label {report.study_count:,} studies, on {engine.name}"
    print_table(title, ["step", "seconds", "CPU seconds of this process"], timings)


if __name__ == "__main__":
    main()
