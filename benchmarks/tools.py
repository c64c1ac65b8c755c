"""What running a tool on one study costs besides the tool: its inputs, supervision, output and record.

The tool is `cp`, which leaves the current mask. One process runs the jobs, after one to warm up.

python -m benchmarks.tools [--studies N]
"""

import json
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from benchmarks.common import print_table, scratch, timed
from brainsieve.demo.archive import write_nifti
from brainsieve.demo.dicom import write_series
from brainsieve.demo.heads import make_head
from brainsieve.schema.selection import Selection
from brainsieve.service.tools.runs import fetch_run, request_run
from brainsieve.workers.runner import Runner
from brainsieve.workers.scheduler import Scheduler
from tests.scanning import create_site_service
from tests.servers import Site

_SEQUENCES = ("flair", "t1", "t1c", "t2")
# The shape of each series, and whether it is stored as DICOM.
_STUDIES = {
    "four DICOM series of 256 x 256 x 24": ([(24, 256, 256)] * 4, True),
    "the same, on four different grids": (
        [(24, 256, 256), (26, 224, 224), (30, 240, 240), (22, 320, 320)],
        True,
    ),
    "four NIfTI series of 240 x 240 x 155": ([(155, 240, 240)] * 4, False),
    "the same, on two different grids": ([(155, 240, 240), (150, 232, 232)] * 2, False),
}


def write_study(directory: Path, shapes: list[tuple[int, int, int]], is_dicom: bool) -> None:
    directory.mkdir(parents=True)
    for sequence, shape in zip(_SEQUENCES, shapes, strict=True):
        head, _ = make_head(0, sequence=sequence, tumor="glioma", shape=shape)
        if is_dicom:
            write_series(head, directory / sequence, study="1")
        else:
            write_nifti(
                replace(head, voxels=head.voxels.astype(np.int16)), directory / f"case_{sequence}.nii.gz"
            )


@click.command()
@click.option("--studies", "repeat_count", default=5, show_default=True)
def main(repeat_count: int) -> None:
    rows = []
    for title, (shapes, is_dicom) in _STUDIES.items():
        with scratch() as root, Site(root / "site") as site:
            write_study(root / "archive/case", shapes, is_dicom)
            site.run("scan", root / "archive")
            service, timings = create_site_service(site), []
            runner, scheduler = Runner(service, "benchmark"), Scheduler(service)
            for version in (*range(repeat_count + 1), repeat_count):  # the last run reuses its result
                (site.home / "tools.toml").write_text(
                    f'[copy]\ncommand = ["cp", "{{masks}}/CASE.nii.gz", "{{output}}"]\nversion = {version}\n'
                    f'sequences = {json.dumps(_SEQUENCES)}\nlabels = {{ 1 = "tumor" }}\n'
                )
                run_id = request_run(service, "copy", Selection(), use_mask=False, actor="benchmark")
                with timed() as timing:
                    (message,) = scheduler.schedule(processes=1)
                    runner.run(message.job_id, message.stage)
                scheduler.schedule(processes=1)  # finishes the run
                assert (run := fetch_run(service, run_id)).counts["done"] == 1, run
                timings.append((timing.wall, timing.cpu))
            rows.append((title, *np.median(timings[1:-1], axis=0).tolist(), timings[-1][1]))
    print_table("Overhead of a tool", ("Study", "Seconds", "CPU seconds", "CPU seconds if reused"), rows)


if __name__ == "__main__":
    main()
