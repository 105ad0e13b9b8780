"""From a torch module to an ONNX file, and back to numbers."""

import contextlib
import io
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

from unilab.common.files import write_file
from unilab.common.quiet import quiet_log
from unilab.common.tracebacks import users_line
from unilab.errors import ConfigError


def traced(
    module: torch.nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str], what: str, any_batch: bool = False
) -> onnx.ModelProto:
    """`what` names the module in an error."""
    batch = torch.export.Dim("batch")
    try:
        # It remarks on its own internals, and prints what it had traced when it fails.
        with quiet_log("torch"), warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=(tuple({0: batch} for _ in inputs),) if any_batch else None,
                opset_version=18,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ or error
        raise ConfigError(
            f"The {what} cannot be exported{users_line(cause)}: {str(cause).splitlines()[0][:200]}. Use "
            "torch.where in place of a branch on a tensor's value, and only operations that ONNX has."
        ) from error
    assert program is not None
    return program.model_proto


def runner(model: onnx.ModelProto) -> Callable[[Mapping[str, Tensor]], list[Tensor]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda inputs: [torch.from_numpy(x) for x in session.run(None, {k: v.numpy() for k, v in inputs.items()})]


def write(path: Path, model: onnx.ModelProto, metadata: Mapping[str, Any]) -> None:
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    write_file(path, model.SerializeToString())
