"""Trains the network that redraws a tumour from all sequences, on the U-Net's masks of each alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainsieve.imaging.score_maps import ScoreMap
from brainsieve.imaging.volume import Array
from brainsieve.ingest import Study
from brainsieve.models import Model
from brainsieve.pipeline import fusion_network, stages
from brainsieve.pipeline.fusion import select_network_inputs
from brainsieve.pipeline.registration import register_series
from brainsieve.schema.findings import ENHANCING, NONENHANCING_CORE
from brainsieve.training.cases import Case
from brainsieve.training.evaluation import load_cached_model, share_model
from brainsieve.training.network import fitting, graphs
from brainsieve.training.network.architectures import build_convolution
from brainsieve.training.network.tensor_ops import (
    build_grid,
    draw_bernoulli,
    draw_optional,
    draw_smooth_noise,
    draw_uniform,
    rotate_points,
    sample_images,
)
from brainsieve.training.parallel import map_cases

STEPS = 2400
MIN_EXAMPLE_COUNT = 10
_BOUNDS = list(accumulate((4 + len(names) for names in fusion_network.MAPS.values()), initial=0))
_CHANNELS = {
    name: slice(*bounds) for name, bounds in zip(fusion_network.MAPS, pairwise(_BOUNDS), strict=True)
}
_BATCH, _CELLS = 12, 40
_PLAIN_SHARE = 0.25  # of the patches, which have a mask without parts


@dataclass(frozen=True, eq=False)
class Example:
    """The network's inputs for one study, and the true `OUTPUTS`: only the first, for a plain mask."""

    inputs: Array
    truth: Array

    @property
    def has_parts(self) -> bool:
        return self.truth.shape[1] > 1


def train_on_cases(model: Model, cases: Sequence[Case], start: bytes | None) -> bytes | None:
    """The fusion graph for `model`; `start` if under `MIN_EXAMPLE_COUNT` studies have masks in parts.

    `model` is more accurate on its training patients than in use, so they serve only if `start` is None.
    """
    studies = [
        case
        for case in cases
        if case.kind == "study" and case.has_tumor and (start is None or case.split == "validation")
    ]
    if len(studies) < MIN_EXAMPLE_COUNT:
        return start
    with share_model(model) as model_file:
        examples = [
            one for one in map_cases(studies, partial(_build_example, model_file), "Segmenting") if one
        ]
    return train(examples, start) if sum(one.has_parts for one in examples) >= MIN_EXAMPLE_COUNT else start


def _build_example(model_file: Path, case: Case) -> Example | None:
    """None if fusion does not apply, or the tumour has no mask."""
    segmentations, _, reference_series = stages.segment_all_series(
        Study.of(case.volumes()), load_cached_model(model_file)
    )
    if reference_series is None:
        return None
    scan, alignment = (
        case.scans[int(segmentations[0].series.checksum or 0)],
        select_network_inputs(register_series(segmentations)),
    )
    if (
        alignment is None
        or (tumor := scan.truth(reference_series.source)) is None
        or reference_series.volume.affine is None
    ):
        return None
    masks, parts = [tumor], scan.parts(reference_series.source)
    if parts is not None:
        masks += [np.isin(parts, (NONENHANCING_CORE, ENHANCING)), parts == ENHANCING]
    upright = np.linalg.solve(segmentations[0].view.affine, reference_series.volume.affine)
    truth = [
        ScoreMap(mask.astype(np.float32), upright).resample_to_grid(
            fusion_network.build_fine_grid(alignment[0]), 0
        )
        for mask in masks
    ]
    return Example(
        fusion_network.build_inputs(*alignment).astype(np.float16), np.stack(truth, 1).astype(np.float16)
    )


