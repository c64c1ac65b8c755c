"""Scanning 190-file studies on all cores, against only reading them on one; then scanning them again.

python -m benchmarks.throughput [--studies N] [--series FOLDER]
"""

from pathlib import Path

import click
import pydicom
from pydicom.misc import is_dicom

from benchmarks.common import TYPICAL, build_archive, print_table, scan_all, scratch, timed
from tests.servers import Site


def copy_series(series: Path, archive: Path, studies: int) -> None:
    """Copy a real series under new study UIDs of the same length."""
    files = [path for path in series.rglob("*") if path.is_file() and is_dicom(path)]
    uid = pydicom.dcmread(files[0]).StudyInstanceUID.encode()
    for number in range(studies):
        (archive / str(number)).mkdir(parents=True)
        for index, file in enumerate(files):
            content = file.read_bytes().replace(uid, uid[:-7] + b"9%06d" % number)
            (archive / f"{number}/{index}.dcm").write_bytes(content)


@click.command()
@click.option("--studies", default=60)
@click.option("--series", type=Path, help="Copy this DICOM series instead of a synthetic one.")
def main(studies: int, series: Path | None) -> None:
    with scratch() as folder, Site(folder / "site") as site:
        archive = folder / "archive"
        if series is None:
            build_archive(archive, studies, TYPICAL)
        else:
            copy_series(series, archive, studies)
        files = list(archive.rglob("*.dcm"))
        with timed() as parsing:
            for file in files:
                pydicom.dcmread(file)
        with timed() as reading:
            for file in files:
                _ = pydicom.dcmread(file).pixel_array
        with timed() as first:
            scan_all(site, archive, studies)
        with timed() as again:
            scan_all(site, archive, studies)

    timings = {
        "pydicom dcmread, one core": parsing,
        "pydicom dcmread and pixel_array, one core": reading,
        "brainsieve scan": first,
        "brainsieve scan, again": again,
    }
    print_table(
        f"{studies} studies of {len(files) // studies} files, in the page cache; start-up included",
        ["", "seconds", "CPU s a study", "time / reading pixels", "first scan / time"],
        [
            [name, timing.wall, timing.cpu / studies, timing.wall / reading.wall, first.wall / timing.wall]
            for name, timing in timings.items()
        ],
    )


if __name__ == "__main__":
    main()
