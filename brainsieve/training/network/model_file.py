"""Packs the trained networks into a model file, and restores them for fine-tuning."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import torch

from brainsieve.methods.network.calibration import Calibration
from brainsieve.methods.network.naming import TypeRule
from brainsieve.methods.network.outputs import COARSE_SIZE
from brainsieve.models import NETWORK_FORMAT_VERSION, Model
from brainsieve.schema.findings import NO_TUMOR
from brainsieve.training.network import graphs
from brainsieve.training.network.architectures import TRIMMED_MARGIN, UNet, UNetOutputs

_UNET_OUTPUTS = UNetOutputs._fields[:-1]  # `load_unet` appends the embedding
_TYPE_WEIGHTS = ("typing.1.weight", "typing.1.bias", "novelty.means")  # the tensors with a row for each type


def get_unet_file_name(index: int) -> str:
    return f"member-{index}.onnx"


def export_unets(unets: Sequence[UNet]) -> dict[str, bytes]:
    """The graphs by file name."""
    example = torch.zeros(1, 1, COARSE_SIZE, COARSE_SIZE)
    return {
        get_unet_file_name(index): graphs.export_graph(unet, _UNET_OUTPUTS, example, graphs.ANY_SIZE)
        for index, unet in enumerate(unets)
    }


def restore_unets(base: Model, types: Sequence[str]) -> list[UNet]:
    """The U-Nets of `base` in PyTorch. Those of `types` that it lacks get newly initialised logits."""
    rows, unets = torch.tensor([types.index(name) for name in base.manifest["types"]]), []
    for member in base.manifest["members"]:
        unet = UNet(member["encoder"], len(types), pretrained=False)
        weights = graphs.read_weights(base.read(member["graph"]))
        for name in _TYPE_WEIGHTS:
            weights[name] = unet.state_dict()[name].index_copy(0, rows, weights[name])
        unet.load_state_dict(weights, strict=False)  # batch counters and newer layers are missing
        unets.append(unet)
    return unets


def build_model(
    files: Mapping[str, bytes],
    encoder_names: Sequence[str],
    types: Sequence[str],
    rules: Mapping[str, TypeRule],
    calibration: Calibration,
    provenance: Mapping[str, object],
) -> Model:
    """The model runs one U-Net for each of `encoder_names`. `provenance` has further manifest entries."""
    manifest = {
        "format": NETWORK_FORMAT_VERSION,
        "method": "network",
        "classes": [NO_TUMOR, *types],
        "types": types,
        "members": [
            {"graph": get_unet_file_name(index), "encoder": name} for index, name in enumerate(encoder_names)
        ],
        "rules": {
            name: {key: value for key, value in asdict(rule).items() if value != getattr(TypeRule, key)}
            for name, rule in rules.items()
        },
        "trimmed_margin": TRIMMED_MARGIN,
        "calibration": asdict(calibration),
    }
    return Model.build(manifest | dict(provenance), files)
