"""Multimodal computational pathology on Ray.

Each command and each plugin decorator is here, imported on first use so that `import raypath` stays quick.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "build_cohort": "raypath.cohorts.building",
    "check": "raypath.pipeline.check",
    "prepare": "raypath.pipeline.prepare",
    "train": "raypath.pipeline.train",
    "tune": "raypath.pipeline.tune",
    "predict": "raypath.pipeline.predict",
    "explain_cases": "raypath.pipeline.cases",
    "export": "raypath.pipeline.export",
    "ocr": "raypath.pipeline.ocr",
    "register": "raypath.pipeline.register",
    "train_detector": "raypath.pipeline.train_detector",
    "run_demo": "raypath.pipeline.demo",
    "load_study": "raypath.study.loading",
    "load_model": "raypath.models.bundle",
    "register_aggregator": "raypath.registry",
    "register_fusion": "raypath.registry",
    "register_model": "raypath.registry",
    "register_encoder": "raypath.registry",
    "register_input": "raypath.registry",
    "InputError": "raypath.errors",
    "RunError": "raypath.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raypath' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
