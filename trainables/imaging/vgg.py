"""VGG (Simonyan and Zisserman, 2015) in 2D or 3D, which MONAI lacks. Average pooling replaces its dense layers."""

from typing import Any

from monai.networks.layers import Conv, Pool, get_norm_layer
from torch import nn


def vgg(
    spatial_dims: int, in_channels: int, out_channels: int, blocks: list[int], filters: int, norm: Any, dropout: float
) -> nn.Module:
    """`blocks` has the number of convolutions before each max pooling."""
    layers: list[nn.Module] = []
    for level, count in enumerate(blocks):
        width = filters * min(8, 2**level)
        for _ in range(count):
            convolution = Conv[Conv.CONV, spatial_dims](in_channels, width, 3, padding=1)
            nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")  # or without norms the signal fades
            layers += [convolution, get_norm_layer(norm, spatial_dims, width), nn.ReLU()]
            in_channels = width
        layers.append(Pool[Pool.MAX, spatial_dims](2, ceil_mode=True))
    pool = Pool[Pool.ADAPTIVEAVG, spatial_dims](1)
    return nn.Sequential(*layers, pool, nn.Flatten(), nn.Dropout(dropout), nn.Linear(in_channels, out_channels))
