"""torch's modules with our kernels. They inherit the constructors and the state; `bind` gives them `_functions`."""

from typing import Any

from torch import Tensor, nn


class PReLU(nn.PReLU):
    _functions: Any

    def forward(self, input: Tensor) -> Tensor:
        return self._functions.prelu(input, self.weight)


class Softmax(nn.Softmax):
    _functions: Any

    def forward(self, input: Tensor) -> Tensor:
        return self._functions.softmax(input, self._functions._implicit_dim(input) if self.dim is None else self.dim)


class LogSoftmax(nn.LogSoftmax):
    _functions: Any

    def forward(self, input: Tensor) -> Tensor:
        dim = self._functions._implicit_dim(input) if self.dim is None else self.dim
        return self._functions.log_softmax(input, dim)


class SoftMarginLoss(nn.SoftMarginLoss):
    _functions: Any

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._functions.soft_margin_loss(input, target, self.reduction)


LAYERS = (LogSoftmax, PReLU, SoftMarginLoss, Softmax)
