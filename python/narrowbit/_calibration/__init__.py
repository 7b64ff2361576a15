"""Runs a float model on sample inputs to choose factors, scales, int4 codes and outlier layers."""

from narrowbit._calibration.calibrate import calibrate
from narrowbit._calibration.recipe import LayerRecipe, Progress, Recipe
from narrowbit._calibration.study import Study, study_model, takes_calibration
from narrowbit._calibration.text import text_windows

__all__ = [
    "LayerRecipe",
    "Progress",
    "Recipe",
    "Study",
    "calibrate",
    "study_model",
    "takes_calibration",
    "text_windows",
]
