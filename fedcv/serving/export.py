"""Writing a model as ONNX."""

import importlib
import io
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedcv.errors import FedCVError, require
from fedcv.module import ClientModule, Exportable
from fedcv.storage.files import replacing
from fedcv.system.version import __version__

FORMAT_VERSION = 1
_OPSET = 18
_TRACED_BATCH, _CHECKED_BATCHES = 3, (1, 16)
_TOLERANCE = 2e-3
_MOST_BYTES = 2**31 - 2**20  # of one protocol buffer


def export_model(model: ClientModule, path: str | os.PathLike, **options: Any) -> dict[str, Any]:
    """Write a trained model as one ONNX file with a free batch size, once onnxruntime has given its outputs.

    Args:
        options: Those of the model's ``exportable``: for clips, ``camera`` and ``with_encoder``.

    Returns:
        The file's metadata, where each value is JSON; and ``notices`` of what has to be done outside the file.
    """
    try:
        runtime, _, _ = map(importlib.import_module, ("onnxruntime", "onnx", "onnxscript"))
    except ImportError as error:
        raise FedCVError(f"Export needs {error.name}. Install it with pip install 'fedcv[onnx]'.") from error
    function = model.exportable(**options)
    size = sum(tensor.nbytes for tensor in (*function.module.parameters(), *function.module.buffers()))
    require(size < _MOST_BYTES, f"The model has {size / 1e9:.1f} GB, and one ONNX file holds at most 2.")
    about = {"format_version": FORMAT_VERSION, "outputs": function.outputs, **function.about}
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        proto = _trace(function)
        proto.producer_name, proto.producer_version = "fedcv", __version__
        for key, value in about.items():
            proto.metadata_props.add(key=key, value=json.dumps(value, ensure_ascii=False))
        _check(function, runtime, content := proto.SerializeToString())
    with replacing(Path(path).expanduser()) as partial:
        partial.write_bytes(content)
    return about | {"notices": function.notices}


def _trace(function: Exportable) -> Any:
    inputs, batch = function.examples(_TRACED_BATCH), torch.export.Dim("batch")
    shapes = torch.export.ShapesCollection()
    for tensor in inputs.values():
        shapes[tensor] = {0: batch}
    module, arguments = function.module.eval(), tuple(inputs.values())
    with _quiet():
        program = torch.onnx.export(
            module,
            arguments,
            input_names=list(inputs),
            output_names=function.outputs,
            dynamic_shapes=shapes.dynamic_shapes(module, arguments),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    graph = proto.graph
    free = all(given.type.tensor_type.shape.dim[0].dim_param for given in graph.input)
    require(free, "The model's code fixes the batch size, as len(batch) does, so it cannot be exported.")
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # they hold stack traces, with the paths of the machine that exported
    return proto


def _check(function: Exportable, runtime: Any, content: bytes) -> None:
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    for count in _CHECKED_BATCHES:
        inputs = function.examples(count)
        theirs = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        for name, got, wanted in zip(function.outputs, theirs, function.module(*inputs.values()), strict=True):
            error = np.abs(got - wanted.numpy()).max() if got.shape == wanted.shape else np.inf
            if function.about.get("says_unknown") and error <= _TOLERANCE:  # as it will of all these inputs
                shares = [part[:, :-1] / part[:, :-1].sum(1, keepdims=True) for part in (got, wanted.numpy())]
                error = np.abs(shares[0] - shares[1]).max()
            require(error <= _TOLERANCE, f"Under onnxruntime the {name} differ by {error:.2g}, so nothing was written.")


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and of libraries that it could use."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
