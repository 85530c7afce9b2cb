"""Records a fused step's tensor operations once and replays them, without the Python of vmap and autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

aten = torch.ops.aten
_MAY_DO_NOTHING = {aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.detach.default}


def record(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any] | None:
    """A function that does the same for other tensors of the same shapes, or None if values could matter.

    This runs `function` once.
    """
    try:
        module = make_fx(lambda *given: function(*given))(*arguments)  # it miscounts a method's arguments
    except RuntimeError:  # it reads a value, as `.item()` does
        return None
    if any(map(_shape_depends_on_values, module.graph.nodes)):
        return None
    for node in list(module.graph.nodes):
        if node.target in _MAY_DO_NOTHING and _layout(node) == _layout(node.args[0]) is not None:
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
    for node in list(module.graph.nodes):
        _turn_product(module.graph, node)
    module.recompile()
    return torch.no_grad()(module.forward)


def _turn_product(graph: fx.Graph, node: Any) -> None:
    """Autograd finds a weight's gradient transposed. (AB)' = B'A' spares a copy, and slow narrow products."""
    product = node.args[0] if node.target is aten.transpose.int and node.args[1:] == (1, 2) else None
    if product is None or product.target is not aten.bmm.default or len(product.users) > 1:
        return
    if product.meta["val"].shape[1] >= product.meta["val"].shape[2]:
        with graph.inserting_before(product):
            turned = [graph.call_function(aten.transpose.int, (factor, 1, 2)) for factor in product.args]
        product.args = turned[1], turned[0]
        node.replace_all_uses_with(product)
        graph.erase_node(node)


def _layout(node: Any) -> Any:
    value = node.meta.get("val")
    return (value.shape, value.stride()) if isinstance(value, torch.Tensor) else None


def _shape_depends_on_values(node: fx.Node) -> bool:
    if node.target is aten.index.Tensor:
        indices: Any = node.args[1]
        return any(index.meta["val"].dtype in (torch.bool, torch.uint8) for index in indices if index is not None)
    tags = getattr(node.target, "tags", ())
    return torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags
