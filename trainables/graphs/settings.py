"""The keys of `data:` and `model:`."""

import importlib.util
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from orchestration import Argument, DataSettings, Location, Named, SettingError, Settings, how_to_install, suggest
from trainables.graphs.neighbourhoods import tree_size

NETWORKS = ("gcn", "gat", "gin", "sage", "appnp", "connectome")
_USUAL_NODES_IN_A_TREE = 365
_MOST_NODES_IN_A_TREE = 20_000

Names = Annotated[list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]
Counts = Annotated[
    list[PositiveInt], Field(min_length=1), BeforeValidator(lambda counts: [counts] if type(counts) is int else counts)
]


class GraphSettings(DataSettings):
    """What holds wherever the graphs come from."""

    task: Literal["auto", "classification", "regression"] = "auto"
    classes: Names = Field([])  # their order, if not the sorted one
    split: bool = True  # follow the split that comes with the data
    train: Location | None = None  # a list of ids, as `val` and `test` may be
    directed: bool = False
    weights: Literal["raw", "shift", "abs", "log", "binary", "columns"] = "raw"
    node_features: Literal["auto", "rows", "degree", "constant"] = "auto"
    scaling: Literal["standard", "rows", "none"] = "standard"
    sample_neighbours: bool | None = None  # by default, if the graph is large


class FileSettings(GraphSettings):
    path: Location
    edges: Location | None = None
    labels: Location | None = None
    target: str | None = None
    id: str | None = None
    ends: tuple[str, str] | None = None
    graph: str | None = None
    group: str | None = None
    drop: Names = Field([])
    categorical: Names = Field([])
    channels: Names | None = None
    timeseries: str | None = None
    nodes: PositiveInt | None = None
    skip_incomplete: bool = False


class NetworkSettings(Settings):
    code_keys = ("network", "loss", "loss.name")

    network: str = "gcn"
    hidden: list[PositiveInt] = Field([64])
    dropout: float = Field(0.5, ge=0, lt=1)
    input_dropout: float = Field(0.0, ge=0, lt=1)
    norm: Literal["none", "batch", "layer"] = "none"
    pool: Literal["mean", "sum", "max"] = "mean"
    heads: PositiveInt = 4
    hops: PositiveInt = 10
    teleport: float = Field(0.1, ge=0, le=1)
    neighbours: Counts | None = None  # to draw for each node, at each hop from the batch outwards
    consistency: float = Field(0.0, ge=0)
    divide_by: Literal["variance", "deviation"] = "variance"
    args: dict[str, Argument] = Field({})  # for a network of the user's own
    loss: Named | None = None

    @model_validator(mode="before")
    @classmethod
    def _widths_of_the_connectome_model(cls, given: Any) -> Any:
        is_connectome = isinstance(given, dict) and given.get("network") == "connectome"
        return {"hidden": [40, 50]} | given if is_connectome else given

    @model_validator(mode="after")
    def _suits_the_network(self) -> Self:
        if self.network not in NETWORKS and not set(self.network) & {".", ":"}:
            hint = suggest(self.network, NETWORKS)
            raise ValueError(f"has network '{self.network}'. {hint} For your own, write my_file.py:MyClass")
        if self.args and self.network in NETWORKS:
            raise ValueError(f"has args, which are for a network of your own, and not for {self.network}")
        if self.network == "gat" and not importlib.util.find_spec("torch_geometric"):
            raise SettingError("model.network", f"gat {how_to_install('graphs')}")
        if self.network == "gat" and any(width % self.heads for width in self.hidden):
            raise ValueError(f"shares each width of hidden among {self.heads} heads, so make them multiples of that")
        if self.network == "connectome" and len(self.hidden) != 2:
            raise ValueError("needs two widths in hidden for the connectome model: the convolution's and the head's")
        if self.neighbours:
            self.neighbours_by_hop()
        return self

    def neighbours_by_hop(self) -> list[int]:
        given, is_appnp = self.neighbours, self.network == "appnp"
        if self.network in NETWORKS:
            hops = self.hops if is_appnp else len(self.hidden) + 1
        elif not (hops := len(given or ())):
            fix = "Give a number for each hop, such as [10, 10]; or set data.sample_neighbours to false."
            raise SettingError("model.neighbours", f"is needed to sample for a network of your own. {fix}")
        usual = max((count for count in range(2, 11) if tree_size([count] * hops) <= _USUAL_NODES_IN_A_TREE), default=1)
        # APPNP's hops are linear, so random walks estimate them without bias.
        given = given or ([16, 1][:hops] if is_appnp else [usual])
        if len(given) > hops:
            raise SettingError("model.neighbours", f"has {len(given)} numbers, and the network makes {hops} hops.")
        counts = given + given[-1:] * (hops - len(given))
        if tree_size(counts) > _MOST_NODES_IN_A_TREE:
            problem = f"would draw over {_MOST_NODES_IN_A_TREE:,} nodes for each one in a batch, in {hops} hops."
            raise SettingError("model.neighbours", f"{problem} Lower the later numbers, as in [10, 5, 1].")
        return counts
