"""What one study costs Redis, PostgreSQL and the artifact store. docs/capacity.md is worked out from this.

Counts, bytes and CPU time hold on a busy machine. They include the idle traffic of the workers and of the
waiting `scan` command, and so err on the high side.

python -m benchmarks.cost [--studies N] [--files N]
"""

import click
import psutil

from benchmarks.common import (
    Cluster,
    build_archive,
    cpu_seconds,
    print_table,
    running_cluster,
    scan_all,
    scratch,
)

WARM_UP = 8
_STATEMENTS = """
    SELECT sum(calls) FILTER (WHERE query !~ '^(BEGIN|COMMIT|ROLLBACK|DEALLOCATE)'),
           pg_current_wal_insert_lsn() - '0/0', pg_current_xact_id()::text::bigint,
           (SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables)
    FROM pg_stat_statements
"""


def counters(cluster: Cluster) -> dict[str, float]:
    """Running totals, by the name of their row in the table."""
    info = cluster.redis.client().info()
    database = cluster.site.env["BRAINSIEVE_DATABASE_URL"].rpartition("/")[2]
    with cluster.postgres.connect(database) as connection:
        connection.execute("CREATE EXTENSION IF NOT EXISTS pg_stat_statements")
        statements, wal, transactions, size = connection.execute(_STATEMENTS).fetchone()
    artifacts = [path.stat().st_size for path in cluster.site.home.rglob("*") if path.is_file()]
    totals = {
        "worker CPU, ms": 1000 * sum(cpu_seconds(worker.pid) for worker in cluster.workers),
        "Redis CPU, ms": 1000 * (info["used_cpu_sys"] + info["used_cpu_user"]),
        "Redis commands": info["total_commands_processed"],
        "Redis traffic, kB": (info["total_net_input_bytes"] + info["total_net_output_bytes"]) / 1000,
        "PostgreSQL CPU, ms": 1000 * cpu_seconds(cluster.postgres.pid),
        "SQL statements": statements,
        "SQL transactions that write": transactions,
        "write-ahead log, kB": wal / 1000,
        "tables and indexes, kB": size / 1000,
        "artifacts, kB": sum(artifacts) / 1000,
        "artifacts, files": len(artifacts),
    }
    return {name: float(total) for name, total in totals.items()}


def connections(process: psutil.Process, port: int) -> int:
    return sum(link.raddr.port == port for link in process.net_connections() if link.raddr)


@click.command()
@click.option("--studies", default=80)
@click.option("--files", default=190, help="In each study; a file is a slice of 256 x 256.")
def main(studies: int, files: int) -> None:
    statistics = ("-c", "shared_preload_libraries=pg_stat_statements")
    with scratch() as folder, running_cluster(folder / "site", 2, *statistics) as cluster:
        build_archive(folder / "warm-up", WARM_UP)
        build_archive(folder / "archive", studies, (files, 256, 256), first=WARM_UP)
        scan_all(cluster.site, folder / "warm-up", WARM_UP)
        readings = [counters(cluster)]
        for _ in range(2):
            scan_all(cluster.site, folder / "archive", studies)
            readings.append(counters(cluster))
        parent = psutil.Process(cluster.workers[0].pid)
        own = connections(parent, cluster.postgres.port)
        in_child = max(connections(child, cluster.postgres.port) for child in parent.children())
    before, first, again = readings
    print_table(
        f"For each of {studies} studies of {files} files, a quarter of them with a tumour",
        ["", "first scan", "scan again"],
        [
            [name, (first[name] - before[name]) / studies, (again[name] - first[name]) / studies]
            for name in first
        ],
    )
    print(f"\nDatabase connections: {own} for a worker, and {in_child} for each of its processes.")


if __name__ == "__main__":
    main()
