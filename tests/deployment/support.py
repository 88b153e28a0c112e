from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
PINS = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)


def documents(name):
    return list(yaml.safe_load_all((ROOT / "cluster" / name).read_text()))


def assert_only_the_head_stays_and_a100s_are_declared(config):
    """Takes the configuration as Ray's autoscaler sees it."""
    workers = dict(config["available_node_types"])
    assert workers.pop(config["head_node_type"])["resources"]["CPU"] == 0
    assert all(worker["min_workers"] == 0 < worker["max_workers"] for worker in workers.values())
    assert config["max_workers"] == sum(worker["max_workers"] for worker in workers.values())
    cpu, a100 = (worker["resources"] for worker in workers.values())
    assert cpu["CPU"] > 0 == cpu.get("GPU", 0)
    assert a100["GPU"] > 0 < a100["accelerator_type:A100"]
