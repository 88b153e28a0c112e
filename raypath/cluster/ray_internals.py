"""Every use of an API that Ray does not make public. Check this file when Ray is upgraded.

Each function imports Ray itself, because Ray reads environment variables on import, and `connect` sets them first.
"""

from collections.abc import Callable, Collection
from typing import Any
from unittest import mock


def start_private_ray(**options: object) -> None:
    """Starts Ray on this machine's loopback interface, with no dashboard. `options` go to `ray.init`."""
    import ray
    from ray._private import node, ray_constants

    # Without a dashboard, Ray's API server runs only the usage module, and that asks cloud metadata addresses which
    # provider it is on even when usage statistics are off. Ray has no setting to leave it out.
    with (
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", new=False),
    ):
        ray.init("local", include_dashboard=False, **options)


def runs_autoscaler_v2() -> bool:
    """Returns whether the connected cluster runs version 2 of Ray's autoscaler."""
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    return is_autoscaler_v2()


def count_infeasible(placement_group_ids: Collection[str]) -> int:
    """Counts the placement groups that the autoscaler will launch no node for. Returns 0 while it is launching any."""
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    state = GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status()).autoscaling_state
    if state.pending_instance_requests or state.pending_instances:
        return 0
    infeasible_ids = [request.details.partition(":")[0] for request in state.infeasible_gang_resource_requests]
    return sum(group_id in placement_group_ids for group_id in infeasible_ids)


def filter_ray_data_node_requests(is_allowed: Callable[[dict[str, float]], bool]) -> None:
    """Lets Ray Data ask the autoscaler only for the bundles of resources that `is_allowed` accepts."""
    from ray.data._internal.cluster_autoscaler import rate_based_cluster_autoscaler, shape_requests

    def select_allowed_shapes(*arguments: Any) -> list:
        return [shape for shape in shape_requests.select_over_utilized_shapes(*arguments) if is_allowed(dict(shape))]

    rate_based_cluster_autoscaler.select_over_utilized_shapes = select_allowed_shapes


def data_parallel_trainer(train_loop: Callable[[], None], *, has_dashboard: bool, **options: Any) -> Any:
    """Returns Ray Train's `DataParallelTrainer`, made with `options`.

    Its callback that cleans up placement groups needs a dashboard. Without one the callback is left out, since Ray
    would wait 12 s to stop it.
    """
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list:
            callbacks = super()._create_default_callbacks()
            if has_dashboard:
                return callbacks
            return [callback for callback in callbacks if "PlacementGroupCleaner" not in type(callback).__name__]

    return Trainer(train_loop, **options)
