"""A GaNDLF configuration as the settings of an `imaging` experiment."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from orchestration.config import keys, yaml_text
from orchestration.errors import InputError

Changes = dict[str, Any]

_NETWORKS = {
    **{name: name for name in ("unet", "resunet", "unetr")},
    **{f"resnet{layers}": f"resnet{layers}" for layers in (18, 34, 50, 101, 152)},
    **{f"densenet{layers}": f"densenet{layers}" for layers in (121, 169, 201, 264)},
    **{f"vgg{layers}": f"vgg{layers}" for layers in (11, 13, 16, 19)},
    **dict.fromkeys(["resunet_multilayer", "residualunet", "residualunet_multilayer"], "resunet"),
    "unet_multilayer": "unet",
    "densenet": "densenet264",
    "vgg": "vgg19",
}
# Networks that we lack, with the nearest of ours.
_NEAREST_NETWORKS = {
    "dynunet": "unet",
    **{f"{kind}{gap}{name}": name for kind in ("deep", "light") for gap in ("", "_") for name in ("unet", "resunet")},
    **{f"imagenet_vgg{layers}{norm}": f"vgg{layers}" for layers in (11, 13, 16, 19) for norm in ("", "_bn")},
}
_LOSSES = {
    **{name: name for name in ("focal", "tversky", "mse", "l1")},
    **dict.fromkeys(["dc", "dice"], "dice"),
    **dict.fromkeys(["dcce", "dcce_logits"], "dice_ce"),
    **dict.fromkeys(["ce", "cel", "ce_logits"], "cross_entropy"),
    "dc_focal": "dice_focal",
}
_OPTIMIZERS = {
    name.lower(): name
    for name in ("SGD", "ASGD", "Adam", "AdamW", "Adamax", "Rprop", "Adadelta", "Adagrad", "RMSprop", "RAdam", "NAdam")
}
_OPTIMIZER_OPTIONS = ("weight_decay", "momentum", "dampening", "nesterov", "betas", "eps", "amsgrad", "alpha", "rho")
_PLATEAU = ("ReduceLROnPlateau", {"patience": 10, "factor": 0.1, "threshold": None, "cooldown": None, "min_lr": None})
# With the options that carry over, and values for those that torch needs.
_SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys(["plateau", "reduce_on_plateau", "reduce-on-plateau", "reduceonplateau"], _PLATEAU),
    **dict.fromkeys(["exp", "exponential"], ("ExponentialLR", {"gamma": 0.1})),
    "step": ("StepLR", {"step_size": 30, "gamma": 0.1}),
    "cosineannealinglr": ("CosineAnnealingLR", {"T_max": None, "eta_min": None}),
    **dict.fromkeys(
        ["cosineannealing", "cosineannealingwarmrestarts"],
        ("CosineAnnealingWarmRestarts", {"T_0": 5, "T_mult": None, "eta_min": None}),
    ),
}
_NORMALISERS: dict[str, Any] = {
    "normalize": "zscore",
    "normalize_nonzero": "zscore_nonzero",
    "normalize_nonzero_masked": "zscore_nonzero",
    "normalize_positive": "zscore_positive",
    "rescale": "rescale",
    "normalize_div_by_255": {"mean": 0, "std": 255},
    "normalize_standardize": {"mean": 127.5, "std": 127.5},
    "normalize_imagenet": {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]},
}
_AUGMENTATIONS = {name: name for name in ("flip", "affine", "elastic", "noise", "blur", "bias", "gamma", "kspace")}
_AUGMENTATIONS |= {"rotate_90": "rotate90"}
_ALWAYS_SCORED = {
    "segmentation": ("dice", "dice_per_label"),
    "classification": ("accuracy", "classification_accuracy", "balanced_accuracy", "auroc"),
    "regression": (),
}
_HAUSDORFF_95 = ("hausdorff95", "hd95", "hausdorff95_per_label", "hd95_per_label")
_SECTIONS_OF_NAMES = ("metrics", "data_preprocessing", "data_augmentation", "data_postprocessing")
_CLASSIFYING_LAYERS = ("logits", "classification")
_NOT_NEEDED = {
    "version": "it is GaNDLF's own",
    "modality": "it comes from the files",
    "model.dimension": "it comes from the images",
    "model.num_channels": "it comes from the manifest",
    "model.n_channels": "it comes from the manifest",
    "model.final_layer": "it follows from the task and the classes",
    "model.ignore_label_validation": "the mean Dice always leaves out the background",
    "data_preprocessing.to_canonical": "volumes are always turned to RAS",
    "data_preprocessing.rgba2rgb": "an alpha channel is always left out",
    "in_memory": "prepared images are always cached",
    "q_max_length": "patches are cut as they are needed",
}


class _Config:
    """A GaNDLF configuration. A key leaves `rest` only when its value is carried over, and what stays is reported."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.rest = dict(_leaves(values, ""))
        self.reasons = dict(_NOT_NEEDED)
        architecture, last = (str(self.rest.get(f"model.{key}")).lower() for key in ("architecture", "final_layer"))
        predicts_values = architecture.startswith(("vgg", "densenet", "resnet", "efficientnet", "brain_age"))
        predicts_values |= architecture.startswith("imagenet_") and architecture != "imagenet_unet"
        self.task = "segmentation"
        if predicts_values or last.startswith(_CLASSIFYING_LAYERS):
            # Cross-entropy takes raw scores, so there a missing last layer doesn't mean a regression.
            is_raw = last in ("none", "regression") and self.rest.get("loss_function") != "cel"
            self.task = "regression" if is_raw else "classification"
        tasks = {task: task for task in _ALWAYS_SCORED}
        self.task = self.choice("problem_type", tasks, f"the task is {self.task}") or self.task

    def take(self, key: str, default: Any = None) -> Any:
        value = self.rest.pop(key, None)
        return default if value is None else value

    def take_name(self, key: str) -> None:
        """For a key that counts by being there, as the names in a list of steps do."""
        if self.rest.get(key) in (None, "", True):
            self.take(key)
        self.reasons[key] = "as in GaNDLF, its name counts and its value doesn't"

    def report(self, key: str, what_happens: str) -> None:
        """For a key that is carried over only in part, or whose default is."""
        self.rest.setdefault(key, None)
        self.reasons[key] = what_happens

    def number(self, key: str, default: Any = None) -> Any:
        value = self.take(key, default)
        if value is not None and type(value) not in (int, float):
            raise InputError(f"{key} should be a number, but is {value!r:.80}.")
        return value

    def choice(self, key: str, known: dict[str, Any], instead: str) -> Any:
        """Written as `key: name` or `key: {type: name}`."""
        key = f"{key}.type" if f"{key}.type" in self.rest else key
        if key not in self.rest:
            return None
        if (name := str(self.rest[key]).lower()) in known:
            del self.rest[key]
        self.reasons[key] = f"there is no '{name}'; {instead}"
        return known.get(name)

    def names_in(self, section: str) -> list[str]:
        inside = (key.removeprefix(f"{section}.") for key in self.rest if key.startswith(f"{section}."))
        return list(dict.fromkeys(key.partition(".")[0] for key in inside))

    def present(self, pairs: dict[str, str]) -> Changes:
        return {ours: value for theirs, ours in pairs.items() if (value := self.take(theirs)) is not None}


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if key in _SECTIONS_OF_NAMES and isinstance(value, list | str) and str(value).lower() not in ("", "none"):
        entries = value if isinstance(value, list) else [value]
        value = {name: arguments for entry in entries for name, arguments in _as_section(entry).items()}
    if isinstance(value, dict) and value:
        for name, part in value.items():
            yield from _leaves(part, f"{key}.{name}".lstrip("."))
    else:  # GaNDLF reads YAML 1.1, and takes the word None for no value
        words = {"none": None, "yes": True, "on": True, "no": False, "off": False}
        yield key, words.get(value.lower(), value) if isinstance(value, str) else None if value == {} else value


