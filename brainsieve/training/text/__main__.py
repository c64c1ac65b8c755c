"""`python -m brainsieve.training.text`"""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import click
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from brainsieve.imaging.volume import Array
from brainsieve.models import Model
from brainsieve.models.inference import Graph
from brainsieve.redaction.cleaning import estimate_intensity_range
from brainsieve.redaction.detection import (
    GRAPH,
    STRIDE,
    Thresholds,
    compute_input_channels,
    compute_text_logits,
)
from brainsieve.training.network import graphs
from brainsieve.training.text.patches import IGNORED, MASKS, PATCH_SIDE, PatchSampler, load_backgrounds
from brainsieve.training.text.rendering import find_fonts

log = logging.getLogger(__name__)

_TEXT_PATCHES, _CLEAN_PATCHES, _REPLAYED_PATCHES = 24, 18, 6  # per batch
_REPLAY_CAPACITY = 1500
_MINED_PATCHES = 12  # per batch of the fine-tuning stage
_MINED_SLICES, _VALIDATION_SLICES = 600, 400  # per source, at most
_FALSE_POSITIVE_RATE = 0.02
_LAYERS = (
    (16, 2, 1),
    (32, 2, 1),
    (32, 1, 1),
    (48, 2, 1),
    (48, 1, 1),
    (48, 1, 2),
)  # channels, stride, dilation
_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command()
@click.argument("data_directory", metavar="DATA", type=_DIRECTORY)
@click.argument("font_directory", metavar="FONTS", type=_DIRECTORY)
@click.option("--out", type=click.Path(path_type=Path), required=True)
@click.option("--steps", type=click.IntRange(min=20), default=7000, show_default=True)
def main(data_directory: Path, font_directory: Path, out: Path, steps: int) -> None:
    """Train the text detector on the training patients of DATA, with the fonts under FONTS."""
    logging.basicConfig(level=logging.INFO)
    torch.manual_seed(0)
    backgrounds, network = (
        list(load_backgrounds(data_directory, is_validation=False).values()),
        build_network(),
    )
    sampler = PatchSampler(backgrounds, find_fonts(font_directory), seed=0)
    fit_network(network, sampler, steps, 6e-3, [])
    fit_network(network, sampler, max(steps // 10, 20), 1.5e-3, mine_false_positives(network, backgrounds))
    graph = graphs.export_graph(network, ["logits"], torch.zeros(1, 2, 64, 64), {2: "rows", 3: "columns"})
    thresholds = fit_thresholds(Graph(graph), load_backgrounds(data_directory, is_validation=True))
    manifest = {"method": "text", "steps": steps, "thresholds": asdict(thresholds)}
    out.write_bytes(Model.build(manifest, {GRAPH: graph}).content)


def fit_thresholds(graph: Graph, backgrounds: Mapping[str, Sequence[Array]]) -> Thresholds:
    """Thresholds at which `_FALSE_POSITIVE_RATE` of clean images have a detection, at any plane count.

    The planes' highest logits are taken to have an exponential tail, whose scale is then the slope.
    """
    peaks = {
        source: [
            compute_text_logits(_normalise_slice(grey), graph).max()
            for grey in slices[:: len(slices) // _VALIDATION_SLICES + 1]
        ]
        for source, slices in backgrounds.items()
    }
    mask_peak, image_peaks = max(peaks.pop(MASKS)), np.concatenate(list(peaks.values()))
    base = np.quantile(image_peaks, 1 - _FALSE_POSITIVE_RATE)
    slope = image_peaks[image_peaks > base].mean() - base
    return Thresholds(*(round(float(value), 2) for value in (base, slope, max(base, mask_peak) + 2 * slope)))


def _normalise_slice(grey: Array) -> Array:
    low, high = estimate_intensity_range(grey[np.newaxis])
    return (grey.astype(np.float32) - low) / (high - low)


def build_network() -> nn.Sequential:
    layers: list[nn.Module] = []
    input_channels = 2
    for channels, stride, dilation in _LAYERS:
        # An even kernel keeps each output cell centred on its block of input pixels.
        convolution = nn.Conv2d(input_channels, channels, 2 + stride, stride, dilation, dilation, bias=False)
        layers += [convolution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
        input_channels = channels
    return nn.Sequential(*layers, nn.Conv2d(input_channels, 1, 1))


@torch.no_grad()
def mine_false_positives(network: nn.Module, backgrounds: Sequence[Sequence[Array]]) -> list[Array]:
    """Network inputs cropped around the highest logit of each whole slice in which that is positive."""
    network.eval()
    crops = []
    for source in backgrounds:
        for grey in source[:: len(source) // _MINED_SLICES + 1]:
            channels = compute_input_channels(np.pad(_normalise_slice(grey), STRIDE))
            logits = network(torch.from_numpy(channels[np.newaxis]))[0, 0].numpy()
            if logits.max() > 0 and min(channels.shape[1:]) >= PATCH_SIDE:
                centre = STRIDE * np.array(np.unravel_index(logits.argmax(), logits.shape))
                top, left = np.clip(centre - PATCH_SIDE // 2, 0, np.array(channels.shape[1:]) - PATCH_SIDE)
                crops.append(channels[:, top : top + PATCH_SIDE, left : left + PATCH_SIDE].copy())
    log.info("mined %d false positives", len(crops))
    return crops


def fit_network(
    network: nn.Module, sampler: PatchSampler, steps: int, learning_rate: float, mined_crops: Sequence[Array]
) -> None:
    """Besides `mined_crops`, the clean patch with the highest logit of each batch is replayed later."""
    rng, hard_negatives = np.random.default_rng(0), deque[tuple[Array, Array]](maxlen=_REPLAY_CAPACITY)
    network.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, steps, pct_start=0.1)
    for step in range(steps):
        patches = [sampler.sample_patch(with_text=False) for _ in range(_CLEAN_PATCHES)]
        patches += [sampler.sample_patch(with_text=True) for _ in range(_TEXT_PATCHES)]
        if hard_negatives:
            patches += [
                hard_negatives[index] for index in rng.integers(len(hard_negatives), size=_REPLAYED_PATCHES)
            ]
        for _ in range(_MINED_PATCHES if mined_crops else 0):
            crop = np.rot90(mined_crops[int(rng.integers(len(mined_crops)))], rng.integers(4), (1, 2))
            patches.append((crop[:, :: rng.choice([-1, 1])], np.zeros_like(patches[0][1])))
        inputs, targets = (torch.from_numpy(np.stack(column)) for column in zip(*patches, strict=True))
        logits = network(inputs.contiguous(memory_format=torch.channels_last))[:, 0]
        losses = F.binary_cross_entropy_with_logits(logits, targets.clamp(0), reduction="none")
        loss = losses[targets != IGNORED].sum() / len(patches)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        hard_negatives.append(patches[int(logits[:_CLEAN_PATCHES].amax((1, 2)).argmax())])
        if step % 100 == 0:
            log.info("step %d: loss %.3f", step, loss.item())


if __name__ == "__main__":
    main()
