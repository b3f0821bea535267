"""Models that the first release pickled name their layers here."""

from . import LogSoftmax, PReLU, SoftMarginLoss, Softmax

__all__ = ["LogSoftmax", "PReLU", "SoftMarginLoss", "Softmax"]
