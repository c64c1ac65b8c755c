"""A small network that classifies a slice and predicts the atlas coordinates of each of its cells."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from brainsieve.imaging.volume import Array, Mask
from brainsieve.models import load_shipped_model
from brainsieve.models.inference import Graph, sigmoid, softmax
from brainsieve.schema.findings import SequenceName

INPUT_SIZE_PX = 128  # side length of the input
OUTPUT_SIZE_CELLS = 16  # side length of the output grid
IMAGE_KINDS = ("brain", "ct", "other")
SEQUENCES: tuple[SequenceName, ...] = ("t1", "t1c", "t2", "flair")


@dataclass(frozen=True, eq=False)
class Cells:
    """The output cells that the network classified as brain. Axis 0 of each array is the cell.

    `voxels`: float, (count, 3). The cell centre's (slice, row, column) in the volume.
    `points_mni`: float32, (count, 3). Predicted MNI (|x|, y, z) in mm; |x| is the distance from the midline.
    `errors`: float, (count, 3). Expected error of each coordinate, in mm.
    `mean_intensities`: float, (count,). On the crop's 0-255 scale.
    `images`: int, (count,). Index of the input image that contains the cell.
    """

    voxels: Array
    points_mni: Array
    errors: Array
    mean_intensities: Array
    images: Array


@dataclass(frozen=True, eq=False)
class Anatomy:
    """The network's predictions for slices sampled across one volume.

    `kinds`: shape (slice, kind). Probabilities of `IMAGE_KINDS`.
    `sequences`: shape (sequence,). The whole volume's probabilities of `SEQUENCES`.
    `brain_fraction`: the fraction of tissue cells that are brain.
    `intensity_ratios`: the 1st and 99th percentile inside the brain, over its median. Fluid sets one of them.
        The third is the smaller of median over first quartile, and third quartile over median.
    `is_slab`: the volume is too thin to reslice in other planes.
    """

    kinds: Array
    sequences: Array
    cells: Cells
    brain_fraction: float
    intensity_ratios: tuple[float, float, float]
    is_slab: bool = True

    @property
    def is_stack(self) -> bool:
        return len(self.kinds) > 2


def predict_anatomy(images: Array, image_to_voxel: Array) -> Anatomy:
    """Run the network on `images`: 0-255 crops, shape (count, `INPUT_SIZE_PX`, `INPUT_SIZE_PX`).

    `image_to_voxel`: shape (count, 4, 4), each image's (0, row, column) to the volume's voxel indices.
    """
    kinds, sequences, maps = load_anatomy_graph("locator")(images)
    kinds, maps, cell_size_px = softmax(kinds), np.moveaxis(maps, 1, -1), INPUT_SIZE_PX // OUTPUT_SIZE_CELLS
    cell_pixels = images.reshape(-1, OUTPUT_SIZE_CELLS, cell_size_px, OUTPUT_SIZE_CELLS, cell_size_px)
    mean_intensities = cell_pixels.mean(axis=(2, 4))
    brain_probability = sigmoid(maps[..., 4]) * kinds[:, :1, None]
    image_indices, *cell_indices = np.nonzero(is_brain := brain_probability > 0.5)
    centres = np.column_stack(
        [
            0 * image_indices,
            *((np.array(cell_indices) + 0.5) * cell_size_px - 0.5),
            np.ones(len(image_indices)),
        ]
    )
    voxels = np.einsum("nij,nj->ni", image_to_voxel[image_indices, :3], centres)
    cells = Cells(
        voxels,
        maps[is_brain, :3],
        np.exp(maps[is_brain, 3:4]).repeat(3, axis=1),
        mean_intensities[is_brain],
        image_indices,
    )
    sequence_logits = np.average(sequences, axis=0, weights=brain_probability.sum(axis=(1, 2)) + 1e-6)
    brain_fraction = float(is_brain.sum() / max(1, (mean_intensities > 20).sum()))
    intensity_ratios = _compute_intensity_ratios(cell_pixels.swapaxes(2, 3), is_brain)
    return Anatomy(kinds, softmax(sequence_logits), cells, brain_fraction, intensity_ratios)


def _compute_intensity_ratios(cell_pixels: Array, is_brain: Mask) -> tuple[float, float, float]:
    """`is_brain` is (image, row, column), and `cell_pixels` adds the two axes of each cell's pixels."""
    is_interior = (
        np.stack([cv2.erode(plane.view(np.uint8), np.ones((3, 3), np.uint8)) for plane in is_brain]) > 0
    )
    if not is_interior.any():
        return 1.0, 1.0, 1.0
    darkest, lower, median, upper, brightest = np.percentile(
        cell_pixels[is_interior], [1, 25, 50, 75, 99]
    ).tolist()
    median = max(median, 1)
    return darkest / median, brightest / median, min(median / max(lower, 1), upper / median)


@cache
def load_anatomy_graph(name: str) -> Graph:
    return Graph(load_shipped_model("anatomy").read(f"{name}.onnx"))