class Fusion(nn.Module):
    """A small U-Net within each slice, which also sees the mean of the two neighbours."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(build_convolution(2 * _BOUNDS[-1], 32, 1), build_convolution(32, 24, 3))
        self.second = nn.Sequential(nn.AvgPool2d(2), build_convolution(24, 32, 3))
        self.third = nn.Sequential(
            nn.AvgPool2d(2),
            build_convolution(32, 32, 3),
            build_convolution(32, 32, 3),
            nn.Upsample(scale_factor=2),
        )
        self.up = nn.Sequential(build_convolution(32, 24, 3), nn.Upsample(scale_factor=2))
        self.mix = build_convolution(24, 24, 3)
        self.last = nn.Sequential(
            build_convolution(24 + _BOUNDS[-1], 32, 1), nn.Conv2d(32, 12, 1), nn.PixelShuffle(2)
        )

    def forward(self, study: Tensor) -> Tensor:
        slices = study[0]
        padded = torch.cat([slices[:1], slices, slices[-1:]])
        return self.draw(slices, (padded[:-2] + padded[2:]) / 2)[None]

    def draw(self, slices: Tensor, neighbours: Tensor) -> Tensor:
        first = self.first(torch.cat([slices, neighbours], 1))
        second = self.second(first)
        return self.last(torch.cat([self.mix(first + self.up(second + self.third(second))), slices], 1))


def train(examples: Sequence[Example], start: bytes | None, steps: int = STEPS) -> bytes:
    """The graph, trained afresh or from `start`."""
    net = Fusion()
    if start is not None:
        net.load_state_dict(graphs.read_weights(start), strict=False)
    parts = torch.tensor([one.has_parts for one in examples])
    weights = torch.where(parts, (1 - _PLAIN_SHARE) / parts.sum(), _PLAIN_SHARE / (~parts).sum())

    def compute_step_loss(_: int) -> Tensor:
        chosen = [examples[index] for index in torch.multinomial(weights, _BATCH, True)]
        patches = (
            torch.cat(column).to(fitting.get_device())
            for column in zip(*map(_draw_patch, chosen), strict=True)
        )
        return _compute_loss(net, *patches)

    fitting.fit_network(net, compute_step_loss, steps, 8e-3 if start is None else 1e-3)
    shape = torch.zeros(1, 2, _BOUNDS[-1], 8, 8)
    return graphs.export_graph(net, ["logits"], shape, {1: "slices", 3: "rows", 4: "columns"})


def _draw_patch(one: Example) -> tuple[Tensor, Tensor, Tensor]:
    """Part of a slice and of the mean of its neighbours; its truth; and which outputs have one."""
    count, _, rows, columns = one.inputs.shape
    index = int(torch.randint(count, ()))
    slices = torch.from_numpy(one.inputs[[index, max(index - 1, 0), min(index + 1, count - 1)]]).float()
    top, left = (int(torch.randint(max(1, side - _CELLS + 1), ())) for side in (rows, columns))
    margins = (-left, left + _CELLS - columns, -top, top + _CELLS - rows)
    slices = F.pad(torch.stack([slices[0], slices[1:].mean(0)]), margins, "replicate")
    truth = F.pad(
        torch.from_numpy(one.truth[[index]]).float(), [2 * margin for margin in margins], "replicate"
    )
    return slices[None], truth.expand(1, 3, -1, -1), torch.tensor([[True, one.has_parts, one.has_parts]])


def _compute_loss(net: Fusion, patches: Tensor, truth: Tensor, labelled: Tensor) -> Tensor:
    if torch.rand(()) < 0.5:
        patches, truth = _mirror_patches(patches), truth.flip(-1)
    like = truth[:, :1]
    has = torch.stack([patches[:, 0, own].amax((1, 2, 3)) > 0 for own in _CHANNELS.values()], 1)
    kept = has & ((torch.rand(has.shape, device=has.device) > 0.4) | draw_bernoulli(like, 0.55).flatten(1))
    kept = torch.where(kept.any(1, keepdim=True), kept, has)
    changed = [_augment_sequence(patches[:, :, own]) for own in _CHANNELS.values()]
    inputs = torch.cat([one * kept[:, n, None, None, None, None] for n, one in enumerate(changed)], 2)
    logits = net.draw(inputs[:, 0], inputs[:, 1])
    after_contrast = kept[:, list(_CHANNELS).index("t1c"), None]
    weights = torch.cat([labelled[:, :1], labelled[:, 1:] & after_contrast], 1)[..., None, None].float()

    def sum_labelled(values: Tensor) -> Tensor:
        return (values * weights).sum((0, 2, 3))

    predicted = logits.sigmoid()
    dice = (2 * sum_labelled(predicted * truth) + 50) / (sum_labelled(predicted + truth) + 50)
    pixels = (F.binary_cross_entropy_with_logits(logits, truth, reduction="none") * weights).mean()
    return 3 * pixels + (1 - dice).sum()


def _mirror_patches(patches: Tensor) -> Tensor:
    """The left and right halves of a cell trade their channels as well."""
    order = torch.arange(_BOUNDS[-1])
    for start in _BOUNDS[:-1]:
        order[start : start + 4] = start + torch.tensor([1, 0, 3, 2])
    return patches[:, :, order].flip(-1)


def _augment_sequence(sequence: Tensor) -> Tensor:
    """One sequence with another contrast and other confidence, and at times after the head has moved."""
    like = sequence[:, 0, :1]
    images, maps = sequence[:, :, :4], sequence[:, :, 4:]
    gain = (
        draw_uniform(like, -0.15, 0.15) + draw_optional(like, 0.5, 0, 0.08) * draw_smooth_noise(like, 2)
    ).exp()
    images = images ** draw_optional(like, 0.7, -0.35, 0.35).exp()[:, None] * gain[:, None]
    maps = maps ** draw_optional(like, 0.6, -0.4, 0.4).exp()[:, None]
    shift = torch.cat([draw_uniform(like, -0.06, 0.06), draw_uniform(like, -0.06, 0.06)], 1)
    moves = draw_bernoulli(like, 0.12).flatten()
    planes = torch.cat([images, maps], 2).flatten(1, 2)
    planes[moves] = sample_images(
        planes[moves], (rotate_points(build_grid(like), draw_uniform(like, -0.03, 0.03)) + shift)[moves]
    )
    return planes.unflatten(1, (2, -1))
