"""Start a Ray cluster of two nodes on loopback, print its address, and stop it when standard input closes.

A line of input kills the second node, as when its machine is lost.
"""

import sys

from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even with the dashboard and usage reporting off, this process would ask cloud metadata addresses where it runs.
Node.start_api_server = lambda *arguments, **keywords: None

NODE = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "node_ip_address": "127.0.0.1"}
HEAD = {
    "include_dashboard": False,
    "no_monitor": True,
    "_system_config": {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 1000,
        "enable_metrics_collection": False,
    },
}

cluster = Cluster(initialize_head=True, head_node_args=NODE | HEAD)
try:
    second = cluster.add_node(**NODE)
    print(cluster.address, flush=True)
    for _ in sys.stdin:
        cluster.remove_node(second, allow_graceful=False)
        print("lost", flush=True)
finally:
    cluster.shutdown()
