"""Typed settings, each declared once for the command line, TOML and Python."""

from gradcast.config.base import normalize_column_name
from gradcast.config.log import LogSettings
from gradcast.config.model import FeatureSettings, LearningRates, ModelSettings
from gradcast.config.settings import HELP_GROUPS, Settings

__all__ = [
    "HELP_GROUPS",
    "FeatureSettings",
    "LearningRates",
    "LogSettings",
    "ModelSettings",
    "Settings",
    "normalize_column_name",
]
