"""The keys of `data:` and `model:`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from orchestration import Argument, DataSettings, Location, NameOrFolder, Settings, suggest

Task = Literal["segmentation", "classification", "regression"]
Normalisation = Literal["auto", "dataset", "zscore", "zscore_nonzero", "zscore_positive", "rescale", "none"]

RESNETS = {
    "resnet10": ("basic", [1, 1, 1, 1]),
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}
DENSENETS = {f"densenet{layers}": f"DenseNet{layers}" for layers in (121, 169, 201, 264)}
VGGS = {"vgg11": [1, 1, 2, 2, 2], "vgg13": [2, 2, 2, 2, 2], "vgg16": [2, 2, 3, 3, 3], "vgg19": [2, 2, 4, 4, 4]}
CLASSIFIERS = (*RESNETS, *DENSENETS, *VGGS)
SEGMENTERS = ("unet", "resunet", "attention_unet", "segresnet", "unetr")
# Each task's losses, with their terms. The first is its default.
LOSSES: dict[str, dict[str, tuple[str, ...]]] = {
    "segmentation": {
        "dice_ce": ("dice", "cross_entropy"),
        "dice_focal": ("dice", "focal"),
        **{name: (name,) for name in ("dice", "cross_entropy", "focal", "tversky", "mse")},
    },
    "classification": {name: (name,) for name in ("cross_entropy", "focal", "mse")},
    "regression": {name: (name,) for name in ("mse", "l1")},
}


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("should be [low, high]")
    return bounds


_ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Names = Annotated[list[str], _ONE_OR_MANY]
Size = Annotated[list[Annotated[int, Field(gt=0, le=16384)]], _ONE_OR_MANY, Field(min_length=1, max_length=3)]
Spacing = Annotated[list[PositiveFloat], _ONE_OR_MANY, Field(min_length=1, max_length=3)]
Bounds = Annotated[tuple[float, float], AfterValidator(_rising)]
Percent = Annotated[float, Field(ge=0, le=100)]


class Columns(Settings):
    """What the manifest's columns hold. Those left out are known by their headers."""

    subject: str | None = None
    channels: Names | None = None
    mask: str | None = None
    values: Names | None = None


class FixedScale(Settings):
    """What to subtract, and then to divide by: one number, or one for each channel."""

    mean: Annotated[list[float], _ONE_OR_MANY] = Field([0.0])
    std: Annotated[list[PositiveFloat], _ONE_OR_MANY] = Field([1.0])


class Preparation(Settings):
    """What is done once to each image, in this order."""

    crop: bool = False  # to the box around the voxels that aren't zero
    threshold: Bounds | None = None  # what lies outside becomes zero
    clip: Bounds | None = None
    clip_percentiles: Annotated[tuple[Percent, Percent], AfterValidator(_rising)] | None = None
    normalise: Normalisation | FixedScale = "auto"
    spacing: Spacing | None = None
    resize: Size | None = None

    @model_validator(mode="after")
    def _one_grid(self) -> Self:
        if self.spacing and self.resize:
            raise ValueError("has both spacing and resize; keep one")
        return self


class Augmentation(Settings):
    """Its further keys go to MONAI's transform."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Argument]
    prob: float = Field(0.5, ge=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _bare_chance(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {} if value is None or value is True else {"prob": value}


class ImageSettings(Preparation, DataSettings):
    task: Task | Literal["auto"] = "auto"
    columns: Columns = Columns()
    classes: Annotated[list[str], Field(min_length=1)] | None = None
    patch_size: Size | None = None
    patches_per_image: int = Field(1, gt=0, le=10_000)
    patch_sampler: Literal["uniform", "label"] = "uniform"
    augment: dict[str, Augmentation] = Field({})

    @field_validator("classes", mode="before")
    @classmethod
    def _joined_as_text(cls, classes: Any) -> Any:
        if not isinstance(classes, list):
            return classes
        return ["||".join(map(str, entry)) if isinstance(entry, list) else entry for entry in classes]

    @field_validator("augment", mode="before")
    @classmethod
    def _bare_names(cls, names: Any) -> Any:
        is_a_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
        return dict.fromkeys(names) if is_a_list else {names: None} if isinstance(names, str) else names or {}


class ManifestSettings(ImageSettings):
    train: Location


class NetworkSettings(Settings):
    code_keys = ("network", "loss")

    network: str = "auto"
    filters: PositiveInt = 16  # in the first layer
    depth: int = Field(4, ge=3, le=8)  # the levels of a U-Net
    norm: Literal["auto", "instance", "batch", "group", "none"] = "auto"
    dropout: float = Field(0.0, ge=0, lt=1)
    network_args: dict[str, Argument] = Field({})
    loss: str = "auto"
    loss_args: dict[str, Argument] = Field({})
    window: Size | None = None
    overlap: float = Field(0.25, ge=0, lt=1)
    blend: Literal["gaussian", "constant"] = "gaussian"
    mirror: Annotated[list[NonNegativeInt], _ONE_OR_MANY] = Field([])  # scores are averaged over flips of these axes
    hausdorff: bool = False
    backbone: NameOrFolder | None = None  # a pretrained timm model, in place of a network
    revision: str | None = None
    freeze: bool = False
    input_size: int | None = Field(None, ge=8, le=16384)  # the longer side of the backbone's images

    def hub_models(self) -> dict[str, str]:
        if not self.backbone or isinstance(self.backbone, Location):
            return {}
        return {"revision": self.backbone if "/" in self.backbone else f"timm/{self.backbone}"}

    @model_validator(mode="after")
    def _network_or_backbone(self) -> Self:
        if self.backbone and (self.network, self.norm) != ("auto", "auto"):
            raise ValueError("has a backbone, which takes the place of network and norm; keep one")
        if not self.backbone and (self.revision or self.freeze or self.input_size):
            raise ValueError("needs a backbone for revision, freeze and input_size")
        return self

    @field_validator("network", "loss")
    @classmethod
    def _known_or_code(cls, name: str, field: ValidationInfo) -> str:
        losses = [loss for losses in LOSSES.values() for loss in losses]
        known = ["auto", *(losses if field.field_name == "loss" else [*SEGMENTERS, *CLASSIFIERS])]
        if not set(name) & {".", ":"} and (name := name.lower()) not in known:
            raise ValueError(f"'{name}' is unknown. {suggest(name, known)} Or give a dotted path")
        return name
