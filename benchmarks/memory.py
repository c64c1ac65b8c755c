"""Peak memory: of a worker on a 512 x 512 x 300 series, and of every process as the archive grows tenfold.

It reads Linux's own high-water marks, so no peak is missed between samples.

python -m benchmarks.memory [--studies N]
"""

import re
import time
from pathlib import Path

import click

from benchmarks.common import Cluster, build_archive, print_table, running_cluster, scan_all, scratch

LARGE = (300, 512, 512)
TINY = (12, 96, 96)


def peak_mb(pid: int) -> float:
    """0 for a process that has ended."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0.0


def peaks(cluster: Cluster, archive: Path) -> list[float]:
    """Scan, and return the peaks of the command, a worker, a worker's child and Redis."""
    scan, command = cluster.site.start("scan", archive, "--json"), 0.0
    while scan.running:
        command = max(command, peak_mb(scan.pid))
        time.sleep(0.05)
    if scan.wait():
        raise RuntimeError(scan.output)
    return [
        command,
        max(peak_mb(worker.pid) for worker in cluster.workers),
        max(peak_mb(child.pid) for worker in cluster.workers for child in worker.children()),
        cluster.redis.client().info()["used_memory_peak"] / 1e6,
    ]


@click.command()
@click.option("--studies", default=200, help="In the larger archive.")
def main(studies: int) -> None:
    rows = []
    with scratch() as folder:
        with running_cluster(folder / "growing", 2) as cluster:
            for first, count in ((0, studies // 10), (studies, studies)):
                build_archive(folder / str(count), count, TINY, first=first)
                rows.append([f"{count} small studies", *peaks(cluster, folder / str(count))])
        with running_cluster(folder / "large", 1) as cluster:
            for first, (name, enhanced) in enumerate({"300 files": False, "one enhanced file": True}.items()):
                build_archive(folder / name, 1, LARGE, first=first, tumor_every=1, enhanced=enhanced)
                rows.append([f"512 x 512 x 300, {name}", *peaks(cluster, folder / name)])
                scan_all(cluster.site, folder / name, 1)
    print_table("Peak memory so far, MB", ["", "scan", "worker", "worker's child", "Redis"], rows)


if __name__ == "__main__":
    main()
