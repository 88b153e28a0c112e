"""What each kind of plugin must do, as functions that raise an AssertionError if not."""

from raypath.testing.encoders import check_encoder
from raypath.testing.examples import Examples
from raypath.testing.inputs import check_input
from raypath.testing.models import check_model
from raypath.testing.networks import check_aggregator, check_fusion

__all__ = ["Examples", "check_aggregator", "check_encoder", "check_fusion", "check_input", "check_model"]
