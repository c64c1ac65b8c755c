"""Reads what a tool left in its output directory, at a cost that the size of its input bounds."""

import json
import math
import os
import stat
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import IO

import numpy as np
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

from brainsieve.errors import InputError
from brainsieve.imaging.measuring import compute_volume_ml
from brainsieve.imaging.volume import Array, Volume, transform_points
from brainsieve.ingest.volumes import nifti
from brainsieve.ingest.volumes.grid import HEADER_READ_BYTES, Grid
from brainsieve.schema.tools import ToolReasonCode
from brainsieve.service.tools.config import MAX_LABEL, classify_labels
from brainsieve.service.tools.errors import ToolFailure
from brainsieve.service.tools.inputs import CASE_NAME

MAX_MEASUREMENTS = 1000
_MASK_FILE, _JSON_FILE = f"{CASE_NAME}.nii.gz", f"{CASE_NAME}.json"
_MAX_JSON_BYTES = 1 << 20
_MAX_NAME_LENGTH = 200
_MAX_NOTES = 20
_MAX_BYTES_PER_VOXEL = 9  # float64, with the overhead of gzip
_GRID_TOLERANCE_VOXELS = 0.1  # for rounding in headers
_LABEL_TOLERANCE = 0.01  # nibabel scales floating-point labels when it saves them under an integer header


@dataclass(frozen=True, eq=False)
class ToolOutput:
    """`labels` is uint8 or uint16, shaped like the reference series' voxels. `notes` name ignored values."""

    labels: Array | None
    measurements: dict[str, float]
    notes: list[str]


def read_output(
    directory: Path, reference: Volume, label_names: Mapping[str, str], *, has_scale: bool
) -> ToolOutput:
    """Read the mask and the JSON file. Without `has_scale`, no volume is measured. Raises `ToolFailure`."""
    labels, measurements, notes = None, dict[str, float](), list[str]()
    max_mask_bytes = _MAX_BYTES_PER_VOXEL * reference.voxels.size + _MAX_JSON_BYTES
    if mask_file := _open_file(directory / _MASK_FILE, max_mask_bytes):
        with mask_file:
            labels = _read_labels(mask_file, reference)
        measurements = _measure_labels(labels, reference.affine if has_scale else None, label_names)
    if json_file := _open_file(directory / _JSON_FILE, _MAX_JSON_BYTES):
        with json_file:
            numbers, notes = parse_numbers(json_file.read())
        measurements |= numbers
    elif labels is None:
        message = f"the tool left neither {_MASK_FILE} nor {_JSON_FILE} in its output directory"
        raise ToolFailure(ToolReasonCode.NO_OUTPUT, message)
    if len(measurements) > MAX_MEASUREMENTS:
        raise _build_error(
            f"the tool gave {len(measurements):,} numbers and labels; the limit is {MAX_MEASUREMENTS:,}"
        )
    return ToolOutput(labels, measurements, notes)


def parse_numbers(content: bytes) -> tuple[dict[str, float], list[str]]:
    """Return the finite numbers of a JSON object by their dotted paths, and notes on its other values."""
    try:
        document = json.loads(content, parse_int=float)
    except (ValueError, RecursionError) as error:
        detail = f": {error}" if isinstance(error, json.JSONDecodeError) else ""
        raise _build_error(f"{_JSON_FILE} is not valid JSON{detail}") from error
    if not isinstance(document, dict):
        raise _build_error(f"{_JSON_FILE} must hold a JSON object")
    numbers, notes = dict[str, float](), []
    for name, value in _iterate_leaves(document, ""):
        if not 0 < len(name) <= _MAX_NAME_LENGTH or not name.isprintable():
            notes.append(
                f"ignored {name[:40]!a}: a name must be 1 to {_MAX_NAME_LENGTH} printable characters"
            )
        elif not isinstance(value, float) or not math.isfinite(value):
            notes.append(f"ignored {name!r}: its value is not a finite number")
        elif numbers.setdefault(name, value) != value:
            raise _build_error(f"{_JSON_FILE} has two values for {name!r}")
    return numbers, notes[:_MAX_NOTES]


