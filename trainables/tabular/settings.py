"""The keys of `model:`."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from orchestration import Settings

KEYS_OF = {"mlp": ("hidden", "activation", "norm"), "ensemble": ("members", "width", "depth")}


class NetworkSettings(Settings):
    # Stored models without this key are MLPs. For a file without it, `Tabular.defaults` chooses.
    network: Literal["ensemble", "mlp"] | None = "mlp"
    dropout: float = Field(0.0, ge=0, lt=1)
    embedding: PositiveInt = 8  # the width of each categorical column

    members: PositiveInt = 8
    width: PositiveInt = 96
    depth: PositiveInt = 3

    hidden: list[PositiveInt] = Field([64, 64])
    activation: Literal["relu", "gelu", "silu", "tanh"] = "relu"
    norm: Literal["none", "batch", "layer"] = "none"

    @model_validator(mode="after")
    def _keys_suit_the_network(self) -> Self:
        if self.network and "network" in self.model_fields_set:
            other = "mlp" if self.network == "ensemble" else "ensemble"
            for key in self.dump(include=set(KEYS_OF[other]), exclude_defaults=True):
                raise ValueError(
                    f"has {key}, which is a key of the network '{other}', and this is the '{self.network}'"
                )
        return self
