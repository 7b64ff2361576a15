"""Runs a float model on sample inputs to choose smoothing factors, scales and outlier layers."""

from narrowbit._calibration.calibrate import calibrate
from narrowbit._calibration.recipe import LayerRecipe, Progress, Recipe
from narrowbit._calibration.text import text_windows

__all__ = ["LayerRecipe", "Progress", "Recipe", "calibrate", "text_windows"]
