"""The U-Net that outlines and types a lesion."""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainsieve.imaging.cropping import TISSUE_GREY_LEVEL
from brainsieve.methods.network.outputs import TISSUES
from brainsieve.training.network.novelty import Novelty

# By timm name: the options under which an encoder has symmetric padding and PyTorch's default epsilon.
ENCODER_OPTIONS: dict[str, dict[str, object]] = {
    "timm/mobilenetv3_large_100.ra_in1k": {},
    "timm/efficientnet_b0.ra_in1k": {},
    "timm/tf_efficientnet_b0.ns_jft_in1k": {"pad_type": "", "bn_eps": 1e-5},
}

TRIMMED_MARGIN = 16  # half the deepest stride; see `run_trimmed`

_DECODER_CHANNELS = (128, 96, 48, 32)  # at strides 32, 16, 8 and 4
_INTENSITY_SCALE = 50


class UNetOutputs(NamedTuple):
    """Float32 outputs for images of shape (batch, 1, size, size).

    `outlines`: tumour mask logits, (batch, size / 2, size / 2). `presence`: the logit that the slice shows a
    tumour, (batch,). `types`: logits, (batch, type_count). `novelty`: see `Novelty`. `tissues`: mask logits
    of `TISSUES`, (batch, 4, size / 2, size / 2). `embedding`: the features pooled under the mask,
    (batch, 192).
    """

    outlines: Tensor
    presence: Tensor
    types: Tensor
    novelty: Tensor
    tissues: Tensor
    embedding: Tensor


class UNet(nn.Module):
    """A timm encoder with a top-down decoder. The attribute names are those of the stored weights.

    Presence and type come from the features under the mask, so they depend little on the scanner. At stride
    16, each cell also gets the features of the same cell in the other hemisphere.
    """

    def __init__(self, encoder_name: str, type_count: int, *, pretrained: bool) -> None:
        super().__init__()
        self.encoder_name = encoder_name
        self.encoder = _Encoder(encoder_name, pretrained=pretrained)
        skips, widths = self.encoder.channels[::-1], _DECODER_CHANNELS
        self.lateral = nn.ModuleList(
            build_convolution(skip, width, 1) for skip, width in zip(skips, widths, strict=True)
        )
        self.narrow = nn.ModuleList(build_convolution(wide, width, 1) for wide, width in pairwise(widths))
        self.refine = nn.ModuleList(build_convolution(width, width, 3) for width in widths[1:])
        self.mirror = nn.Conv2d(widths[1], widths[1], 1, bias=False)
        self.mask = nn.Conv2d(widths[-1], 4, 3, padding=1)
        self.describe = build_convolution(skips[0], widths[1], 1)
        self.presence = nn.Sequential(nn.Linear(2 * widths[1] + 1, 64), nn.ReLU(), nn.Linear(64, 1))
        self.typing = nn.Sequential(nn.Identity(), nn.Linear(2 * widths[1], type_count))
        self.novelty = Novelty(2 * widths[1], type_count)
        self.tissues = nn.Sequential(
            nn.Conv2d(widths[-1] + widths[-2] + 16, 40, 1),
            nn.ReLU(),
            nn.Conv2d(40, 20, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(20, 4 * len(TISSUES), 1),
            nn.PixelShuffle(2),
        )
        nn.init.zeros_(self.mirror.weight)  # so a base model without it starts with its own outputs
        nn.init.constant_(self.mask.bias, -4)
        nn.init.constant_(self.tissues[-2].bias[8:], -6)  # infarcts and plaques are rare

    def forward(self, images: Tensor) -> UNetOutputs:
        normalised = normalise_intensities(images)
        deepest, *skips = self.encoder(normalised)[::-1]
        levels = [self.lateral[0](deepest)]
        for skip, lateral, narrow, refine in zip(
            skips, self.lateral[1:], self.narrow, self.refine, strict=True
        ):
            merged = lateral(skip) + _upsample(narrow(levels[-1]))
            levels.append(refine(merged + self.mirror(merged.flip(3)) if len(levels) == 1 else merged))
        quadrants = self.mask(levels[-1]).float()  # four logits for each cell of stride 4
        tumor = quadrants.mean(1, keepdim=True)
        attention = F.avg_pool2d(tumor.detach().sigmoid(), 4) + 1e-4
        context = torch.cat([levels[1], _upsample(self.describe(deepest))], 1)
        embedding = (context * (attention / attention.sum((2, 3), keepdim=True))).sum((2, 3))
        fine = torch.cat([levels[-1], _upsample(levels[-2]), F.pixel_unshuffle(normalised, 4)], 1)
        peak = F.avg_pool2d(tumor, 2).amax((2, 3))
        return UNetOutputs(
            outlines=F.pixel_shuffle(quadrants, 2)[:, 0],
            presence=(self.presence(torch.cat([embedding, peak / 4], 1)) + peak / 2)[:, 0].float(),
            types=self.typing(embedding).float(),
            novelty=self.novelty(embedding),
            tissues=self.tissues(fine).float(),
            embedding=embedding,
        )


class _Encoder(nn.Module):
    """The stem and the inverted residual stages of a timm model. Returns the maps at strides 4 to 32."""

    def __init__(self, name: str, *, pretrained: bool) -> None:
        import timm  # it takes seconds, which the processes that prepare slices need not spend

        super().__init__()
        model = timm.create_model(
            name.removeprefix("timm/"), pretrained=pretrained, in_chans=1, **ENCODER_OPTIONS[name]
        )
        self.conv_stem, self.bn1 = model.conv_stem, model.bn1
        self.blocks = nn.ModuleList(stage for stage in model.blocks if hasattr(stage[0], "conv_dw"))
        strides = [stage[0].conv_dw.stride[0] for stage in self.blocks]
        self._output_stages = [index for index, stride in enumerate([*strides[1:], 2]) if stride == 2][1:]
        self.channels = [self.blocks[index][-1].conv_pwl.out_channels for index in self._output_stages]

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.bn1(self.conv_stem(images))
        outputs = [features := stage(features) for stage in self.blocks]
        return [outputs[index] for index in self._output_stages]


def build_convolution(input_channels: int, output_channels: int, kernel_size: int) -> nn.Module:
    """Convolution, batch normalisation and ReLU."""
    convolution = nn.Conv2d(
        input_channels, output_channels, kernel_size, padding=kernel_size // 2, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU())


def normalise_intensities(images: Tensor) -> Tensor:
    return (images - TISSUE_GREY_LEVEL) / _INTENSITY_SCALE


def _upsample(features: Tensor) -> Tensor:
    return F.interpolate(features, scale_factor=2)
