"""Writes a study's series and mask for a tool: on one grid, in NIfTI files without any identifier."""

import struct
from pathlib import Path

import nibabel
import numpy as np
from isal import isal_zlib

from brainsieve.db.queries.views import StudyView
from brainsieve.db.record import analyses
from brainsieve.imaging.volume import Array, Volume
from brainsieve.schema.findings import SEQUENCE_DISPLAY_NAMES, Series
from brainsieve.schema.records import Status
from brainsieve.schema.tools import ToolReasonCode
from brainsieve.service.context import Service
from brainsieve.service.exports.cohorts.members import CohortImage, load_series, prepare_study
from brainsieve.service.exports.cohorts.nnunet import resample_image
from brainsieve.service.exports.omissions import Excluded
from brainsieve.service.inputs import load_analysis_parts, load_stored_masks, open_study
from brainsieve.service.tools.config import Declaration
from brainsieve.service.tools.errors import ToolFailure

CASE_NAME = "CASE"

_GZIP_HEADER = bytes.fromhex("1f8b08000000000000ff")
_MAX_BLOCK_BYTES = 0xFFFF


def select_series(view: StudyView, declaration: Declaration) -> list[int]:
    """Return the index in the result's `series` of each channel. Raises `ToolFailure` to skip the study."""
    if view.row.status != Status.DONE:
        raise ToolFailure(ToolReasonCode.NO_RESULT, f"the study has no result: it is {view.row.status}")
    sequences = [series["sequence"] for series in view.row.series]
    if missing := [SEQUENCE_DISPLAY_NAMES[name] for name in declaration.sequences if name not in sequences]:
        raise ToolFailure(ToolReasonCode.MISSING_SEQUENCE, f"the study has no {' or '.join(missing)}")
    return [sequences.index(name) for name in declaration.sequences] or [0]


def write_inputs(service: Service, view: StudyView, declaration: Declaration, root: Path) -> Volume:
    """Fill `input` and `masks` under `root`, and return the reference series, whose grid they have."""
    try:
        reference, *channels = _load_images(service, view, declaration)
    except Excluded as error:
        raise ToolFailure(ToolReasonCode.UNSUPPORTED_INPUT, str(error)) from error

    def write_file(name: str, voxels: Array) -> None:
        assert reference.volume.affine is not None
        _write_nifti(root / name, voxels, reference.volume.affine)

    for index, image in enumerate(channels):
        write_file(f"input/{CASE_NAME}_{index:04}.nii.gz", resample_image(image, reference))
    if declaration.reads_masks:
        mask, _ = load_stored_masks(service, view, reference.volume)
        mask = np.zeros(reference.volume.voxels.shape, bool) if mask is None else mask
        write_file(f"masks/{CASE_NAME}.nii.gz", mask.view(np.uint8))
    return reference.volume


def _write_nifti(path: Path, voxels: Array, affine: Array) -> None:
    """Write `voxels` (slice, row, column) with a new header, whose qform and sform agree for every reader.

    The gzip stream has only stored blocks (RFC 1951, section 3.2.4): compressing a temporary file would
    double the overhead of a study, and even zlib's level 0 takes as long.
    """
    is_supported_dtype = voxels.dtype in (np.uint8, np.int16, np.uint16)
    values = np.ascontiguousarray(voxels, None if is_supported_dtype else np.float32)
    header = nibabel.Nifti1Header()
    header.set_data_shape(values.shape[::-1])
    header.set_data_dtype(values.dtype)
    header.set_qform(affine[:, [2, 1, 0, 3]], "scanner")
    header.set_sform(affine[:, [2, 1, 0, 3]], "scanner")
    header.set_xyzt_units("mm")
    header.set_data_offset(header.single_vox_offset)
    sections = header.binaryblock.ljust(header.single_vox_offset, b"\0"), values.data.cast("B")
    checksum = 0
    with path.open("wb", buffering=1 << 20) as file:
        file.write(_GZIP_HEADER)
        for section in sections:
            for start in range(0, len(section), _MAX_BLOCK_BYTES):
                block = section[start : start + _MAX_BLOCK_BYTES]
                file.writelines((struct.pack("<BHH", False, len(block), len(block) ^ 0xFFFF), block))
                checksum = isal_zlib.crc32(block, checksum)
        file.write(struct.pack("<BHHII", True, 0, 0xFFFF, checksum, sum(map(len, sections)) % 2**32))


def _load_images(service: Service, view: StudyView, declaration: Declaration) -> list[CohortImage]:
    """Return the reference series, and then the channels. Raises `Excluded`."""
    indices = [0, *select_series(view, declaration)]
    with service.engine.connect() as connection:
        placement = analyses.get_placement(connection, view.row.analysis_id)
    is_aligned = placement and not any(placement["to_first"][index] for index in indices)
    if declaration.deface or not (is_aligned or set(indices) == {0}):
        study = prepare_study(service, view, *load_series(service, view), anonymise=declaration.deface)
        images = {image.volume.series: image for image in study.images}
        channels = [images.get(Series(**view.row.series[index])) for index in indices]
        if None in channels:
            raise Excluded("; ".join(study.left_out) or "one of its series has no geometry")
        return list(filter(None, channels))
    # The analysis found that the headers align these series, so the head need not be located again.
    loaded_images = {}
    with open_study(service, load_analysis_parts(service, view.row.analysis_id)) as source:
        for index in dict.fromkeys(indices):
            if (volume := source.load(Series(**view.row.series[index]))).affine is None:
                raise Excluded("it is a picture, which has no geometry")
            loaded_images[index] = CohortImage(volume, volume.affine, None, np.eye(4))
    return [loaded_images[index] for index in indices]
