"""Trains the U-Nets on labels, and distils the teachers into the refiner, in one loop.

Each step trains the refiner and one teacher on the same batch, in two threads: small batches of depthwise
convolutions gain little from PyTorch's own threads.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainsieve.imaging.score_maps import LOGIT_CLIP
from brainsieve.methods.network.outputs import COARSE_SIZE, FINE_SIZE
from brainsieve.training.network.architectures import TRIMMED_MARGIN, UNet, UNetOutputs
from brainsieve.training.network.batches import Batch, BatchSampler
from brainsieve.training.network.fitting import (
    Learner,
    enable_mixed_precision,
    get_device,
    run_steps,
    start_second_thread,
)
from brainsieve.training.network.losses import compute_distillation_loss, compute_unet_loss
from brainsieve.training.network.samples import Sample

_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 8, 128


@dataclass(frozen=True)
class Schedule:
    """`peak_rates` maps a prefix of a U-Net's parameter name to its learning rate.

    The first prefix that matches applies, and a rate of 0 freezes the parameter. The final weights move back
    to the initial ones by `initial_weight_share`, which keeps a base model's accuracy on other scanners.
    """

    step_count: int
    peak_rates: Mapping[str, float]
    updates_batch_statistics: bool
    initial_weight_share: float = 0

    def get_peak_rate(self, name: str) -> float:
        return next(rate for prefix, rate in self.peak_rates.items() if name.startswith(prefix))


FROM_PRETRAINED = Schedule(11_000, {"encoder": 1.2e-3, "": 2.5e-3}, updates_batch_statistics=True)
# Small batches would spoil the batch statistics. The first stages cost the most time, and change least.
FINE_TUNING = Schedule(
    800,
    {
        **dict.fromkeys(("encoder.conv_stem", "encoder.bn1", "encoder.blocks.0", "encoder.blocks.1"), 0),
        "encoder": 5e-5,
        "typing": 5e-4,
        "mirror": 3e-4,
        "": 1.2e-4,
    },
    updates_batch_statistics=False,
    initial_weight_share=0.35,
)


def train_unets(
    unets: Sequence[UNet],
    samples: Sequence[Sample],
    types: Sequence[str],
    schedule: Schedule,
    checkpoint: Path | None,
) -> None:
    """Train in place. The first of `unets` is the refiner, which learns both image sizes."""
    torch.backends.cudnn.benchmark = True
    sampler, initial_unets = BatchSampler(samples, types, get_device()), copy.deepcopy(unets)
    refiner, *teachers = learners = [_build_learner(unet, schedule) for unet in unets]
    batch_size = _GPU_BATCH_SIZE if torch.cuda.is_available() else _CPU_BATCH_SIZE
    prefetched: list[Batch] = []

    def run_step(step: int) -> Tensor:
        batch = prefetched.pop() if prefetched else sampler.draw_batch(batch_size, FINE_SIZE)
        progress = (step + 0.5) / schedule.step_count
        if teachers:
            teacher = teachers[step % len(teachers)]
            taught = executor.submit(_run_network, teacher, batch)
            updated = executor.submit(
                lambda: teacher.update(compute_unet_loss(taught.result(), batch), progress)
            )
        resized = batch.resize(COARSE_SIZE) if step % 2 else batch
        outputs = _run_network(refiner, resized)
        sampler.record_predictions(batch, outputs.presence.detach().sigmoid())
        prefetched.append(sampler.draw_batch(batch_size, FINE_SIZE))
        loss = compute_unet_loss(outputs, resized)
        if teachers:
            loss = loss + compute_distillation_loss(outputs, taught.result())
        refiner.update(loss, progress)
        if teachers:
            updated.result()
        return loss

    with start_second_thread() as executor:
        run_steps(learners, run_step, schedule.step_count, checkpoint)
    for unet, initial in zip(unets, initial_unets, strict=True):
        for weights, initial_weights in zip(unet.parameters(), initial.parameters(), strict=True):
            weights.data.lerp_(initial_weights.data, schedule.initial_weight_share)


def _run_network(learner: Learner, batch: Batch) -> UNetOutputs:
    """Coarse images lose their side margins, as in `run_trimmed`, unless a tumour lies there."""
    size = batch.images.shape[3]
    is_in_margin = (batch.masks + batch.masks.flip(3))[..., :TRIMMED_MARGIN].amax() > 0.5
    margin = 0 if size != COARSE_SIZE or is_in_margin else TRIMMED_MARGIN
    with enable_mixed_precision():
        outputs: UNetOutputs = learner.network(batch.images[..., margin : size - margin])
    outlines, tissues = (
        F.pad(logits, [margin // 2] * 2, value=-LOGIT_CLIP) for logits in (outputs.outlines, outputs.tissues)
    )
    return outputs._replace(outlines=outlines, tissues=tissues)


def _build_learner(unet: UNet, schedule: Schedule) -> Learner:
    for name, parameter in unet.named_parameters():
        parameter.requires_grad_(schedule.get_peak_rate(name) > 0)
    learner = Learner(unet, schedule.get_peak_rate)
    for module in unet.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train(schedule.updates_batch_statistics)
    return learner
