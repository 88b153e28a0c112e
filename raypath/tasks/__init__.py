"""Tasks, which define what is predicted, and how it is learned and scored."""

from raypath.tasks.base import Task
from raypath.tasks.classification import Classification

__all__ = ["Classification", "Task"]
