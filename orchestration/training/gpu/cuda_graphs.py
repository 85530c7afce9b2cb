"""Replays a forward and backward pass as a CUDA graph: one launch in place of hundreds, and no Python."""

import copy
import gc
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from orchestration import devices
from orchestration.data import randomness
from orchestration.data.transfer import shapes_of, tensors_in
from orchestration.training.model.submodules import has_cudnn_dropout
from orchestration.training.model.tensors import is_copy_on_write
from orchestration.training.profiling import stopwatch
from orchestration.training.python_state import PythonState
from orchestration.training.run import Run

EAGER_STEPS = 3  # with each shape of batch, before it gets a graph
_STEPS_THAT_REPAY_A_GRAPH = 20
_MOST_GRAPHS = 4
_MOST_SHAPES = 1000
_MOST_CHANGES_IN_A_ROW = 3
_GENERATORS_BY_DEFAULT = 8  # that torch makes room for in a graph
_TOLERANCE = 1e-2  # the kernels are the same, but some add up in any order

Step = Callable[[Any], Any]  # from a batch to tensors, in lists and dicts


class CannotCapture(Exception):
    """Its text completes "Steps run without a CUDA graph, since ..."."""


def may_use_graphs(run: Run) -> bool:
    trainer = run.experiment.trainer
    return (
        run.ranks.device != devices.CPU
        and trainer.cuda_graphs
        and not (
            trainer.compile
            or trainer.activation_checkpointing
            or run.experiment.resources.auxiliary
            or has_cudnn_dropout(run.model)
        )
        and run.timeline.total - run.progress.step >= _STEPS_THAT_REPAY_A_GRAPH
    )


class StepGraphs:
    """A graph for each usual shape of batch. Wherever one can't be shown to equal the step, the step itself runs."""

    def __init__(self, run: Run, weights: Sequence[Tensor] = (), generators: Sequence[torch.Generator] = ()) -> None:
        """Besides what the run holds, a step may change `weights` in place and draw from `generators`."""
        self.run, self.weights, self.generators = run, weights, generators
        self.graphs: dict[Any, _Graph] = {}
        self.times_seen: Counter[Any] = Counter()
        self.python: PythonState | None = None
        self.python_is_still = False
        self.changes_in_a_row = 0
        self.is_capturing = True

    def __call__(self, step: Step, batch: Any) -> Any:
        """What `step(batch)` returns. A graph's results are valid until the next call."""
        shapes = shapes_of(batch) if self.graphs or self.is_capturing else None
        if not shapes:
            return step(batch)
        try:
            if not self.python_is_still:
                self._look_at_python()
            if shapes not in self.graphs and self.is_capturing:
                self._consider_capture(step, batch, shapes)
        except CannotCapture as reason:
            self.is_capturing = False
            self.python = self.python if self.graphs else None  # it holds tensors that steps have replaced
            self._tell(f"Steps run without a CUDA graph, since {reason}.")
        graph = self.graphs.get(shapes)
        return graph.replay(batch) if graph else step(batch)

    def expect_other_code(self) -> None:
        """Call this before a validation, say, which may change what a step does."""
        self.python_is_still = False

    def _look_at_python(self) -> None:
        before, self.python = self.python, PythonState(self.run.trainable, self.run.model)
        if before is None:
            return
        changed = self.python.first_change(before)
        self.python_is_still, self.changes_in_a_row = not changed, self.changes_in_a_row + 1 if changed else 0
        if not changed:
            return
        were_wasted = any(graph.replays < _STEPS_THAT_REPAY_A_GRAPH for graph in list(self.graphs.values())[:1])
        self.graphs.clear()
        self.times_seen.clear()
        if were_wasted or self.changes_in_a_row > _MOST_CHANGES_IN_A_ROW:
            raise CannotCapture(f"the Python attribute '{changed}' keeps changing")

    def _consider_capture(self, step: Step, batch: Any, shapes: Any) -> None:
        if len(self.times_seen) > _MOST_SHAPES:
            raise CannotCapture("the shapes of batches keep changing")
        self.times_seen[shapes] += 1
        if self.times_seen[shapes] <= EAGER_STEPS or len(self.graphs) >= _MOST_GRAPHS:
            return
        self._look_at_python()
        if self.python and self.python_is_still:
            device = self.run.ranks.device
            weights = [*self.weights, *(tensor for tensor in self.python.tensors() if tensor.device == device)]
            self.graphs[shapes] = _checked_graph(step, batch, device, weights, self.generators)
            self._tell("Steps replay a CUDA graph.")

    def _tell(self, note: str) -> None:
        if stopwatch.is_on:  # under --profile
            self.run.notes.append(note)


