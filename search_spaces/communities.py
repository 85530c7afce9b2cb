"""Graphs from your own code. `graphs` could as well return a data set of PyTorch Geometric's."""

import torch

from trainables.graphs import Graphs, GraphSettings


class Communities(Graphs):
    class Data(GraphSettings):
        nodes: int = 600
        communities: int = 4

    def graphs(self, settings: Data) -> list[dict[str, torch.Tensor]]:
        community = torch.arange(settings.nodes) % settings.communities
        pairs = torch.randint(settings.nodes, (2, 20 * settings.nodes))
        is_inside = community[pairs[0]] == community[pairs[1]]
        is_kept = torch.rand(len(is_inside)) < torch.where(is_inside, 0.8, 0.05)
        # A node's own features say little. Its neighbours' together say much more.
        x = 0.3 * torch.randn(settings.communities, 16)[community] + torch.randn(settings.nodes, 16)
        return [{"x": x, "edge_index": pairs[:, is_kept], "y": community}]
