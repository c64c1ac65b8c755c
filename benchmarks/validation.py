"""Time of `brainsieve validate`, with its report, on a simulated archive in SQLite.

    python -m benchmarks.validation [--studies N]

A registry lists half of the tumours. The flagged studies and a sample of 2,000 cleared ones have verdicts.
"""

import argparse
import json
import resource
import time

import numpy as np
from sqlalchemy import select

from benchmarks.common import scratch
from brainsieve.db.queries.precision import draw_sample
from brainsieve.db.tables import samples
from tests.scanning import create_site_service
from tests.servers import Site
from tests.simulated_archives import simulate_archive, store_archive, store_diagnoses, store_verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=100_000)
    archive = simulate_archive(np.random.default_rng(0), parser.parse_args().studies)
    with scratch() as directory, Site(directory) as site:
        engine = create_site_service(site).engine
        store_archive(engine, archive)
        store_diagnoses(engine, archive, archive.has_tumor & (archive.patients % 2 == 0))
        is_reviewed = archive.is_flagged
        with engine.begin() as connection:
            draw_sample(connection, 2000, None, "benchmark")
            is_reviewed[np.array(connection.scalars(select(samples.c.study_id)).all()) - 1] = True
        store_verdicts(engine, archive, is_reviewed)
        start_time = time.perf_counter()
        validation = json.loads(site.run("validate", "--json", "--report", directory / "report.html").stdout)
        elapsed_seconds, usage = (
            time.perf_counter() - start_time,
            resource.getrusage(resource.RUSAGE_CHILDREN),
        )
    print(f"{elapsed_seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} CPU s")
    for name, is_correct in (
        ("sensitivity", archive.is_flagged[archive.has_tumor]),
        ("specificity", ~archive.is_flagged[~archive.has_tumor]),
    ):
        low, high = validation[f"{name}_interval"]
        print(f"{name} {validation[name]:.3f} ({low:.3f} to {high:.3f}), true {is_correct.mean():.3f}")


if __name__ == "__main__":
    main()
