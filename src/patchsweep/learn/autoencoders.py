"""The built-in autoencoder, whose encoder is the built-in network's trunk, and the user's own in the same form."""

import copy
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from patchsweep.errors import ArgumentError
from patchsweep.geometry import Region, Shape, round_up
from patchsweep.graph.sources import frozen
from patchsweep.learn.built_in import Trunk, layer_for
from patchsweep.learn.networks import call_factory, import_function
from patchsweep.pooling.layers import max_pool

_VALUES_A_CODE = 12  # by default


class Autoencoder(nn.Module):
    """`encoder[k]` is a stage, and `stage_decoders[k]` maps its output back to its input."""

    encoder: Any
    decoder: Any
    stage_decoders: Any

    def code(self, images: Tensor) -> Tensor:
        return self.encoder(images)

    def whole_cells(self, images: Tensor) -> Tensor:
        """The images, padded at their far sides to a size that the stages take."""
        return images

    def patch_network(self, size: Shape) -> tuple[nn.Module, Shape]:
        """The encoder as a network for one pixel's patch, and that patch."""
        return self.encoder, size

    def whole_parts(self) -> list[nn.Module]:
        """What is left to train once the stages have been, one by one."""
        return []


class Own(Autoencoder):
    def __init__(self, net: Any, channels: int) -> None:
        super().__init__()
        net = import_function(net) if isinstance(net, str) else net
        net = call_factory(net, channels, channels) if callable(net) and not isinstance(net, nn.Module) else net
        if isinstance(net, tuple | list) and all(isinstance(part, nn.Module) for part in net):
            net = nn.Sequential(*net)
        self.whole: Any = frozen(net) if isinstance(net, nn.Module) else None
        is_pair = isinstance(net, nn.Sequential) and len(net) == 2
        parts: Any = self.whole if is_pair else [getattr(self.whole, name, None) for name in ("encoder", "decoder")]
        if not all(isinstance(part, nn.Module) for part in parts):
            raise ArgumentError("net must give (encoder, decoder), or a module that has an encoder and a decoder")
        self.encoder, self.decoder = parts

    @property
    def stage_decoders(self) -> Any:
        are_lists = all(isinstance(part, nn.Sequential) for part in (self.encoder, self.decoder))
        if not are_lists or len(self.encoder) != len(self.decoder) or not all([*s.parameters()] for s in self.encoder):
            raise ArgumentError(
                "layerwise needs two Sequentials of equally many stages, such as Sequential(conv, ReLU)"
            )
        return self.decoder[::-1]

    def forward(self, images: Tensor) -> Tensor:
        return self.whole(images)


class _Pool(nn.Module):
    """Only training takes the kernels, which a capture can't follow."""

    def __init__(self, window: Shape) -> None:
        super().__init__()
        self.window = window

    def forward(self, maps: Tensor) -> Tensor:
        if self.training:
            return max_pool(maps, len(self.window), self.window, None, 0, 1, False, False)
        return getattr(functional, f"max_pool{len(self.window)}d")(maps, self.window)


class _Residual(nn.Module):
    def __init__(self, width: int, kernel: Shape) -> None:
        super().__init__()
        self.body = nn.Sequential(_same(width, width, kernel), nn.SiLU(), _same(width, width, (1,) * len(kernel)))

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.body(maps)


def _same(inputs: int, outputs: int, kernel: Shape) -> nn.Module:
    return layer_for("Conv", kernel)(inputs, outputs, kernel, padding=[side // 2 for side in kernel])


def _enlarging(inputs: int, outputs: int, factor: Shape) -> nn.Module:
    kernel, padding = [2 * n if n > 1 else 1 for n in factor], [n // 2 for n in factor]
    return layer_for("ConvTranspose", factor)(inputs, outputs, kernel, factor, padding)


class Standard(Autoencoder):
    """The code reads every stage, as the classifier's head does. From the last alone it could not even match PCA.

    Here the trunk's convolutions pad, so that small records fit. As a patch network they don't, and share their work.
    """

    def __init__(self, channels: int, spacing: Sequence[float], code: int | None) -> None:
        super().__init__()
        self.trunk = Trunk(channels, spacing)
        (pools, kernels), widths = zip(*self.trunk.windows, strict=True), self.trunk.widths
        for layer in self.trunk.modules():
            if isinstance(layer, nn.Conv2d | nn.Conv3d):
                layer.padding = tuple(side // 2 for side in layer.kernel_size)
        stages = enumerate(zip(pools, self.trunk.stages, strict=True))
        self.encoder = nn.Sequential(*(nn.Sequential(_Pool(p), *s[1:]) if n else s for n, (p, s) in stages))  # type: ignore[index]
        below = [tuple(map(math.prod, zip(pools[0], *pools[n + 1 :], strict=True))) for n in range(len(pools))]
        self.cell, last = below[0], len(pools)
        code = code or max(round(channels * math.prod(self.cell) / _VALUES_A_CODE), 1)
        coders = [
            layer_for("Conv", step)(width, code, step, step) for width, step in zip(widths[1:], below, strict=True)
        ]
        self.coders = nn.ModuleList([*coders[:-1], _same(widths[last], code, kernels[-1])])
        layers = [_same(code, widths[last], kernels[-1])]
        for n in range(last, 1, -1):
            layers.append(_Residual(widths[n], kernels[n - 1]) if n > 2 else nn.SiLU())
            layers.append(_enlarging(widths[n], widths[n - 1] if n > 2 else channels, pools[n - 1]))
        self.decoder = nn.Sequential(*layers)
        backwards = [_enlarging(widths[n + 1], widths[n], pools[n]) for n in range(1, last)]
        self.stage_decoders = nn.Sequential(_same(widths[1], channels, kernels[0]), *backwards)

    def whole_cells(self, images: Tensor) -> Tensor:
        extra = [round_up(size, side) - size for size, side in zip(images.shape[2:], self.cell, strict=True)]
        return (
            functional.pad(images, [n for end in extra[::-1] for n in (0, end)], "replicate") if any(extra) else images
        )

    def code(self, images: Tensor) -> Tensor:
        maps, parts = self.whole_cells(images), []
        for stage, coder in zip(self.encoder, self.coders, strict=True):
            parts.append(coder(maps := stage(maps)))
        return sum(parts[1:], parts[0])

    def forward(self, images: Tensor) -> Tensor:
        return self.decoder(self.code(images))[Region.of(images.shape[2:]).index]

    def patch_network(self, size: Shape) -> tuple[nn.Module, Shape]:
        trunk = copy.deepcopy(self.trunk)
        for layer in trunk.modules():
            if isinstance(layer, nn.Conv2d | nn.Conv3d):
                layer.padding = (0,) * len(size)
        return trunk, trunk.patch

    def whole_parts(self) -> list[nn.Module]:
        return [self.coders, self.decoder]
