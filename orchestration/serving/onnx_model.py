"""A trained model as an ONNX graph, checked against torch before it is kept."""

import importlib.util
import io
import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import torch

from orchestration.data import layout
from orchestration.errors import InputError, how_to_install, shortened
from orchestration.serving.model import TrainedModel
from orchestration.training.trainable import Graph


class _Positional(torch.nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.module, self.names = graph.module, list(graph.inputs)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.module(**dict(zip(self.names, inputs, strict=True))).values())


def save_onnx(model: TrainedModel, path: Path, facts: dict[str, str]) -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError(f"ONNX {how_to_install('onnx')}")
    import onnxruntime

    graph = _graph(model)
    axes = [(graph.varying or {}).get(name, {} if graph.varying else {0: "batch"}) for name in graph.inputs]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), _quietly():
        expected = graph.module.eval()(**graph.inputs)
        try:
            program: Any = torch.onnx.export(
                _Positional(graph).eval(),
                tuple(graph.inputs.values()),
                input_names=list(graph.inputs),
                output_names=list(expected),
                dynamic_shapes=(tuple(axes),),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise InputError(f"torch can't turn this model into ONNX. Use --format mlflow.\n{_cause(error)}") from None
    program.model.metadata_props.update(facts)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path)

    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        found = session.run(None, {wanted.name: graph.inputs[wanted.name].numpy() for wanted in session.get_inputs()})
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise InputError(f"ONNX Runtime can't run this model's graph. Use --format mlflow.\n{_cause(error)}") from None
    for (name, ours), theirs in zip(expected.items(), found, strict=True):
        if ours.is_floating_point() and not torch.allclose(ours, torch.from_numpy(theirs), 1e-3, 1e-4, equal_nan=True):
            raise InputError(f"The ONNX graph's {name} differs from the model's. Use --format mlflow.")


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs its progress, and prints whole graphs when it fails."""
    earlier = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(earlier)


def _cause(error: BaseException) -> str:
    """The innermost error, which torch wraps in advice for its own developers, and the model's line that raised it."""
    while error.__cause__:
        error = error.__cause__
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    place = "".join(f"\nIn {Path(one.filename).name}, line {one.lineno}: {one.line}" for one in frames[-1:])
    message = str(error).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {shortened(message, 1000)}{place}"


def _graph(model: TrainedModel) -> Graph:
    if model.has("graph"):
        return model.trainable.graph(model.module, model.info)
    names, parts = model.inputs, layout.made_up(model.layout, 8)
    axes = {name: layout.free_axes(model.layout, name) for name in names}
    return Graph(model.as_module(), {name: parts[name] for name in names}, axes)
