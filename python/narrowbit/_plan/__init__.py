"""Mixed precision: ordered rules from layers' names to schemes, and their file."""

from narrowbit._plan.plan import CalibrationRecord, Plan, Rule

__all__ = ["CalibrationRecord", "Plan", "Rule"]
