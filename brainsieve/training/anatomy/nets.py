"""The networks that predict a slice's MNI coordinates, and an MNI point's region."""

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainsieve.anatomy.network import IMAGE_KINDS, OUTPUT_SIZE_CELLS, SEQUENCES
from brainsieve.schema.findings import REGIONS
from brainsieve.training.network.architectures import build_convolution, normalise_intensities

ENCODER = "mobilenetv3_small_100.lamb_in1k"
_COARSE_CHANNELS, _FINE_CHANNELS = 96, 48
_SCALE_MM = 40


class Locator(nn.Module):
    """Maps 0-255 crops, (image, 1, row, column), to image kind logits, sequence logits and cell maps.

    The maps have shape (image, 5, cell row, cell column). The channels are MNI |x|, y and z in mm, the log of
    their expected error, and the brain logit. x is unsigned because a slice does not show laterality.
    """

    def __init__(self, *, pretrained: bool) -> None:
        super().__init__()
        self.encoder = timm.create_model(
            ENCODER, pretrained, in_chans=1, features_only=True, out_indices=(2, 3, 4)
        )
        self.encoder.blocks[-1] = nn.Identity()  # `widen` replaces the expansion to 576 channels
        fine, middle, deep = (self.encoder.blocks[stage][-1].conv_pwl.out_channels for stage in (1, 3, 4))
        self.widen = build_convolution(deep, 256, 1)
        self.summary = nn.Sequential(
            nn.Linear(256 + 16 * deep, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU()
        )
        self.classes = nn.Linear(256, len(IMAGE_KINDS) + len(SEQUENCES))
        self.plane = nn.Linear(256, 9)  # MNI coordinates are nearly linear within a slice
        self.context = nn.Linear(256, _COARSE_CHANNELS)
        self.lateral = nn.ModuleList(
            [
                build_convolution(256, _COARSE_CHANNELS, 1),
                build_convolution(middle, _COARSE_CHANNELS, 1),
                build_convolution(fine, _FINE_CHANNELS, 1),
            ]
        )
        self.spread = build_convolution(_COARSE_CHANNELS, _FINE_CHANNELS, 3)
        self.refine = build_convolution(_FINE_CHANNELS, _FINE_CHANNELS, 3)
        self.cells = nn.Conv2d(_FINE_CHANNELS, 5, 1)
        axis = (torch.arange(OUTPUT_SIZE_CELLS) * 2 + 1) / OUTPUT_SIZE_CELLS - 1
        ramps = torch.stack(
            [torch.ones(OUTPUT_SIZE_CELLS, OUTPUT_SIZE_CELLS), *torch.meshgrid(axis, axis, indexing="xy")]
        )
        self.register_buffer("ramps", ramps.flatten(1))
        self.register_buffer("usual", torch.tensor([[0.0, 110, 0], [-18, 0, -70], [8, 0, -40]]))
        for layer in (self.plane, self.cells):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine, middle, deep = self.encoder(normalise_intensities(images))
        wide = self.widen(deep)
        summary = self.summary(torch.cat([wide.mean((2, 3)), deep.flatten(1) / 2], 1))
        coarse = (
            _upsample_2x(self.lateral[0](wide))
            + self.lateral[1](middle)
            + self.context(summary)[..., None, None]
        )
        cells = self.cells(self.refine(_upsample_2x(self.spread(coarse)) + self.lateral[2](fine))).float()
        plane = (self.usual + 20 * self.plane(summary).float().reshape(-1, 3, 3)) @ self.ramps
        points_mni = plane.reshape(-1, 3, OUTPUT_SIZE_CELLS, OUTPUT_SIZE_CELLS) + 15 * cells[:, :3]
        maps = torch.cat(
            [points_mni[:, :1].abs(), points_mni[:, 1:], cells[:, 3:4] + 2.5, 3 * cells[:, 4:]], 1
        )
        classes = self.classes(summary).float()
        return classes[:, : len(IMAGE_KINDS)], classes[:, len(IMAGE_KINDS) :], maps


class Regions(nn.Module):
    """Maps MNI points, shape (count, 3), to a logit for each of `REGIONS` and one for being in the brain."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("waves", torch.randn(3, 64) / 14)
        self.layers = nn.Sequential(
            *(nn.Linear(131, 128), nn.ReLU(), nn.Linear(128, 96), nn.ReLU(), nn.Linear(96, len(REGIONS) + 1))
        )

    def forward(self, points_mni: Tensor) -> Tensor:
        points_mni = torch.cat([points_mni[:, :1].abs(), points_mni[:, 1:]], 1)
        phases = points_mni @ self.waves
        return self.layers(torch.cat([points_mni / _SCALE_MM, phases.sin(), phases.cos()], 1))


def _upsample_2x(maps: Tensor) -> Tensor:
    return F.interpolate(maps, scale_factor=2, mode="bilinear")
