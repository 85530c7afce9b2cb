"""Models and tokenizers from Hugging Face, and LoRA adapters on them."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt
from torch import nn

from orchestration import Location, SettingError, Settings, how_to_install, suggest

# Defaults for `optimizer.lr`. AdamW's own 1e-3 would undo what the model has learnt.
WHOLE_RATE, LORA_RATE = 5e-5, 5e-4


class Lora(Settings):
    rank: PositiveInt = 8
    alpha: PositiveFloat = 16  # an adapter's output is scaled by alpha / rank
    dropout: float = Field(0.0, ge=0, lt=1)
    # The endings of layers' names. By default, all linear layers but the output.
    targets: Annotated[
        Annotated[list[str], Field(min_length=1)] | None,
        BeforeValidator(lambda names: [names] if isinstance(names, str) else names),
    ] = None


OptionalLora = Annotated[Lora | None, BeforeValidator(lambda on: {} if on is True else None if on is False else on)]


def on_the_hub(revision_key: str, name: str | None) -> dict[str, str]:
    """For `Settings.hub_models`."""
    return {revision_key: name} if name and not isinstance(name, Location) else {}


def load_model(kind: str, name: str, revision: str | None, **options: Any) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that start afresh."""
    with _loading("model.name", name) as transformers:
        model, report = getattr(transformers, kind).from_pretrained(
            name,
            revision=revision,
            dtype=torch.float32,
            use_safetensors=True,
            use_kernels=False,
            output_loading_info=True,
            **options,
        )
    fresh = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    if 2 * len(fresh) > len(model.state_dict()):
        raise SettingError("model.name", f"lacks most weights of a {type(model).__name__}, such as {fresh[0]}.")
    return model, fresh


def load_tokenizer(name: str, revision: str | None) -> Any:
    with _loading("data.tokenizer", name) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what Transformers makes where it finds no files
        raise SettingError("data.tokenizer", f"is needed, since {name} has no tokenizer.")
    return tokenizer


shared_tokenizer = functools.lru_cache(4)(load_tokenizer)


def require_fit(network: Any, vocabulary: int, longest: int, length_key: str) -> None:
    known = network.get_input_embeddings().num_embeddings
    if not known / 2 < vocabulary <= known:
        problem = f"has {vocabulary:,} tokens, and the model {known:,}."
        raise SettingError("data.tokenizer", f"{problem} Set it to {network.name_or_path}.")
    if longest > (most := getattr(network.config, "max_position_embeddings", None) or longest):
        raise SettingError(length_key, f"lets through {longest:,} tokens, and the model reads {most:,}. Lower it.")


def with_lora(network: Any, lora: Lora, leave_out: Sequence[nn.Module]) -> Any:
    """A peft model in which only the adapters learn."""
    try:
        import peft
        from transformers.pytorch_utils import Conv1D
    except ImportError:
        raise SettingError("model.lora", how_to_install("huggingface")) from None
    left_out = {module for part in leave_out for module in part.modules()}
    layers = [
        name for name, one in network.named_modules() if isinstance(one, nn.Linear | Conv1D) and one not in left_out
    ]
    chosen = {target: [name for name in layers if f".{name}".endswith(f".{target}")] for target in lora.targets or ()}
    for target in (target for target, names in chosen.items() if not names):
        hint = suggest(target, dict.fromkeys(name.rpartition(".")[2] for name in layers))
        raise SettingError("model.lora.targets", f"'{target}' names no linear layer that can have an adapter. {hint}")
    targets = [name for names in chosen.values() for name in names] or layers
    sizes: dict[str, Any] = {"r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout}
    config = peft.LoraConfig(target_modules=targets, **sizes)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
        return peft.get_peft_model(network, config)


@contextmanager
def _loading(key: str, name: str) -> Iterator[Any]:
    """Without a progress bar and a report on the weights for every trial."""
    try:
        import transformers
    except ImportError:
        raise SettingError(key, how_to_install("huggingface")) from None
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError) as error:
        raise SettingError(key, f"{name} can't be loaded: {str(error).strip().splitlines()[0]}") from None
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
