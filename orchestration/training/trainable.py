"""The contract between a researcher's code and the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from torch import Tensor, device, nn, zeros

from orchestration import devices
from orchestration.config.experiment import Experiment
from orchestration.config.values import DataSettings, Settings
from orchestration.data.datasets import Splits
from orchestration.data.transfer import to_device
from orchestration.errors import InputError
from orchestration.figures import Figure
from orchestration.training.actor_learner.actor import Actor
from orchestration.training.model.modes import for_training, noting_eval_calls
from orchestration.training.model.ownership import with_own_memory

if TYPE_CHECKING:
    import pyarrow as pa
    from torchmetrics import Metric


class Output(NamedTuple):
    """A batch's loss, with what metrics need."""

    loss: Tensor  # the mean over the batch
    prediction: Any = None  # each metric is updated with (prediction, target)
    target: Any = None
    weight: Tensor | float | None = None  # how many things the mean is over, if not samples: tokens, say
    log: Mapping[str, Tensor | float] | None = None  # further means to record


LossFunction = Callable[[Any, Any], Tensor | Output]


class Update(Protocol):
    """Makes one optimizer step on the current batch: forward, backward, clipping and all."""

    step: int  # how many steps came before this one

    def __call__(self, loss: LossFunction, optimizer: str = "main") -> None: ...


class File(NamedTuple):
    """A prediction that is a file, such as a mask. It is written beside the table, which gets its path."""

    name: str
    content: bytes


