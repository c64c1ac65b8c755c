"""Celery against the local pool on the same two cores.

    python -m benchmarks.cluster [--studies N] [--small]

Each set-up is a running API with warm workers, and is timed from submitting a batch to its end. Redis and
PostgreSQL share the two cores; the local pool has SQLite. The set-ups take turns, and each figure is a
median.
"""

from collections import defaultdict
from datetime import datetime
from pathlib import Path
from statistics import median

import click

from benchmarks.common import SMALL, TYPICAL, build_archive, print_table, running_cluster, scratch
from brainsieve.client import Client
from tests.servers import Site

LOCAL = "local pool of two"
WORKERS = {"Celery, a worker of two processes": (1, 2), "Celery, two workers of one": (2, 1)}


def rate(site: Site, folder: Path, studies: int) -> float:
    """Studies a second."""
    client = site.enter_context(Client(site.serve("--no-worker").url, site.run("keys", "create").stdout))
    client.wait(client.submit(folder / "warm-up"))
    batch = client.wait(client.submit(folder / "archive"))
    assert batch.counts["done"] == studies
    ends = [study.finished_at for study in client.studies(batch=batch.id)]
    return (
        studies
        / (datetime.fromisoformat(max(ends)) - datetime.fromisoformat(batch.created_at)).total_seconds()
    )


@click.command(help=__doc__)
@click.option("--studies", default=60)
@click.option("--rounds", default=3)
@click.option("--small", is_flag=True, help="24-file studies, in which the queue's cost weighs more.")
def main(studies: int, rounds: int, small: bool) -> None:
    shape, rates = SMALL if small else TYPICAL, defaultdict(list)
    with scratch() as folder:
        build_archive(folder / "warm-up", 4, tumor_every=1)
        build_archive(folder / "archive", studies, shape, first=4)
        for turn in range(rounds):
            with Site(folder / f"local-{turn}", BRAINSIEVE_ARCHIVE_ROOTS=folder) as site:
                site.worker(concurrency=2)
                rates[LOCAL].append(rate(site, folder, studies))
            for number, (name, (workers, processes)) in enumerate(WORKERS.items()):
                with running_cluster(folder / f"{turn}-{number}", workers, processes=processes) as cluster:
                    rates[name].append(rate(cluster.site, folder, studies))
    rows = [[name, median(some), median(some) / median(rates[LOCAL])] for name, some in rates.items()]
    print_table(f"{studies} studies of {shape[0]} files", ["", "studies a second", "rate / local pool"], rows)


if __name__ == "__main__":
    main()
