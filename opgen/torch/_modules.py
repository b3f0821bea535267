"""torch's modules with our kernels. They inherit the constructors and the state."""

from torch import Tensor, nn

from ._functions import log_softmax, prelu, soft_margin_loss, softmax


def _dim(dim: int | None, x: Tensor) -> int:
    """torch's own choice where none is given."""
    return dim if dim is not None else 0 if x.ndim in (0, 1, 3) else 1


class PReLU(nn.PReLU):
    def forward(self, input: Tensor) -> Tensor:
        return prelu(input, self.weight)


class Softmax(nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, _dim(self.dim, input))


class LogSoftmax(nn.LogSoftmax):
    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, _dim(self.dim, input))


class SoftMarginLoss(nn.SoftMarginLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return soft_margin_loss(input, target, self.reduction)
