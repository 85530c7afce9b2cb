"""A pretrained model with a new head, of which all, the head, or the head and adapters learn."""

from typing import Any, Self

from pydantic import model_validator
from torch import Tensor, nn

from orchestration import NameOrFolder, Settings
from trainables.common.pretrained import OptionalLora, load_model, on_the_hub, require_fit, with_lora


class EncoderSettings(Settings):
    name: NameOrFolder = "sentence-transformers/all-MiniLM-L6-v2"
    revision: str | None = None
    freeze: bool = False
    lora: OptionalLora = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.freeze and self.lora:
            raise ValueError("has both freeze (only the head learns) and lora (adapters learn too); keep one")
        return self

    def hub_models(self) -> dict[str, str]:
        return on_the_hub("revision", self.name)


def classifier(settings: EncoderSettings, info: dict[str, Any]) -> nn.Module:
    network, fresh = load_model(
        "AutoModelForSequenceClassification",
        settings.name,
        settings.revision,
        num_labels=len(info["classes"]),
        problem_type="single_label_classification",
        ignore_mismatched_sizes=True,  # a head for other classes
    )
    require_fit(network, info["vocabulary"], info["max_tokens"], "data.max_tokens")
    if network.config.pad_token_id is None:  # a decoder finds a text's end by it
        network.config.pad_token_id = info["padding"]
    if not (settings.freeze or settings.lora):
        return network

    encoder = network.base_model
    # BERT's pooler is half of its head.
    head = [part for part in network.children() if part is not encoder]
    head += [part for name, part in encoder.named_children() if name == "pooler"]
    head += [network.get_submodule(name.rpartition(".")[0]) for name in fresh]
    if settings.lora:
        network = with_lora(network, settings.lora, leave_out=head)
    else:
        network.train()  # or the loop would take all of it for just loaded, and turn its dropout on
        encoder.requires_grad_(False).eval()
    for part in head:
        part.requires_grad_(True)
    return network


class Probabilities(nn.Module):
    """For ONNX."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        logits = self.network(**inputs).logits
        return {"prediction": logits.argmax(1), "probabilities": logits.softmax(1)}
