"""Render a fit and its results as one HTML page."""

from ._page import report

__all__ = ["report"]
