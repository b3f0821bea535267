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


class RMSNorm(nn.RMSNorm):
    _functions: Any

    def forward(self, x: Tensor) -> Tensor:
        return self._functions._norm_layer(x, self.normalized_shape, self.eps, self.weight)


class LayerNorm(nn.LayerNorm):
    _functions: Any

    def forward(self, input: Tensor) -> Tensor:
        return self._functions._norm_layer(input, self.normalized_shape, self.eps, self.weight, self.bias)


class CrossEntropyLoss(nn.CrossEntropyLoss):
    _functions: Any

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        options = self.weight, self.ignore_index, self.label_smoothing, self.reduction
        return self._functions._cross_entropy_layer(input, target, *options)


LAYERS = (CrossEntropyLoss, LayerNorm, LogSoftmax, PReLU, RMSNorm, SoftMarginLoss, Softmax)
