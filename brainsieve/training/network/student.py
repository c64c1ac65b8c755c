"""Distils the refiner into the student, which predicts at a third of the cost which slices it would flag.

The student is the refiner's own first stages, pruned and frozen, under a small head.
"""

import copy
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainsieve.methods.network.outputs import COARSE_SIZE, FINDING_TISSUES
from brainsieve.training.network import fitting, graphs, pruning
from brainsieve.training.network.architectures import (
    TRIMMED_MARGIN,
    UNet,
    build_convolution,
    normalise_intensities,
)
from brainsieve.training.network.batches import BatchSampler
from brainsieve.training.network.samples import Sample

MIN_SAMPLE_COUNT = 10_000  # with fewer training slices, it could not be trusted on other scanners
OUTPUT_NAMES = ("presence", "findings")

_IMAGE_COUNT, _PRUNING_IMAGE_COUNT = 30_000, 900
_KEPT_SHARES = (0.85, 0.8, 0.6, 0.4)  # of the inner channels, for each stage after the first
_FINE_STAGE_COUNT = 3  # the stages to stride 8
_BATCH_SIZE, _EPOCH_COUNT, _PEAK_RATE = 32, 8, 6e-3
_MISS_WEIGHT = 3


class Backbone(nn.Module):
    """From 0-255 images to features at stride 16, which include those at stride 8 for small lesions."""

    def __init__(self, refiner: UNet, pruning_images: Tensor) -> None:
        super().__init__()
        encoder = copy.deepcopy(refiner.encoder)
        first, *pruned = stages = encoder.blocks[: 1 + len(_KEPT_SHARES)]
        self.fine = nn.Sequential(encoder.conv_stem, encoder.bn1, *stages[:_FINE_STAGE_COUNT])
        self.coarse = nn.Sequential(*stages[_FINE_STAGE_COUNT:])
        with torch.no_grad():
            inputs = first(encoder.bn1(encoder.conv_stem(normalise_intensities(pruning_images))))
        pruning.prune_stages(pruned, inputs, _KEPT_SHARES)

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(normalise_intensities(images))
        return torch.cat([self.coarse(fine), F.pixel_unshuffle(fine, 2)], 1)


class Head(nn.Module):
    """Each cell's logits of `OUTPUT_NAMES`, from the cells around it and the mean of all."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.local = nn.Sequential(
            build_convolution(channel_count, 80, 1), nn.Conv2d(80, 80, 5, padding=2, groups=80), nn.ReLU()
        )
        self.output = nn.Sequential(build_convolution(160, 64, 1), nn.Conv2d(64, len(OUTPUT_NAMES), 1))
        nn.init.constant_(self.output[1].bias, -4)

    def forward(self, features: Tensor) -> Tensor:
        local = self.local(features)
        return self.output(torch.cat([local, local.mean((2, 3), keepdim=True).expand_as(local)], 1))


class Student(nn.Sequential):
    """A `Backbone` and a `Head`. It returns one logit of each of `OUTPUT_NAMES` for each image."""

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return _pool_cells(super().forward(images)).unbind(1)


def distil_student(
    refiner: UNet, samples: Sequence[Sample], types: Sequence[str], image_count: int = _IMAGE_COUNT
) -> bytes:
    """The student's graph, trained on the outputs of `refiner` for `image_count` augmented images."""
    device = fitting.get_device()
    sampler = BatchSampler(samples, types, device)

    def draw_images(count: int) -> Iterator[Tensor]:
        for _ in range(0, count, _BATCH_SIZE):
            yield sampler.draw_batch(_BATCH_SIZE, COARSE_SIZE).images[..., TRIMMED_MARGIN:-TRIMMED_MARGIN]

    pruning_images = torch.cat(list(draw_images(min(image_count, _PRUNING_IMAGE_COUNT)))).cpu()
    backbone = Backbone(refiner.eval(), pruning_images).to(device, memory_format=torch.channels_last)
    teacher = copy.deepcopy(refiner).to(device, memory_format=torch.channels_last)

    @torch.no_grad()
    def compute_examples(images: Tensor) -> list[Tensor]:
        """The backbone's features, and the teacher's logits for each cell and for each image."""
        outputs = teacher(images)
        findings = outputs.tissues[:, -len(FINDING_TISSUES) :].amax(1)
        cells = F.max_pool2d(torch.stack([outputs.outlines, findings], 1), 8)
        return [backbone(images).half(), cells, torch.stack([outputs.presence, findings.amax((1, 2))], 1)]

    with fitting.start_second_thread() as executor:
        examples = executor.map(compute_examples, draw_images(image_count), buffersize=2)
        features, cell_logits, image_logits = map(torch.cat, zip(*examples, strict=True))
    head = Head(features.shape[1])

    def compute_step_loss(_: int) -> Tensor:
        indices = torch.randint(len(features), (_BATCH_SIZE,))
        cells = head(features[indices].float())
        return F.binary_cross_entropy_with_logits(
            _pool_cells(cells), image_logits[indices].sigmoid(), pos_weight=cells.new_tensor(_MISS_WEIGHT)
        ) + 8 * F.binary_cross_entropy_with_logits(cells, cell_logits[indices].sigmoid())

    fitting.fit_network(head, compute_step_loss, _EPOCH_COUNT * len(features) // _BATCH_SIZE, _PEAK_RATE)
    student = Student(backbone.to("cpu", memory_format=torch.contiguous_format), head)
    return graphs.export_graph(student, OUTPUT_NAMES, pruning_images[:1], graphs.ANY_SIZE)


def _pool_cells(cells: Tensor) -> Tensor:
    return cells.flatten(2).logsumexp(2)
