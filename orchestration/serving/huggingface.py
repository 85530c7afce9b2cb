"""A trained model as a folder for `from_pretrained`, which is loaded and compared before it is kept."""

import importlib.util
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from orchestration.errors import InputError, how_to_install
from orchestration.serving.model import TrainedModel

_OTHERWISE = "Use --format mlflow or safetensors."


def save_huggingface(model: TrainedModel, path: Path) -> None:
    if not importlib.util.find_spec("transformers"):
        raise InputError(f"This format {how_to_install('huggingface')}")
    import transformers

    transformers.logging.disable_progress_bar()
    network: Any
    network, tokenizer = (
        model.trainable.huggingface(model.module, model.info) if model.has("huggingface") else (model.module, None)
    )
    has_adapters = hasattr(network, "get_base_model") and hasattr(network, "peft_config")
    base = network.get_base_model() if has_adapters else network
    if not isinstance(base, transformers.PreTrainedModel):
        raise InputError(
            f"Only a Transformers or peft model has this format, and this one is a {type(base).__name__}. "
            f"{_OTHERWISE} If it only wraps such a model, return that from the trainable's huggingface()."
        )
    expected = _sample_output(network.eval())
    if has_adapters:
        if not hasattr(network, "merge_and_unload"):
            raise InputError(f"This kind of adapter can't be merged into its model. {_OTHERWISE}")
        with warnings.catch_warnings(action="ignore"):
            network = network.merge_and_unload()
    _name_classes(network.config, model.info.get("classes"))
    network.save_pretrained(path)
    if (tokenizer := tokenizer or _tokenizer_of(model, network)) is not None:
        tokenizer.save_pretrained(path)

    loaded, report = type(network).from_pretrained(path, dtype=network.dtype, output_loading_info=True)
    if misfits := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise InputError(f"The model differs from what its configuration builds, in {misfits[0]}. {_OTHERWISE}")
    if expected is not None:
        found = _sample_output(loaded)
        allowed = (1e-3 if network.dtype.itemsize >= 4 else 5e-2) * expected.abs().max()
        if found is None or found.shape != expected.shape or (found - expected).abs().max() > allowed:
            raise InputError(f"The model that from_pretrained loads predicts differently. {_OTHERWISE}")


def _sample_output(network: Any) -> torch.Tensor | None:
    """For a few made-up tokens. None for a model that takes something else."""
    with suppress(Exception), torch.no_grad():
        inputs = {"input_ids": (tokens := torch.arange(3, 11)[None]), "attention_mask": torch.ones_like(tokens)}
        inputs |= {"decoder_input_ids": tokens} if network.config.is_encoder_decoder else {}
        return network(**inputs)[0].float()
    return None


def _name_classes(config: Any, classes: list[Any] | None) -> None:
    if classes and len(classes) == config.num_labels:
        config.id2label = dict(enumerate(map(str, classes)))
        config.label2id = {name: number for number, name in config.id2label.items()}


def _tokenizer_of(model: TrainedModel, network: Any) -> Any:
    """One that the trainable holds, which may have added tokens, or else the pretrained model's."""
    import transformers

    kinds = (transformers.ProcessorMixin, transformers.PreTrainedTokenizerBase, transformers.ImageProcessingMixin)
    held = [getattr(model.trainable, name, None) for name in dir(model.trainable)]
    if found := [one for kind in kinds for one in held if isinstance(one, kind)]:
        return found[0]
    with suppress(Exception):  # it has none
        tokenizer = transformers.AutoProcessor.from_pretrained(network.name_or_path)
        # For a folder without a tokenizer, Transformers makes one that has only the special tokens.
        is_empty = hasattr(tokenizer, "all_special_ids") and len(tokenizer) <= len(tokenizer.all_special_ids) + 1
        return None if is_empty else tokenizer
    return None