def _as_section(entry: Any) -> dict[str, Any]:
    return entry if isinstance(entry, dict) else {str(entry): None}


def convert(values: Any) -> tuple[dict[str, Any], list[str]]:
    """The settings, and a line for each key that isn't carried over as it was."""
    if not isinstance(values, dict) or not isinstance(values.get("model"), dict) or "trainable" in values:
        raise InputError("should be a GaNDLF configuration, with a `model` section.")
    if values.get("differential_privacy"):
        raise InputError("differential_privacy isn't supported. Take it out only if the model needs no such guarantee.")
    config = _Config(values)
    for section in _SECTIONS_OF_NAMES:
        config.take_name(section)
    changes: Changes = {"trainable": "imaging", "data.train": "train.csv", "data.task": config.task}
    parts: list[Callable[[_Config], Changes]] = [_folds, _patches, _preprocessing, _augmentation, _model, _loss]
    for part in [*parts, _metrics, _optimization, _loop]:
        changes |= part(config)
    reasons = {key: config.reasons.get(key) or _NOT_NEEDED.get(key.partition(".")[0]) for key in config.rest}
    left = [f"{key}: {reason or 'it has no counterpart'}" for key, reason in reasons.items()]
    return keys.with_values({}, changes), left


def _folds(config: _Config) -> Changes:
    """A negative number runs only the first of so many folds."""
    changes: Changes = {}
    for theirs, split, ours in (("validation", "val", "folds"), ("testing", "test", "test_folds")):
        count = config.number(f"nested_training.{theirs}", -5)
        if count > 1:
            changes[f"replicates.{ours}"] = count
        elif count < -1:
            changes[f"data.{split}"] = {"fold": 0, "of": -count}
        elif split == "val":
            config.report("nested_training.validation", "data.val's default share is held out all the same")
    config.reasons["nested_training.stratified"] = "splits are stratified for classification, and only then"
    return changes


