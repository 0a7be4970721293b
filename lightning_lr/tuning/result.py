"""The path under which release 0.2.0 made the result of `find_peak` known."""

from lightning_lr.control.saved_search import Trial
from lightning_lr.report.peak_search import PeakSearch

__all__ = ["PeakSearch", "Trial"]