def _iterate_leaves(container: dict[str, object] | list[object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        name = f"{prefix}{key}"
        if isinstance(value, dict | list) and len(name) < _MAX_NAME_LENGTH:  # this also bounds the depth
            yield from _iterate_leaves(value, f"{name}.")
        else:
            yield name, value


def _open_file(path: Path, max_bytes: int) -> IO[bytes] | None:
    """Return the open file, or None if it is absent. No process of the tool is left to replace it."""
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    if path.parent.is_symlink() or not stat.S_ISREG(status.st_mode):
        raise _build_error(f"{path.name} must be a regular file, not a symbolic link, pipe or directory")
    if status.st_size > max_bytes:
        raise _build_error(f"{path.name} has {status.st_size:,} bytes; the limit is {max_bytes:,}")
    return path.open("rb")


def _read_labels(file: IO[bytes], reference: Volume) -> Array:
    try:
        grid = nifti.read_grid(file.read(HEADER_READ_BYTES))
        orientation = _match_grid(grid, reference)
        file.seek(0)
        values = grid.read_channel(grid, file, 0)
    except InputError as error:
        raise _build_error(f"{_MASK_FILE} cannot be read as NIfTI: {error}") from error
    slope, intercept = np.nan_to_num([grid.nifti_header[name] for name in ("scl_slope", "scl_inter")])
    if slope > 0 and slope != 1 and not intercept:  # `read_channel` applies every other scaling
        values = values * np.float32(slope)
    is_integral = True
    if values.dtype.kind == "f":
        rounded = np.rint(values)
        with np.errstate(invalid="ignore"):
            values, is_integral = rounded, bool(np.abs(values - rounded).max() <= _LABEL_TOLERANCE)
    if not is_integral or values.min() < 0 or (max_label := values.max()) > MAX_LABEL:
        raise _build_error(f"{_MASK_FILE} must hold whole numbers from 0 to {MAX_LABEL}")
    return np.ascontiguousarray(
        apply_orientation(values, orientation), np.uint16 if max_label > 255 else np.uint8
    )


def _match_grid(grid: Grid, reference: Volume) -> Array:
    """Return the axis permutation and flips that map `grid` to that of `reference`. Raises `ToolFailure`."""
    assert reference.affine is not None
    shape, to_reference = reference.voxels.shape, np.linalg.solve(reference.affine, grid.affine)
    orientation = io_orientation(to_reference)
    if grid.channels > 1 or tuple(np.take(grid.shape, np.argsort(orientation[:, 0]))) != shape:
        sizes = (" x ".join(map(str, sizes)) for sizes in (grid.nifti_header.get_data_shape(), shape[::-1]))
        message = "the mask is on the wrong grid: it has {} voxels, and the input {}".format(*sizes)
        raise ToolFailure(ToolReasonCode.WRONG_GRID, message)
    corners = np.array(list(product(*((0, size - 1) for size in shape))), float)
    mapped_corners = transform_points(corners, to_reference @ inv_ornt_aff(orientation, grid.shape))
    if (offset := np.abs(mapped_corners - corners).max()) > _GRID_TOLERANCE_VOXELS:
        message = f"the mask is on the wrong grid: its affine differs from the input's by {offset:.1f} voxels"
        raise ToolFailure(ToolReasonCode.WRONG_GRID, message)
    return orientation


def _measure_labels(labels: Array, affine: Array | None, label_names: Mapping[str, str]) -> dict[str, float]:
    """Return the volume of each declared or present label, and of the tumour; voxels without a scale."""
    counts = Counter(dict(enumerate(np.bincount(labels[labels > 0]).tolist())))
    named_counts = Counter[str]()
    for label in sorted({*+counts, *map(int, label_names)}):
        named_counts[label_names.get(str(label), f"label_{label}")] += counts[label]
    if tumor_labels := classify_labels(label_names):
        named_counts["tumor"] = sum(counts[label] for label in tumor_labels)
    voxel_ml = compute_volume_ml(1, labels.shape, affine)
    suffix = "voxels" if voxel_ml is None else "volume_ml"
    return {f"{name}_{suffix}": count * (voxel_ml or 1.0) for name, count in named_counts.items()}


def _build_error(message: str) -> ToolFailure:
    return ToolFailure(ToolReasonCode.INVALID_OUTPUT, message)
