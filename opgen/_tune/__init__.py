"""Timing a problem's schedules to find the fastest."""

from .tuner import tune

__all__ = ["tune"]
