"""The lesion that another threshold would flag: that of the series with the highest log odds.

Most studies have no tumour, so their candidate is only measured, and stored as a compact `CandidateImage`.
Its mask file, previews and snapshot are derived from that when a threshold flags it.
"""

import io
import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import nibabel
import numpy as np
from isal import igzip

from brainsieve.anatomy.lesions import measure_lesions
from brainsieve.imaging.measuring import compute_volume_ml
from brainsieve.imaging.score_maps import ScoreMap
from brainsieve.imaging.volume import Array, Mask, Volume, scale_to_uint8
from brainsieve.ingest import encode_mask
from brainsieve.ingest.volumes.grid import NiftiVolume
from brainsieve.pipeline import embeddings, preview
from brainsieve.pipeline.fusion import FusedSegmentation
from brainsieve.pipeline.measurement import compute_placement, find_key_slice, measure_study
from brainsieve.pipeline.preprocessing import PreprocessedSeries
from brainsieve.pipeline.records import MeasuredSegmentation
from brainsieve.pipeline.series_segmentation import SeriesSegmentation
from brainsieve.pipeline.snapshots import Snapshot, downsample_image
from brainsieve.schema.findings import SNAPSHOT_FILE, SequenceName, Series
from brainsieve.schema.scores import SLICE_EMBEDDINGS_FILE, Matrix, Measurements
from brainsieve.schema.sizes import TOGETHER

_VOLUME_SIZE_PX, _SINGLE_SLICE_SIZE_PX = 160, 256  # across the head
_JPEG_QUALITY = 70
_SECTION_LENGTHS = struct.Struct("<4Q")  # of the geometry, the head, the mask and the embeddings
_JPEG_COLUMN_COUNT = 4  # of slices side by side, since a JPEG has at most 65,500 rows


@dataclass(frozen=True)
class CandidateGeometry:
    """The grids of a candidate's series. Shapes are (slice, row, column).

    `source_affine`, `repaired_affine`: from the indices of `source_shape` to RAS mm, as the file states it
        and as preprocessing repaired it. None for a 2D image.
    `nifti_header`: that of a NIfTI source, in hex and without its text fields.
    `to_millimetres`: from the upright volume's indices to the millimetres that `to_atlas` maps to MNI space.
    `head_affine`: from the indices of the head image to those of the upright volume.
    `slices`: the upright volume's index of each slice of the head image. One of them is `key_slice`.
    `mask_slices`: the indices of the slices that the mask marks.
    """

    sequence: SequenceName
    source_shape: Sequence[int]
    source_affine: Matrix | None
    repaired_affine: Matrix | None
    nifti_header: str | None
    oriented: bool
    measured: bool
    to_millimetres: Matrix
    to_atlas: Matrix | None
    head_affine: Matrix
    slices: list[int]
    key_slice: int
    mask_slices: list[int]