class Graph(NamedTuple):
    """What ONNX export traces: `module(**inputs)` gives a dict of tensors."""

    module: nn.Module
    inputs: dict[str, Tensor]  # made-up values, with at least 2 along each axis that can vary
    varying: Mapping[str, Mapping[int, str]] | None = None  # those axes, by input; by default the first, "batch"


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Trainable(ABC):
    """Say what the data, the model and the loss are, in plain single-device PyTorch. The rest is optional."""

    Data: ClassVar[type[DataSettings]] = DataSettings  # the keys of `data:`
    Model: ClassVar[type[Settings]] = Settings  # the keys of `model:`
    val_batch_size: ClassVar[int | None] = None  # the default for `trainer.val_batch_size`
    loss_is_per_sample: ClassVar[bool] = False  # no sample affects another's loss, so a batch may be split to fit
    search_space: ClassVar[Mapping[str, Any]] = {}  # for a `search` without one, if a package offers this by name
    fitted: dict[str, Any] | None = None  # in `data()` for a further source: the first one's `Splits.info`
    inherited: dict[str, Any] | None = None  # in `data()`: that of the model in `pretrained` or `resume_from`
    acting_at: tuple[int, dict[str, float]] = (0, {})  # the learner's step and psi, for `act` on held-out data
    _model_device: device = devices.CPU

    @abstractmethod
    def data(self, settings: Any) -> Any:
        """A Dataset or a table, or Splits of them. A worker calls this once and shares it among trials."""

    @abstractmethod
    def model(self, settings: Any, data: Splits) -> nn.Module:
        """A new model. Several networks go in one `nn.ModuleDict`."""

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> Tensor | Output:
        """The mean loss over a batch."""

    def head(self, settings: Any, data: Splits) -> nn.Module:
        """With Tasks, a new module for the task whose data this is. `model()` is then what all tasks share."""
        return nn.Identity()

    def act(self, model: Any, batch: Any, actor: Actor) -> Any:
        """Makes a training batch into experience, which `loss` then gets in its place. None if there is none."""
        raise NotImplementedError

    def evaluate(self, model: Any, batch: Any) -> Tensor | Output:
        """The same for a validation or test batch. With `act`, the loss of the experience that it makes."""
        if not overrides(self, "act"):
            return self.loss(model, batch)
        experience = self.act(model, batch, Actor(-1, *self.acting_at, {}, {}))
        if experience is None:
            return Output(zeros(()), weight=0)
        return self.loss(model, to_device(experience, self._model_device))

    def metrics(self, data: Splits) -> Mapping[str, Metric]:
        """Metrics by name, for the prediction and target in each validation batch's Output."""
        return {}

    @classmethod
    def defaults(cls, data: Any, model: Any) -> Mapping[str, Any]:
        """Values for dotted keys that the file leaves out, such as `optimizer.lr`, given a trial's two sections."""
        return {}

    def default_batch_size(self, data: Splits) -> int | None:
        """For a file without `trainer.batch_size`, where the usual 64 won't do."""
        return None

    def default_training(self, data: Splits, experiment: Experiment) -> Mapping[str, Any]:
        """Like `defaults`, for values that depend on the data, such as `trainer.steps`. All trials get the same."""
        return {}

    def collate(self, samples: list[Any]) -> Any:
        """Joins samples into a batch; by default, as torch's DataLoader does."""
        from torch.utils.data import default_collate

        return default_collate(samples)

    def parameters(self, model: Any) -> Mapping[str, Iterable[nn.Parameter]]:
        """The parameters of each optimizer, by the optimizer's name."""
        return {"main": model.parameters()}

    def step(self, model: Any, update: Update) -> None:
        """One training step. Call `update` for each optimizer, and update an EMA afterwards."""
        update(self.loss)

    def state(self, model: Any) -> Mapping[str, Stateful]:
        """Further objects to checkpoint. Called once, when the model is ready and on its device."""
        return {}

    def evaluation_model(self, model: Any) -> nn.Module:
        """The model to validate and to hand on, such as an EMA copy."""
        return model

    def adapt(
        self, weights: dict[str, Tensor], model: Any, old: dict[str, Any], new: dict[str, Any]
    ) -> dict[str, Tensor]:
        """Rearranges the `pretrained` weights of a model or a head, given the `Splits.info` of then and of now."""
        return weights

    def figures(self, model: Any, data: Splits, batches: Iterable[Any]) -> Iterable[Figure]:
        """For the report, from the winning model and its validation batches."""
        return ()

    def baseline(self, data: Splits) -> nn.Module | None:
        """A model that ignores its input. It is scored like the winner, and shown beside it."""
        return None

    def warnings(self, data: Splits) -> Iterable[str]:
        """Doubts about the data, which are shown before training and in the report."""
        return ()

    # Using a trained model. `model()` has been called, but `data()` need not have been: keep fitted facts in `info`.

    def predict(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """Columns of tensors, lists or Files, for a batch that may have no labels. By default, from `evaluate`."""
        raise NotImplementedError

    def schema(self, info: dict[str, Any], labelled: bool) -> pa.Schema:
        """The columns that `encode` is given. In a CSV file, those declared as strings stay text."""
        raise NotImplementedError

    def encode(self, table: pa.Table, info: dict[str, Any], labelled: bool) -> Any:
        """Raw rows to a Dataset, by the saved preprocessing. It serves table files, and a served model's requests."""
        raise NotImplementedError

    def read(self, location: str, settings: Any, info: dict[str, Any], labelled: bool) -> Any:
        """A Dataset of new data in a file or folder, where that is not a table for `encode`."""
        raise NotImplementedError

    def graph(self, model: Any, info: dict[str, Any]) -> Graph:
        """For ONNX. By default, from a batch's tensors to the prediction."""
        raise NotImplementedError

    def huggingface(self, model: Any, info: dict[str, Any]) -> tuple[Any, Any]:
        """The Transformers or peft model to export, and its tokenizer or None. By default, the model itself."""
        raise NotImplementedError


class LossModule(nn.Module):
    """Makes a loss function a module's forward, so that DDP or FSDP sees every way in which it uses the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: LossFunction, batch: Any) -> Output:
        return as_output(loss(self.model, batch))


def build_model(
    trainable: Trainable, settings: Any, data: Splits, place: device, placing: Callable[[nn.Module], Any] | None = None
) -> nn.Module:
    """`placing` takes over giving the model memory of its own on the device."""
    trainable._model_device = place
    with noting_eval_calls() as chosen:
        model = trainable.model(settings, data)
    if not isinstance(model, nn.Module):
        raise TypeError(f"The trainable's model() should return an nn.Module, not {type(model).__name__}.")
    for helper in vars(trainable).values():
        if isinstance(helper, nn.Module):  # a loss with class weights, say
            helper.to(place)
    return placing(for_training(model, chosen)) if placing else with_own_memory(for_training(model, chosen)).to(place)


def metrics_on(place: device, trainable: Trainable, data: Splits) -> dict[str, Any]:
    if not hasattr(metrics := trainable.metrics(data), "items"):
        raise InputError('metrics() should give a dict, such as {"accuracy": Accuracy(...)}.')
    for name in (name for name, metric in metrics.items() if not isinstance(metric, nn.Module)):
        raise InputError(f"metrics() should give torchmetrics Metrics, and '{name}' isn't one.")
    return {name: metric.to(place) for name, metric in metrics.items()}


def overrides(trainable: Trainable, method: str) -> bool:
    return getattr(type(trainable), method) is not getattr(Trainable, method)


def as_output(returned: Any) -> Output:
    if isinstance(returned, Output) and returned.log and "loss" in returned.log:
        raise TypeError("Output.log can't have the key 'loss', which is the loss's own name.")
    output = returned if isinstance(returned, Output) else Output(returned)
    if not isinstance(output.loss, Tensor) or output.loss.dim():
        found = f"has shape {tuple(output.loss.shape)}" if isinstance(output.loss, Tensor) else None
        raise TypeError(
            "A loss should be one number in a tensor, or an orchestration.Output that holds one, "
            f"but this one {found or f'is a {type(output.loss).__name__}'}."
        )
    return output