def _patches(config: _Config) -> Changes:
    changes = config.present({"patch_size": "data.patch_size"})
    changes["data.patches_per_image"] = config.number("q_samples_per_volume", 10)
    samplers = {"uniform": "uniform"} | ({"label": "label"} if config.task == "segmentation" else {})
    if "label" in config.names_in("patch_sampler"):  # as in {label: {padding_type: constant}}
        config.take_name("patch_sampler.label")
        config.rest.setdefault("patch_sampler", "label")
    if config.choice("patch_sampler", samplers, "patches are uniform") == "label":
        changes["data.patch_sampler"] = "label"
    if config.task == "segmentation" and config.take("patch_sampler.biased_sampling"):
        changes["data.balanced_sampling"] = True
    blends = {"average": "constant", "hann": "gaussian"}
    if blend := config.choice("inference_mechanism.grid_aggregator_overlap", blends, "windows blend as a Gaussian"):
        changes["model.blend"] = blend
    overlap, size = config.rest.get("inference_mechanism.patch_overlap"), changes.get("data.patch_size")
    if isinstance(overlap, int) and isinstance(size, list) and all(isinstance(side, int) for side in size):
        sides = [side for side in size if side > max(1, overlap)]
        if sides:
            changes["model.overlap"] = round(config.take("inference_mechanism.patch_overlap") / max(sides), 4)
    return changes


def _preprocessing(config: _Config) -> Changes:
    changes: Changes = {"data.normalise": "none"}
    for name in config.names_in("data_preprocessing"):
        key, is_regridded = f"data_preprocessing.{name}", {"data.spacing", "data.resize"} & set(changes)
        normaliser = _NORMALISERS.get(name.lower()) or _NORMALISERS.get(f"normalize_{name.lower()}")
        limit = {"threshold": "data.threshold", "clip": "data.clip", "clamp": "data.clip"}.get(name)
        if normaliser and changes["data.normalise"] == "none":
            changes["data.normalise"] = normaliser
            config.take_name(key)
        elif normaliser:
            config.reasons[key] = "only the first normalisation applies"
        elif limit and limit not in changes:
            changes[limit] = [config.number(f"{key}.min", -1e30), config.number(f"{key}.max", 1e30)]
        elif name == "resample" and not is_regridded:
            changes |= config.present({f"{key}.resolution": "data.spacing"})
        elif name in ("resize", "resize_image") and not is_regridded:
            changes |= config.present({key: "data.resize"})
        elif name == "crop_external_zero_planes":
            changes["data.crop"] = config.take(key, True)
    return changes


def _augmentation(config: _Config) -> Changes:
    changes: Changes = {}
    usual = config.number("data_augmentation.default_probability", 0.5)
    for name in filter(_AUGMENTATIONS.__contains__, config.names_in("data_augmentation")):
        key, ours = f"data_augmentation.{name}", f"data.augment.{_AUGMENTATIONS[name]}"
        config.take_name(key)
        changes[f"{ours}.prob"] = config.number(f"{key}.probability", usual)
        if name == "flip" and isinstance(axes := config.rest.get(f"{key}.axis"), list):
            changes[f"{ours}.axes"] = config.take(f"{key}.axis")
            if config.rest.get("model.dimension") == 2:
                changes[f"{ours}.axes"] = [axis for axis in axes if axis != 2]
    return changes


def _model(config: _Config) -> Changes:
    theirs = str(config.rest.get("model.architecture")).lower()
    network = config.choice("model.architecture", _NETWORKS, "the task's default network takes its place")
    if theirs in _NEAREST_NETWORKS:
        network = _NEAREST_NETWORKS[theirs]
        weights = ", without pretrained weights; see model.backbone" if theirs.startswith("imagenet") else ""
        config.report("model.architecture", f"there is no '{theirs}'; {network} takes its place{weights}")
    changes: Changes = {"model.network": network} if network else {}
    norms = {"batch": "batch", "instance": "instance"}
    if network and network.startswith("vgg"):
        changes |= {"model.filters": 64, "model.dropout": 0.5}
        config.reasons["model.base_filters"] = "as in GaNDLF, a VGG starts with 64"
        norms["none"] = "none"
    else:
        changes |= config.present({"model.base_filters": "model.filters"})
        changes |= config.present({"model.depth": "model.depth"} if network and network.endswith("unet") else {})
    if norm := config.choice("model.norm_type", norms, "the default is used"):
        changes["model.norm"] = norm
        config.reasons["model.batch_norm"] = "model.norm_type decides"
    elif "none" in norms and "model.batch_norm" in config.rest:
        changes["model.norm"] = "batch" if config.take("model.batch_norm") else "none"
    if config.task != "regression" and (classes := config.take("model.class_list")):
        changes["data.classes"] = _classes(classes) if isinstance(classes, str) else classes
    if config.take("model.amp"):
        changes["trainer.precision"] = "bf16"
        config.report("model.amp", "bf16 takes the place of fp16")
    return changes


