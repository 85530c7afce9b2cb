import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from orchestration import Figure, File, Graph, Output, SettingError, Splits, Trainable, class_columns, confusion_matrix
from trainables.common.by_name import Weights, moved_by_name
from trainables.common.metrics import classification_metrics
from trainables.imaging.data import load_splits, read_new, read_request, request_schema
from trainables.imaging.datasets import Whole
from trainables.imaging.losses import Loss
from trainables.imaging.mask_files import mask_file
from trainables.imaging.metrics import MaskScores, value_metrics
from trainables.imaging.networks import VOXELS_AT_ONCE, Network
from trainables.imaging.outputs import OneWindow, Outputs
from trainables.imaging.pictures import slices
from trainables.imaging.settings import ImageSettings, ManifestSettings, NetworkSettings

_VOXELS_FOR_LOSS = 2**22
_VOXELS_IN_A_BATCH = 2**19
_HEAD_RATE, _BACKBONE_RATE = 3e-3, 3e-4


class Imaging(Trainable):
    Data: ClassVar[type[ImageSettings]] = ManifestSettings
    Model = NetworkSettings
    loss_is_per_sample = True

    @classmethod
    def defaults(cls, data: Any, model: NetworkSettings) -> Mapping[str, Any]:
        return {"optimizer.lr": _HEAD_RATE if model.freeze else _BACKBONE_RATE} if model.backbone else {}

    def data(self, settings: Any) -> Splits:
        return load_splits(settings.train, settings, self.fitted, self.inherited)

    def model(self, settings: NetworkSettings, data: Splits) -> nn.Module:
        self.info, self.task, self.hausdorff = data.info, data.info["task"], settings.hausdorff
        self.outputs, self.criterion = Outputs(data.info), Loss(settings, data)
        # Small images are scored many at a time, and large ones singly.
        self.val_batch_size = max(1, min(256, VOXELS_AT_ONCE // math.prod(data.info["usual_shape"])))  # type: ignore[misc]
        return Network(settings, data.info)

    def adapt(self, weights: Weights, model: Network, old: dict[str, Any], new: dict[str, Any]) -> Weights:
        if not (classes := new.get("classes")) or len(classes) != len(old.get("classes", ())):
            return weights
        wider = functools.partial(Network, model.settings, new | {"classes": [*classes, ""]})
        return moved_by_name(weights, model, wider, old["classes"], classes)

    def default_batch_size(self, data: Splits) -> int:
        fitting = min(64, max(2, _VOXELS_IN_A_BATCH // math.prod(data.info["patch_size"])))
        return 2 ** int(math.log2(fitting))

    def collate(self, samples: list[Any]) -> Any:
        return samples if isinstance(samples[0], Whole) else default_collate(samples)

    def loss(self, model: Network, batch: list[Tensor]) -> Tensor:
        images, target = batch
        return self.criterion(model(images), self.outputs.as_scores(target))

    def evaluate(self, model: Network, batch: list[Any]) -> Output:
        each = self._scores(model, batch)
        if self.task == "segmentation":
            pairs = list(zip(each, batch, strict=True))
            losses = [self._whole_loss(predicted, sample.target) for predicted, sample in pairs]
            return Output(torch.stack(losses).mean(), [self.outputs.mask(*pair) for pair in pairs], batch)
        scores, target = torch.stack(each), torch.stack([sample.target for sample in batch])
        loss = self.criterion(scores, self.outputs.as_scores(target))
        if self.task == "classification":
            return Output(loss, scores.softmax(1), target)
        # Without their mean, so that large values lose no precision in the metrics' sums.
        return Output(loss, scores * self.outputs.scale.float(), (target - self.outputs.mean).float())

    def metrics(self, data: Splits) -> Mapping[str, Any]:
        if data.info["task"] != "segmentation":
            return classification_metrics(len(data.info["classes"])) if "classes" in data.info else value_metrics()
        names = [
            "dice",
            *(["hausdorff95"] if getattr(self, "hausdorff", False) else []),
        ]  # it may be asked before `model`
        return {name: MaskScores(data.info, name) for name in names}

    def figures(self, model: Network, data: Splits, batches: Iterable[list[Whole]]) -> list[Figure]:
        if self.task == "regression":
            return []
        scored = (pair for batch in batches for pair in zip(self._scores(model, batch), batch, strict=True))
        if self.task == "segmentation":
            return slices(((sample, self.outputs.mask(scores, sample)) for scores, sample in scored), self.info)
        predicted, true = zip(*((scores.argmax(), sample.target) for scores, sample in scored), strict=True)
        return confusion_matrix(torch.stack(predicted), torch.stack(true), self.info["classes"])

    def predict(self, model: Network, batch: list[Whole]) -> Mapping[str, Any]:
        if not isinstance(batch[0], Whole):
            raise SettingError("inference.split", "has to be val, since the training data is random patches.")
        each, subjects = self._scores(model, batch), {"subject": [s.case.subject or s.case.name for s in batch]}
        if self.task == "segmentation":
            return subjects | {"prediction": [self._file(*pair) for pair in zip(each, batch, strict=True)]}
        if self.task == "classification":
            return subjects | class_columns(torch.stack(each).softmax(1), _typed(self.info["classes"]))
        values, names = self.outputs.values(torch.stack(each)).T, self.info["columns"]["values"]
        columns = ["prediction"] if len(names) == 1 else [f"prediction_{name}" for name in names]
        return subjects | dict(zip(columns, values, strict=True))

    def read(self, location: str, settings: Any, info: dict[str, Any], labelled: bool) -> Any:
        return read_new(location, info, labelled)

    def schema(self, info: dict[str, Any], labelled: bool) -> pa.Schema:
        return request_schema(info)

    def encode(self, table: pa.Table, info: dict[str, Any], labelled: bool) -> Any:
        return read_request(table, info)

    def graph(self, model: Network, info: dict[str, Any]) -> Graph:
        example = torch.randn(2, sum(info["channels"]), *info["patch_size"])
        return Graph(OneWindow(model, self.outputs, self.criterion), {"prepared_image": example})

    def _whole_loss(self, scores: Tensor, mask: Tensor) -> Tensor:
        """A loss makes several copies of its scores, so a large image gets it from a regular grid of its voxels."""
        grid = (slice(None, None, math.ceil((mask.numel() / _VOXELS_FOR_LOSS) ** (1 / mask.dim()))),) * mask.dim()
        return self.criterion(scores[None, :, *grid], self.outputs.as_scores(mask[None, *grid]))

    @staticmethod
    def _scores(model: Network, batch: list[Whole]) -> list[Tensor]:
        return model.whole([sample.image for sample in batch])

    def _file(self, scores: Tensor, sample: Whole) -> File:
        labels, source = self.outputs.labels[self.outputs.mask(scores, sample).int()], sample.case.channels[0]
        assert source
        ending, content = mask_file(labels.cpu().numpy(), source, sample.placement.dicom_affine)
        return File(sample.case.name + ending, content)


def _typed(classes: list[str]) -> list[Any]:
    """Whole numbers come back as numbers."""
    return [int(name) for name in classes] if all(name.removeprefix("-").isdecimal() for name in classes) else classes
