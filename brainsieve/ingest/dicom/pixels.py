"""Decodes the Pixel Data of a stack, preserving the stored dtype unless rescaling requires float32."""

import struct
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np
from isal.isal_zlib import crc32
from pydicom import uid
from pydicom.pixels import get_decoder

from brainsieve.errors import Irrelevant, Unreadable
from brainsieve.imaging.volume import Array
from brainsieve.ingest import limits
from brainsieve.ingest.archives import GZIP_MAGIC
from brainsieve.ingest.dicom import codecs
from brainsieve.ingest.dicom.header import inflate
from brainsieve.ingest.dicom.instances import COLOR_IMAGE, TRUNCATED, Instance, PixelLayout, gunzip
from brainsieve.ingest.dicom.stacks import Stack
from brainsieve.ingest.files import File, Opener, append_file_names, map_files, translate_decode_errors
from brainsieve.ingest.records import group_by
from brainsieve.ingest.voxels import invert_intensities

_ITEM_TAG, _SEQUENCE_DELIMITER_TAG = b"\xfe\xff\x00\xe0", b"\xfe\xff\xdd\xe0"
_MAX_SAMPLE_DIFFERENCE = 2  # between the colour samples of a gray pixel after lossy compression
_LARGE_FILE_BYTES = 64 * limits.MIB


def read_voxels(
    stack: Stack, opener: Opener, copies: Mapping[str, list[File]]
) -> tuple[Array, Unreadable | None]:
    """Return the (slice, row, column) voxels of `stack` as MONOCHROME2, and the error if some are unreadable.

    An unreadable slice is replaced by the nearest readable one. `copies` maps each content key to its files.
    A positive RescaleSlope that all slices share is not applied, as MR intensities have no unit; any other
    rescaling is applied, and gives float32.
    """
    limits.check_shape(stack.shape)
    scalings = {(stack_slice.frame.slope, stack_slice.frame.intercept) for stack_slice in stack.slices}
    slope, intercept = next(iter(scalings))
    needs_rescaling = len(scalings) > 1 or slope < 0 or intercept != 0
    stored_dtype = np.result_type(*{_get_stored_dtype(stack_slice.layout) for stack_slice in stack.slices})
    if stack.slices[0].instance.file.size > _LARGE_FILE_BYTES:
        import psutil

        psutil.heap_trim()  # the file and its voxels are a worker's peak, and cannot reuse its freed heap
    voxels = np.empty(stack.shape, np.float32 if needs_rescaling else stored_dtype)

    errors: dict[int, Unreadable] = {}

    def try_decode_file(indices: list[int]) -> None:
        try:
            decode_file(indices)
        except Unreadable as error:
            errors.update(dict.fromkeys(indices, type(error)(str(error), error.code)))

    def decode_file(indices: list[int]) -> None:
        instance, layout = stack.slices[indices[0]].instance, stack.slices[indices[0]].layout
        slices_by_frame = group_by(indices, lambda index: stack.slices[index].frame.frame_index)
        content = read_content(instance, opener, copies[instance.content_key])
        for frame_index, stored in enumerate(decode_frames(content, instance.pixel_offset, layout)):
            frame = instance.frames[frame_index]
            pixels = _replace_padding(_to_grayscale(stored, layout), layout)
            for index in slices_by_frame.get(frame_index, ()):
                voxels[index] = pixels * frame.slope + frame.intercept if needs_rescaling else pixels

    by_file = group_by(range(len(stack.slices)), lambda index: stack.slices[index].instance.file)
    map_files(
        try_decode_file,
        (by_file[file] for file in sorted(by_file, key=lambda file: file.member_index)),
        remote=any(file.is_remote for file in by_file),
    )
    fault = None
    if errors:
        first, files = errors[min(errors)], [stack.slices[index].instance.file for index in sorted(errors)]
        fault = type(first)(append_file_names(str(first), files))
    if fault and len(errors) == len(voxels):
        raise fault
    readable_indices = np.setdiff1d(np.arange(len(voxels)), list(errors))
    for index in errors:
        voxels[index] = voxels[readable_indices[np.abs(readable_indices - index).argmin()]]
    monochrome1_flags = {stack_slice.layout.is_monochrome1 for stack_slice in stack.slices}
    if len(monochrome1_flags) > 1:
        raise Unreadable("the series mixes MONOCHROME1 and MONOCHROME2 images")
    return invert_intensities(voxels) if monochrome1_flags.pop() else voxels, fault


def read_content(instance: Instance, opener: Opener, copies: list[File]) -> bytes:
    """Return a file's bytes from the first of `copies` that matches `instance.checksums`."""

    def read_if_unchanged(file: File, stream: IO[bytes]) -> bytes | None:
        content = stream.read(file.size + 1)
        if content.startswith(GZIP_MAGIC):
            content = gunzip(content)
        view, offset = memoryview(content), instance.pixel_offset
        header_crc, pixel_crc = instance.checksums
        return (
            content if crc32(view[:offset]) == header_crc and pixel_crc in (0, crc32(view[offset:])) else None
        )

    return opener.read(copies, read_if_unchanged)