def _classes(text: str) -> Any:
    """GaNDLF evaluates the text as Python. Its samples show a list, and a range."""
    if found := re.fullmatch(r"\[\*range\((\d{1,4}(?:,\d{1,4})?(?:,[1-9]\d{0,3})?)\)\]", text.replace(" ", "")):
        return list(range(*map(int, found[1].split(","))))
    return yaml_text.parse(text, "model.class_list")[0]


def _loss(config: _Config) -> Changes:
    changes: Changes = {}
    for name in config.names_in("loss_function")[:1]:  # as in {focal: {gamma: 2}}
        config.take_name(f"loss_function.{name}")
        config.rest["loss_function"] = name
        changes |= config.present({"loss_function.focal.gamma": "model.loss_args.gamma"} if name == "focal" else {})
    if loss := config.choice("loss_function", _LOSSES, "the task's default loss takes its place"):
        changes["model.loss"] = loss
    if config.task != "regression" and config.take("weighted_loss"):
        changes["data.weighted_loss"] = True
    return changes


def _metrics(config: _Config) -> Changes:
    changes: Changes = {}
    for name in config.names_in("metrics"):
        key = f"metrics.{name}"
        if name in (*_HAUSDORFF_95, "hausdorff") and config.task == "segmentation":
            changes["model.hausdorff"] = True
            config.reasons[key] = "its 95th percentile takes its place"
        elif name in ("f1", "recall") and config.task == "classification":
            config.reasons[key] = "it is scored for the second of two classes, or as the plain mean over more"
        if name in (*_ALWAYS_SCORED[config.task], *(_HAUSDORFF_95 if "model.hausdorff" in changes else ())):
            config.take_name(key)
    return changes


def _optimization(config: _Config) -> Changes:
    rate = config.number("learning_rate", 1e-3)
    name = config.choice("optimizer" if "opt" not in config.rest else "opt", _OPTIMIZERS, "Adam takes its place")
    changes: Changes = {"optimizer.name": name or "Adam", "optimizer.lr": rate}
    changes |= config.present({f"optimizer.{key}": f"optimizer.{key}" for key in _OPTIMIZER_OPTIONS if name})
    known: dict[str, Any] = _SCHEDULERS | {"triangle": ("triangle", {})}
    if not (found := config.choice("scheduler", known, "the rate is constant")):
        return changes
    kind, options = found
    has_period = (period := config.rest.get("scheduler.step_size")) and not (isinstance(period, float) and period < 1)
    if not has_period:  # GaNDLF fills in a fifth of the learning rate
        config.rest.pop("scheduler.step_size", None)
    section: Changes = {"name": kind} | {key: config.take(f"scheduler.{key}", usual) for key, usual in options.items()}
    if kind == "triangle" and has_period:
        # It multiplies the rate by a factor that first falls from max_lr to min_lr.
        start, turn = (
            rate * config.number(f"scheduler.{key}_lr", default) for key, default in (("max", 1), ("min", 1e-3))
        )
        section = {"name": "CyclicLR", "base_lr": start, "max_lr": turn, "cycle_momentum": False}
        section |= {"step_size_up": config.number("scheduler.step_size"), "interval": "validation"}
    elif not has_period and (period is not None or kind == "triangle"):
        instead = "the rate rises and falls once" if kind == "triangle" else "any period is the default"
        config.report("scheduler.step_size", f"it isn't a number of epochs, so {instead}")
    return changes | {"lr_scheduler": {key: value for key, value in section.items() if value is not None}}


def _loop(config: _Config) -> Changes:
    changes = {
        "trainer.epochs": config.number("num_epochs", 100),
        "trainer.batch_size": config.number("batch_size", 1),
        "trainer.patience": config.number("patience", 100) + 1,  # it stops when the wait exceeds its patience
        **config.present({"determinism": "trainer.deterministic", "q_num_workers": "trainer.loader_workers"}),
    }
    config.rest["clip_mode"] = config.rest.get("clip_mode") or "norm"
    if mode := config.choice("clip_mode", {"norm": "norm", "value": "value"}, "gradients aren't clipped"):
        changes |= config.present({"clip_grad": f"trainer.clip_{mode}"})
    return changes | {"objective.metric": "val/loss"}