class _Graph:
    def __init__(self, step: Step, batch: Any, generators: Sequence[torch.Generator]) -> None:
        self.batch = copy.deepcopy(batch)
        self.inputs = tensors_in(self.batch)
        self.replays = 0
        room = {"num_rng_states": 1 + len(generators)} if len(generators) >= _GENERATORS_BY_DEFAULT else {}
        self.graph = devices.gpu_module().CUDAGraph(**room)
        self.graph.capture_begin(capture_error_mode="thread_local")  # a loader's thread may be pinning memory
        try:
            self.results = step(self.batch)
        finally:
            self.graph.capture_end()

    def replay(self, batch: Any) -> Any:
        for static_input, given in zip(self.inputs, tensors_in(batch), strict=True):
            static_input.copy_(given)
        self.graph.replay()
        self.replays += 1
        return self.results


def _checked_graph(
    step: Step, batch: Any, device: torch.device, weights: Sequence[Tensor], generators: Sequence[torch.Generator]
) -> _Graph:
    """Runs the step eagerly and from a new graph, compares the two, and undoes both."""
    gpu = devices.gpu_module()
    # Shared frozen weights can't be changed in place, and so need no copy to undo a step.
    dense = [tensor for tensor in weights if tensor.layout == torch.strided and not is_copy_on_write(tensor)]
    if 2 * gpu.memory_reserved(device) > devices.free_memory(device):
        raise CannotCapture("a graph needs memory of its own, and too little is free")

    def outcome(run_step: Callable[[], Any]) -> tuple[list[Tensor], list[Tensor]]:
        """The results and buffers, and the states of the device's generators."""
        with _undone(device, dense, generators):
            host_states = randomness.capture(devices.CPU)
            results = tensors_in(run_step())
            if not all(map(torch.equal, host_states.values(), randomness.capture(devices.CPU).values())):
                raise CannotCapture("a step draws random numbers on the CPU")
            if any(tensor.layout != torch.strided for tensor in results):
                raise CannotCapture("the model has sparse gradients")
            buffers = [tensor for tensor in dense if not tensor.requires_grad and tensor.dim() < 3]
            states = [generator.get_state() for generator in (randomness.torch_generator(device), *generators)]
            return [tensor.detach().to(device, copy=True) for tensor in (*results, *buffers)], states

    def without_waiting() -> Any:
        batch_copy = copy.deepcopy(batch)
        with _refusing_to_wait():
            return step(batch_copy)

    try:
        with _on_side_stream(device), warnings.catch_warnings(action="ignore"):
            expected, expected_states = outcome(without_waiting)
            gpu.empty_cache()  # what is cached for other streams is of no use to a graph
            with _undone(device, dense, generators), _without_garbage_collection():
                graph = _Graph(step, batch, generators)
            found, states = outcome(lambda: graph.replay(batch))
            is_same = _agree(expected, found) and all(map(torch.equal, expected_states, states))
    except RuntimeError as error:
        waits = "synchronizing" in str(error)
        cause = "a step waits for the GPU, as .item() does" if waits else f"capturing raised: {error}".splitlines()[0]
        raise CannotCapture(cause) from None
    if not is_same:
        raise CannotCapture("a graph gave other results than the step itself")
    return graph


def _agree(expected: list[Tensor], found: list[Tensor]) -> bool:
    if [tensor.shape for tensor in expected] != [tensor.shape for tensor in found]:
        return False

    def size(tensor: Tensor) -> Tensor:
        return (tensor.abs() if tensor.is_complex() else tensor).float().nan_to_num(0, 0, 0).norm()

    pairs = [(one, other) for one, other in zip(expected, found, strict=True) if one.dtype != torch.bool]
    sizes = torch.stack([size(one) for one, _ in pairs])
    errors = torch.stack([size(one - other) for one, other in pairs])
    tolerance = 0.0 if torch.are_deterministic_algorithms_enabled() else _TOLERANCE
    # A gradient that should be zero, as a bias's is before batch norm, is all rounding error.
    return bool((errors <= tolerance * (sizes + 0.1 * sizes.median())).all())


@contextmanager
def _undone(device: torch.device, weights: Sequence[Tensor], generators: Sequence[torch.Generator]) -> Iterator[None]:
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in weights}.values()
    copies, states = [storage.clone() for storage in storages], [generator.get_state() for generator in generators]
    try:
        with randomness.preserved(device):
            yield
    finally:
        for storage, before in zip(storages, copies, strict=True):
            storage.copy_(before)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """CUDA can't capture the default stream."""
    gpu = devices.gpu_module()
    gpu.synchronize(device)
    try:
        with gpu.stream(devices.side_stream(device, "graphs")):
            yield
    finally:
        gpu.synchronize(device)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """It could destroy an earlier graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Makes any wait for the GPU raise. During a capture it would too, but would leave CUDA in a bad state."""

    def refuse(device: Any = None) -> None:
        raise RuntimeError("called a synchronizing function")

    gpu = devices.gpu_module()
    mode, synchronize = gpu.get_sync_debug_mode(), gpu.synchronize
    gpu.set_sync_debug_mode("error")
    gpu.synchronize = refuse  # the debug mode lets this one pass
    try:
        yield
    finally:
        gpu.set_sync_debug_mode(mode)
        gpu.synchronize = synchronize
