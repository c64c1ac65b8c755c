"""`python -m brainsieve.training.anatomy`"""

import logging
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
import torch.nn.functional as F
from joblib import Memory
from torch import Tensor

from brainsieve.anatomy.network import INPUT_SIZE_PX
from brainsieve.models import Model
from brainsieve.training.anatomy import heads, pictures
from brainsieve.training.anatomy.atlas import Atlas
from brainsieve.training.anatomy.batches import HEAD_SLICES_PER_BATCH, Batches
from brainsieve.training.anatomy.nets import ENCODER, Locator, Regions
from brainsieve.training.anatomy.registration import register_to_atlas
from brainsieve.training.dataset import read_cases
from brainsieve.training.network import fitting, graphs

DEFAULT_STEP_COUNT = 4000
_SYNTHETIC_HEAD_COUNT = 36
_EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command()
@click.argument("data", type=_EXISTING_DIRECTORY)
@click.argument("atlas_directory", metavar="ATLAS", type=_EXISTING_DIRECTORY)
@click.argument("not_brain", type=_EXISTING_DIRECTORY)
@click.option("--out", type=click.Path(path_type=Path), required=True)
@click.option(
    "--encoder", type=click.Path(exists=True, path_type=Path), help="Start from this model's encoder."
)
@click.option("--steps", type=click.IntRange(min=1), default=DEFAULT_STEP_COUNT, show_default=True)
@click.option("--checkpoint", type=click.Path(path_type=Path), help="Save progress in this folder.")
def main(
    data: Path,
    atlas_directory: Path,
    not_brain: Path,
    out: Path,
    encoder: Path | None,
    steps: int,
    checkpoint: Path | None,
) -> None:
    """Train the anatomy model on the training patients of DATA.

    ATLAS holds icbm152_t1.nii.gz, cerebra.nii.gz and cerebra.csv. NOT_BRAIN holds DICOM images of anything
    but brain MRI.
    """
    logging.basicConfig(level=logging.INFO)
    torch.manual_seed(0)
    cached, atlas = Memory(checkpoint, verbose=0).cache, Atlas.read(atlas_directory)
    cases = [case for case in read_cases(data) if case.split == "train"]
    registered = partial(cached(register_to_atlas, ignore=["atlas"]), atlas=atlas)
    whole_heads = [
        head for case in cases if case.kind == "study" for head in heads.register_case_heads(case, registered)
    ]
    whole_heads += [heads.build_template_head(atlas), *heads.generate_synthetic_heads(_SYNTHETIC_HEAD_COUNT)]
    batches = Batches(whole_heads, cached(pictures.build_pools)(cases, not_brain), atlas)

    locator = Locator(pretrained=encoder is None)
    if encoder is not None:
        locator.encoder.load_state_dict(_load_encoder_weights(encoder), strict=False)
    compute_step_loss = partial(_compute_loss, locator, batches)
    fitting.fit_network(
        locator, compute_step_loss, steps, 2e-3, checkpoint and checkpoint / f"locator-{steps}.pt"
    )
    members = {
        "locator.onnx": graphs.export_graph(
            locator, ["kinds", "sequences", "cells"], torch.zeros(1, 1, INPUT_SIZE_PX, INPUT_SIZE_PX)
        ),
        "regions.onnx": graphs.export_graph(_fit_regions(atlas), ["regions"], torch.zeros(1, 3)),
    }
    out.write_bytes(Model.build({"method": "anatomy", "encoder": ENCODER, "steps": steps}, members).content)


def _load_encoder_weights(file: Path) -> dict[str, Tensor]:
    model = Model.from_bytes(file.read_bytes())
    graph = model.read("locator.onnx" if model.method == "anatomy" else "screen.onnx")
    return {name.removeprefix("encoder."): values for name, values in graphs.read_weights(graph).items()}


def _compute_loss(locator: Locator, batches: Batches, step: int) -> Tensor:
    batch = batches.draw(np.random.default_rng(step))
    kinds, sequences, cells = (output.cpu() for output in locator(batch.images.to(fitting.get_device())))
    errors = (cells[:HEAD_SLICES_PER_BATCH, :3] - batch.points_mni).abs().mean(1, keepdim=True)
    log_error = cells[:HEAD_SLICES_PER_BATCH, 3:4]
    # Detach `errors` in the uncertainty term, so that a high predicted error cannot reduce the coordinate
    # gradient of hard slices.
    coordinate_loss = (errors + 10).log() * 5 + 0.2 * (errors.detach() / log_error.exp() + log_error)
    is_not_brain = batch.kinds[HEAD_SLICES_PER_BATCH:] > 0
    brain = torch.cat([cells[:HEAD_SLICES_PER_BATCH, 4:], cells[HEAD_SLICES_PER_BATCH:, 4:][is_not_brain]])
    truth = F.pad(batch.brain, (0,) * 7 + (int(is_not_brain.sum()),))
    return (
        (coordinate_loss * batch.near_brain).sum() / batch.near_brain.sum()
        + F.binary_cross_entropy_with_logits(brain, truth)
        + 0.7 * F.cross_entropy(kinds, batch.kinds, ignore_index=-1, label_smoothing=0.01)
        + 0.4 * F.cross_entropy(sequences, batch.sequences, ignore_index=-1, label_smoothing=0.03)
    )


def _fit_regions(atlas: Atlas) -> Regions:
    net, indices = Regions(), np.argwhere(atlas.outside_mm < 45)
    points_mni = torch.from_numpy(indices @ atlas.affine[:3, :3].T + atlas.affine[:3, 3]).float()
    regions, outside = (torch.from_numpy(array[*indices.T]) for array in (atlas.regions, atlas.outside_mm))

    def compute_step_loss(_: int) -> Tensor:
        sample_indices = torch.randint(len(points_mni), (4096,))
        logits = net(
            (points_mni[sample_indices] + 2 * torch.rand(4096, 3) - 1).to(fitting.get_device())
        ).cpu()
        region_loss = F.cross_entropy(logits[:, :-1], regions[sample_indices].long(), reduction="none")
        brain_loss = F.binary_cross_entropy_with_logits(logits[:, -1], (outside[sample_indices] == 0).float())
        return (region_loss / (1 + outside[sample_indices] / 4)).mean() + 0.3 * brain_loss

    fitting.fit_network(net, compute_step_loss, 2500, 6e-3)
    return net


if __name__ == "__main__":
    main()
