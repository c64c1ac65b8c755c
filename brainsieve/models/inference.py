"""Runs ONNX graphs: on a GPU when ONNX Runtime was installed with one, else on the CPU."""

import os
from tempfile import NamedTemporaryFile

import numpy as np

from brainsieve.imaging import threads
from brainsieve.imaging.volume import Array

_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")
_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 60_000, 3_000_000  # a CPU is fastest if a batch fits its cache


class Graph:
    """One ONNX network. Batches run in parallel threads: its layers are too small for intra-op threads."""

    def __init__(self, content: bytes) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import; telemetry is uploaded by default
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False  # it retains a buffer per input shape, and is no faster
        options.enable_cpu_mem_arena = False  # each session would retain its peak, for 2% more speed
        providers = [name for name in _PROVIDERS if name in onnxruntime.get_available_providers()]
        with NamedTemporaryFile(suffix=".onnx", delete_on_close=False) as file:
            file.write(content)  # a session that is created from bytes retains them, and copies of them
            file.close()
            self._session = onnxruntime.InferenceSession(file.name, options, providers=providers)
        self._batch_pixels = _CPU_BATCH_PIXELS if providers == ["CPUExecutionProvider"] else _GPU_BATCH_PIXELS

    def __call__(self, images: Array) -> list[Array]:
        """Run on uint8 `images` of shape (count, height, width). Axis 0 of each output is the image."""
        batch_size = max(1, self._batch_pixels // images[0].size)
        images = images[:, None].astype(np.float32)
        batch_outputs = threads.map_in_threads(
            self.run, [images[start : start + batch_size] for start in range(0, len(images), batch_size)]
        )
        return [np.concatenate(output) for output in zip(*batch_outputs, strict=True)]

    def run(self, values: Array) -> list[Array]:
        """Return the graph's outputs for one float32 batch, `values`."""
        return list(self._session.run(None, {"images": values}))


def append_output(graph: bytes, tensor_name: bytes) -> bytes:
    """`graph` with an intermediate tensor as its last output. `tensor_name` has under 120 bytes.

    Concatenated protobuf messages merge, so this appends a `ModelProto` that has only `graph.output.name`.
    """
    message = tensor_name
    for field_number in (1, 12, 7):
        message = bytes([field_number << 3 | 2, len(message)]) + message
    return graph + message


def sigmoid(logits: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def softmax(logits: Array) -> Array:
    """Normalise `logits` to probabilities over the last axis."""
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)