@dataclass(frozen=True, eq=False)
class CandidateImage:
    """All that the artifacts of a flagged candidate need of its series.

    `head`: uint8, (slice, size, size). `mask_bits`: the planes `geometry.mask_slices` of the upright mask,
    packed into bits. `slice_embeddings`: the content of `SLICE_EMBEDDINGS_FILE`, if it has any.
    """

    geometry: CandidateGeometry
    head: Array
    mask_bits: bytes
    slice_embeddings: bytes

    def to_bytes(self) -> bytes:
        count, size, _ = self.head.shape
        column_count = min(count, _JPEG_COLUMN_COUNT)
        padded = np.pad(self.head, ((0, -count % column_count), (0, 0), (0, 0)))
        mosaic = padded.reshape(-1, column_count, size, size).swapaxes(1, 2).reshape(-1, column_count * size)
        jpeg = cv2.imencode(".jpg", mosaic, (cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY))[1].tobytes()
        sections = (json.dumps(vars(self.geometry)).encode(), jpeg, self.mask_bits, self.slice_embeddings)
        lengths = _SECTION_LENGTHS.pack(*map(len, sections))
        return bytes(igzip.compress(b"".join((lengths, *sections)), 1, mtime=0))

    @classmethod
    def from_bytes(cls, content: bytes) -> CandidateImage:
        """Raises `EOFError`, `BadGzipFile` or `IsalError` if `content` is empty or damaged."""
        stream = io.BytesIO(igzip.decompress(content))
        if not (lengths := stream.read(_SECTION_LENGTHS.size)):
            raise EOFError("`content` is empty")
        text, jpeg, mask_bits, slice_embeddings = map(stream.read, _SECTION_LENGTHS.unpack(lengths))
        geometry = CandidateGeometry(**json.loads(text))
        mosaic = np.asarray(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE))
        count = len(geometry.slices)
        column_count = min(count, _JPEG_COLUMN_COUNT)
        size = mosaic.shape[1] // column_count
        head = mosaic.reshape(-1, size, column_count, size).swapaxes(1, 2).reshape(-1, size, size)[:count]
        return cls(geometry, head, mask_bits, slice_embeddings)

    def render_files(self) -> tuple[str, dict[str, bytes]]:
        """Return the name of the mask file, and the content of every artifact by name."""
        suffix, mask_content = encode_mask(self._build_source(), self._repaired.restore(self._mask))
        files = {f"mask{suffix}": mask_content, SNAPSHOT_FILE: self.build_snapshot().to_bytes()}
        files |= {SLICE_EMBEDDINGS_FILE: self.slice_embeddings} if self.slice_embeddings else {}
        return f"mask{suffix}", files | self._render_previews()

    def build_snapshot(self) -> Snapshot:
        geometry, affine = self.geometry, np.array(self.geometry.to_millimetres)
        head = downsample_image(ScoreMap(self.head, affine @ geometry.head_affine))
        tumor = ScoreMap.from_mask(self._mask).apply_transform(affine)
        whole: dict[str, ScoreMap] = {geometry.sequence: tumor, TOGETHER: tumor}
        return Snapshot({geometry.sequence: head}, whole, {}, {"0": tumor}, _to_array(geometry.to_atlas))

    @cached_property
    def _repaired(self) -> Volume:
        geometry = self.geometry
        voxels = np.broadcast_to(np.uint8(0), geometry.source_shape)
        affine = _to_array(geometry.repaired_affine)
        return Volume(voxels, affine, Series(), oriented=geometry.oriented, measured=geometry.measured)

    @cached_property
    def _mask(self) -> Mask:
        mask = np.zeros(self._repaired.upright().voxels.shape, bool)
        bits = np.unpackbits(np.frombuffer(self.mask_bits, np.uint8))
        indices = self.geometry.mask_slices
        mask[indices] = bits[: len(indices) * mask[0].size].reshape(-1, *mask.shape[1:])
        return mask

    def _build_source(self) -> Volume:
        voxels, affine = self._repaired.voxels, _to_array(self.geometry.source_affine)
        if self.geometry.nifti_header is None:
            return Volume(voxels, affine, Series())
        block = bytes.fromhex(self.geometry.nifti_header)
        is_nifti2 = len(block) == nibabel.Nifti2Header.sizeof_hdr
        header = (nibabel.Nifti2Header if is_nifti2 else nibabel.Nifti1Header)(block, check=False)
        return NiftiVolume(voxels, affine, Series(), header=header)

    def _render_previews(self) -> dict[str, bytes]:
        geometry, upright = self.geometry, self._repaired.upright()
        head_to_pixel = np.array(geometry.head_affine)[[2, 1]][:, [2, 1, 3]]
        mask = np.zeros(self.head.shape, bool)
        for index in np.flatnonzero(np.isin(geometry.slices, geometry.mask_slices)):
            plane, flags = self._mask[geometry.slices[index]] * np.uint8(255), cv2.WARP_INVERSE_MAP
            resampled = cv2.warpAffine(plane, head_to_pixel, mask.shape[1:], flags=flags | cv2.INTER_LINEAR)
            mask[index] = resampled >= max(1, min(128, resampled.max()))
        affine = None if upright.affine is None else upright.affine @ geometry.head_affine
        return preview.render_previews(
            replace(upright, voxels=self.head, affine=affine),
            mask,
            geometry.slices.index(geometry.key_slice),
            (geometry.slices, len(self._mask)),
        )


