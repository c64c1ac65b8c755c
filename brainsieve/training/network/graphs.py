"""Conversion between PyTorch and ONNX."""

import io
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

ANY_SIZE = {2: "height", 3: "width"}  # `dynamic_axes` of images
_MIN_COMPRESSED_SIZE = 2048  # smaller weights stay in float32
_HALF = ":half"  # the suffix of a compressed weight's initialiser


def export_graph(
    network: nn.Module,
    output_names: Sequence[str],
    example: Tensor,
    dynamic_axes: Mapping[int, str] | None = None,
) -> bytes:
    """A graph from which `read_weights` recovers the state. Large weights are stored in float16.

    The input has the shape of `example`, except along axis 0 and `dynamic_axes`.
    """
    model = _trace_network(network, output_names, example, dynamic_axes)
    _replace_spatial_means(model)
    for weight in model.graph.initializer:
        name, values = weight.name, numpy_helper.to_array(weight)
        if values.size >= _MIN_COMPRESSED_SIZE and values.dtype == np.float32:
            weight.CopyFrom(numpy_helper.from_array(values.astype(np.float16), name + _HALF))
            model.graph.node.insert(
                0, helper.make_node("Cast", [weight.name], [name], to=onnx.TensorProto.FLOAT)
            )
    return bytes(model.SerializeToString())


def read_weights(graph: bytes) -> dict[str, Tensor]:
    """The float32 state in a graph of `export_graph`."""
    return {
        weight.name.removesuffix(_HALF): torch.tensor(numpy_helper.to_array(weight)).float()
        for weight in onnx.load_from_string(graph).graph.initializer
    }


def _trace_network(
    network: nn.Module,
    output_names: Sequence[str],
    example: Tensor,
    dynamic_axes: Mapping[int, str] | None,
) -> onnx.ModelProto:
    """The network's first `len(output_names)` outputs as a graph."""
    buffer = io.BytesIO()

    def select_outputs(_module: nn.Module, _inputs: object, outputs: Tensor | tuple[Tensor, ...]) -> object:
        return outputs[: len(output_names)] if isinstance(outputs, tuple) else outputs

    with (
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
        network.register_forward_hook(select_outputs),
    ):
        torch.onnx.export(
            network.eval(),
            (example,),
            buffer,
            input_names=["images"],
            output_names=list(output_names),
            dynamic_axes={"images": {0: "count", **(dynamic_axes or {})}},
            do_constant_folding=False,
            opset_version=20,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


def _replace_spatial_means(model: onnx.ModelProto) -> None:
    """Use `GlobalAveragePool` in squeeze-and-excitation: with `ReduceMean`, ONNX Runtime changes layout."""
    producers = {node.output[0]: node for node in model.graph.node}
    for node in producers.values():
        if node.name.endswith("/se/ReduceMean"):
            model.graph.node.remove(producers[node.input[1]])  # the constant with its axes
            node.op_type = "GlobalAveragePool"
            del node.input[1:], node.attribute[:]
