"""The optimiser for pretraining, and its state as plain tensors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM, _MATRIX_GAIN = 0.95, 5.0
_MOST_ROWS = 256  # past that, orthogonalising costs more than the backward pass
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # five rounds take each singular value to about 1


def _orthogonalised(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    matrix, (linear, cubic, quintic) = matrix / (matrix.norm() + 1e-7), _NEWTON_SCHULZ
    for _ in range(5):
        square = matrix @ matrix.T
        matrix = linear * matrix + (cubic * square + quintic * square @ square) @ matrix
    return matrix


class Optimiser:
    """Muon for small weight matrices, which halves an autoencoder's steps, and Adam for the rest.

    PyTorch's Muon takes no convolutions, and runs in bfloat16, which most processors emulate.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.parameters = [p for p in parameters if p.requires_grad]
        self.state = {"steps": torch.zeros((), dtype=torch.int64)}
        for number, parameter in enumerate(self.parameters):
            is_small_matrix = parameter.ndim > 1 and min(len(parameter), parameter[0].numel()) <= _MOST_ROWS
            kinds = ("momentum",) if is_small_matrix else ("momentum", "square")
            self.state |= {f"{number}.{kind}": torch.zeros_like(parameter) for kind in kinds}

    @torch.no_grad()
    def step(self, gradients: Iterable[Any], rate: float) -> None:
        steps = int(self.state["steps"].add_(1))
        for number, (parameter, gradient) in enumerate(zip(self.parameters, gradients, strict=True)):
            momentum, square = self.state[f"{number}.momentum"], self.state.get(f"{number}.square")
            if square is None:
                ahead = gradient.lerp(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
                parameter.sub_(_orthogonalised(ahead.flatten(1)).reshape(ahead.shape), alpha=rate * _MATRIX_GAIN)
            else:
                spread = (square.lerp_(gradient * gradient, 0.01) / (1 - 0.99**steps)).sqrt_().add_(1e-8)
                parameter.addcdiv_(momentum.lerp_(gradient, 0.1), spread, value=-rate / (1 - 0.9**steps))