@dataclass(frozen=True, eq=False)
class CandidateSeries:
    """A series with its candidate as `segmentation.outline`. `series` has no voxels.

    `mask` (bool) is on the upright grid, and `key_image` (uint8) is its slice `key_slice`. `head` has the
    slices `head_slices`, of which the one nearest to `key_slice` is replaced by that.
    """

    series: PreprocessedSeries
    segmentation: SeriesSegmentation
    mask: Mask
    key_slice: int
    key_image: Array
    head: ScoreMap
    head_slices: list[int]

    @property
    def log_odds(self) -> float:
        return self.segmentation.outline.log_odds

    @classmethod
    def from_series(
        cls, series: PreprocessedSeries, segmentation: SeriesSegmentation
    ) -> CandidateSeries | None:
        """Returns None if the mask of `segmentation.candidate` is empty."""
        crop, outline = series.crop, segmentation.candidate
        assert outline is not None
        mask = outline.tumor.to_mask(segmentation.view.shape)
        if (key_slice := find_key_slice(mask)) is None:
            return None
        if len(mask) == 1:
            head = crop.sample_volume(_SINGLE_SLICE_SIZE_PX)
        else:
            head = segmentation.outline.image or crop.sample_volume(_VOLUME_SIZE_PX)
        slices = crop.select_slices()
        if key_slice not in slices:
            nearest, head = np.abs(slices - key_slice).argmin(), replace(head, values=head.values.copy())
            slices[nearest], head.values[nearest] = key_slice, crop.images([key_slice], head.values.shape[1])
        without_voxels = replace(
            series,
            source=_drop_voxels(series.source),
            volume=_drop_voxels(series.volume),
            crop=replace(crop, volume=_drop_voxels(crop.volume)),
        )
        # Without `tissues` and `image`, nothing derives parts from the outline, or removes fluid from it.
        flagged = replace(segmentation, outline=replace(outline, tissues={}, image=None))
        key_image = scale_to_uint8(crop.volume.voxels[key_slice])
        return cls(without_voxels, flagged, mask, key_slice, key_image, head, slices.tolist())

    def measure(
        self, segmentations: Sequence[SeriesSegmentation], fused: Measurements, notes: Sequence[str]
    ) -> tuple[MeasuredSegmentation, CandidateImage, list[SeriesSegmentation]]:
        """Also returns `segmentations` with this series first. `fused` are their measurements."""
        own = next(other for other in segmentations if other.coverage is self.segmentation.coverage)
        first = replace(self.segmentation, view=own.view)  # which registration may have changed
        ordered = [first, *(other for other in segmentations if other is not own)]
        lesions = measure_lesions(self.mask, first.geometry)
        mask_slices = np.flatnonzero(self.mask.any(axis=(1, 2)))
        planes = self.mask[mask_slices]
        volume_ml = compute_volume_ml(int(np.count_nonzero(planes)), self.mask.shape, first.geometry.affine)
        alone = FusedSegmentation(self.mask, None, lesions, [first], volume_ml)
        measurements = replace(
            measure_study(alone, [first], self.series, notes, fused.caution),
            other_findings=fused.other_findings,
            series=[segmentation.series for segmentation in ordered],
            sequences=fused.sequences,
            unreadable_series_count=fused.unreadable_series_count,
        )
        measured = MeasuredSegmentation(
            key_image=self.key_image,
            key_mask=self.mask[self.key_slice],
            evidence=[first.outline.evidence],
            measurements=measurements,
            placement=compute_placement(ordered, measurements, is_fused=False),
            embeddings=embeddings.select_main_embeddings([first]),
            lesion_embeddings=embeddings.list_lesion_embeddings(lesions, ordered),
        )
        image = CandidateImage(
            self._build_geometry(first, mask_slices.tolist()),
            self.head.values,
            np.packbits(planes).tobytes(),
            embeddings.encode_slice_embeddings(first.outline.slice_embeddings),
        )
        return measured, image, ordered

    def _build_geometry(self, segmentation: SeriesSegmentation, mask_slices: list[int]) -> CandidateGeometry:
        source, repaired, pose = self.series.source, self.series.volume, segmentation.view.space.pose
        return CandidateGeometry(
            sequence=segmentation.series.sequence,
            source_shape=source.voxels.shape,
            source_affine=_to_matrix(source.affine),
            repaired_affine=_to_matrix(repaired.affine),
            nifti_header=_encode_header(source) if isinstance(source, NiftiVolume) else None,
            oriented=bool(repaired.oriented),
            measured=bool(repaired.measured),
            to_millimetres=segmentation.view.affine.tolist(),
            to_atlas=_to_matrix(pose.to_atlas if pose else None),
            head_affine=self.head.affine.tolist(),
            slices=self.head_slices,
            key_slice=self.key_slice,
            mask_slices=mask_slices,
        )


def _drop_voxels(volume: Volume) -> Volume:
    return replace(volume, voxels=np.broadcast_to(np.uint8(0), volume.voxels.shape))


def _encode_header(source: NiftiVolume) -> str:
    """The text fields may hold patient data."""
    header = type(source.header)(source.header.binaryblock, check=False)
    for name, value in header.items():
        if value.dtype.kind == "S" and name != "magic":
            header[name] = b""
    return str(header.binaryblock.hex())


def _to_matrix(affine: Array | None) -> Matrix | None:
    return None if affine is None else affine.tolist()


def _to_array(matrix: Matrix | None) -> Array | None:
    return None if matrix is None else np.array(matrix)