def decode_frames(content: bytes, offset: int, layout: PixelLayout) -> Iterator[Array]:
    """Yield each frame's stored values as (row, column) or, for colour, (row, column, sample).

    Raises `Unreadable` unless all frames are complete.
    """
    transfer_syntax = uid.UID(layout.transfer_syntax, validation_mode=0)
    if transfer_syntax in uid.UncompressedTransferSyntaxes:
        return _decode_native_frames(
            inflate(content) if transfer_syntax.is_deflated else content, offset, layout
        )
    if transfer_syntax == uid.RLELossless or codecs.is_available(transfer_syntax):
        return _decode_encapsulated_frames(_extract_fragments(content, offset), layout, transfer_syntax)
    name = transfer_syntax.name if transfer_syntax.keyword else "a private or damaged one"
    raise Unreadable(f"unsupported transfer syntax: {name}")


def _to_grayscale(pixels: Array, layout: PixelLayout) -> Array:
    """Return the first sample of a grayscale image. The others equal it in RGB, and are neutral in YCbCr."""
    if layout.samples_per_pixel == 1:
        return pixels
    first, others = pixels[..., :1].astype(np.int64), pixels[..., 1:].astype(np.int64)
    if (
        min(np.abs(others - gray).max() for gray in (first, 1 << layout.bits_stored - 1))
        > _MAX_SAMPLE_DIFFERENCE
    ):
        raise Irrelevant(COLOR_IMAGE)
    return pixels[..., 0]


def _replace_padding(pixels: Array, layout: PixelLayout) -> Array:
    """Return `pixels` with the values in the padding range replaced by the darkest value."""
    if not any(layout.padding):
        return pixels
    padded = (pixels >= layout.padding[0]) & (pixels <= layout.padding[-1])
    darkest = (
        pixels.max(where=~padded, initial=0)
        if layout.is_monochrome1
        else pixels.min(where=~padded, initial=0)
    )
    return np.where(padded, darkest, pixels)


def _get_stored_dtype(layout: PixelLayout) -> str:
    return f"{'i' if layout.is_signed else 'u'}{layout.bits_allocated // 8}"


def _decode_native_frames(content: bytes, offset: int, layout: PixelLayout) -> Iterator[Array]:
    dtype = np.dtype(
        (">" if layout.transfer_syntax == uid.ExplicitVRBigEndian else "<") + _get_stored_dtype(layout)
    )
    count = layout.frame_count * layout.rows * layout.columns * layout.samples_per_pixel
    if len(content) < offset + count * dtype.itemsize:
        raise Unreadable(TRUNCATED)
    unused_bits = layout.bits_allocated - layout.bits_stored  # these bits may hold an overlay
    frames: Array = np.frombuffer(content, dtype, count, offset)
    if layout.samples_per_pixel == 1:
        frames = frames.reshape(-1, layout.rows, layout.columns)
    elif layout.is_planar:
        frames = np.moveaxis(frames.reshape(-1, layout.samples_per_pixel, layout.rows, layout.columns), 1, -1)
    else:
        frames = frames.reshape(-1, layout.rows, layout.columns, layout.samples_per_pixel)
    for frame in frames:
        if not unused_bits:
            yield frame
        else:
            yield (
                frame << unused_bits >> unused_bits
                if layout.is_signed
                else frame & ((1 << layout.bits_stored) - 1)
            )


def _extract_fragments(content: bytes, offset: int) -> bytes:
    """Return the encapsulated Pixel Data items. Raises `Unreadable` if the sequence delimiter is missing."""
    end = offset
    while content.startswith(_ITEM_TAG, end) and end + 8 <= len(content):
        end += 8 + struct.unpack_from("<L", content, end + 4)[0]
    if not content.startswith(_SEQUENCE_DELIMITER_TAG, end):
        raise Unreadable(TRUNCATED)
    return content[offset:end]


def _decode_encapsulated_frames(
    fragments: bytes, layout: PixelLayout, transfer_syntax: uid.UID
) -> Iterator[Array]:
    with translate_decode_errors(f"the pixels, stored as {transfer_syntax.name}"):
        frames = get_decoder(transfer_syntax).iter_array(
            fragments,
            decoding_plugin=codecs.PLUGIN if codecs.is_available(transfer_syntax) else "pydicom",
            rows=layout.rows,
            columns=layout.columns,
            number_of_frames=layout.frame_count,
            samples_per_pixel=layout.samples_per_pixel,
            planar_configuration=0,  # a codestream has its own order
            bits_allocated=layout.bits_allocated,
            bits_stored=layout.bits_stored,
            pixel_representation=int(layout.is_signed),
            photometric_interpretation="MONOCHROME2" if layout.samples_per_pixel == 1 else "RGB",
            raw=True,  # the codec has converted the colours already
        )
        for _ in range(layout.frame_count):
            yield next(frames)[0]
