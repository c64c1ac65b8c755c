"""The typed manifest of a `network` model, its migration from formats 1 and 2, and the model's graphs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from brainsieve.methods.network.calibration import Calibration, Curve
from brainsieve.methods.network.naming import TypeRule, read_rules
from brainsieve.models import Model
from brainsieve.models.inference import Graph, append_output

STUDENT_GRAPH = "student.onnx"
_STUDENT_GRAPHS = (STUDENT_GRAPH, "triage.onnx")  # the latter is its name in format 2
_TYPE_LAYER_INPUT = re.compile(rb"(/ReduceSum\w*)\n\x0ftyping\.1\.weight")  # in a serialised node's inputs


@dataclass(frozen=True)
class NetworkManifest:
    """`types` name the type logits. `unet_graphs` name the U-Nets' files: the refiner, then the teachers.

    `trimmed_margin` is the margin for `run_trimmed` that the networks were trained with, at the coarse size.
    """

    types: list[str]
    rules: Mapping[str, TypeRule]
    calibration: Calibration
    unet_graphs: list[str]
    student_graph: str | None
    trimmed_margin: int


def read_manifest(model: Model) -> NetworkManifest:
    manifest = model.manifest
    stored_rules = manifest.get("rules")  # format 1 has none
    return NetworkManifest(
        types=manifest["types"],
        rules=read_rules()
        if stored_rules is None
        else {name: TypeRule(**rule) for name, rule in stored_rules.items()},
        calibration=_read_calibration(manifest["calibration"]),
        unet_graphs=[member["graph"] for member in manifest["members"]],
        student_graph=next(filter(model.has_member, _STUDENT_GRAPHS), None),
        trimmed_margin=manifest.get("trimmed_margin", 0),
    )


def load_unet(content: bytes) -> Graph:
    """The graph, with the input of its type layer as a last output: the lesion's embedding."""
    return Graph(append_output(content, _TYPE_LAYER_INPUT.findall(content)[0]))


def _read_calibration(stored: Mapping[str, Any]) -> Calibration:
    """A constant that formats 1 and 2 lack gets its default, with which they were fitted."""
    renamed = {"least_share": "min_type_probability"}
    fields = {renamed.get(name, name): value for name, value in stored.items()}
    picture, volume = (Curve(*fields.pop(name)) for name in ("picture", "volume"))
    return Calibration(picture, volume, **fields)
