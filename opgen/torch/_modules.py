"""Some stored pickles of models name their layers in this module."""

from . import LogSoftmax, PReLU, SoftMarginLoss, Softmax

__all__ = ["LogSoftmax", "PReLU", "SoftMarginLoss", "Softmax"]
