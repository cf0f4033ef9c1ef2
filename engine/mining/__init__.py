"""Hard-negative mining that runs beside training."""

from .refresher import Mined, Refresher

__all__ = ["Mined", "Refresher"]
