"""The files for AWS and KubeRay, as Ray's autoscaler reads them."""

import os
import subprocess
from pathlib import Path

import yaml

from farm.cluster import labels
from farm.compat.gpus import MODELS
from farm.config.registry import load_registry
from farm.planner.targets import Defaults, resolve_target
from farm.system.cuda import Gpu
from tests.support.toolchains import ROOT


def launcher_file():
    return yaml.safe_load((ROOT / "cluster.yaml").read_text())


def labels_of(gpu):
    return labels.node_labels([Gpu(f"NVIDIA {gpu}", MODELS[gpu], "", 0)], "x86_64")


def test_the_autoscaler_can_start_every_kind_of_node_in_the_cluster_file():
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

    config = AutoscalingConfig(launcher_file(), skip_content_hash=True)
    kinds = config.get_node_type_configs()
    for name in kinds:
        assert config.get_docker_config(name)["image"].endswith("-cpu" if name == "head" else "-gpu")
        assert config.get_cloud_node_config(name).keys() >= {"ImageId", "IamInstanceProfile"}
    del kinds["head"]
    gpus = ["T4", "A10G", "L4", "L40S", "A100", "H100"]
    assert [(kind.labels, kind.min_worker_nodes) for kind in kinds.values()] == [
        (labels_of(g), 0) for g in gpus
    ]
    for target in load_registry(ROOT / "jobs" / "datacenter").targets.values():
        for resolved in resolve_target(target, Defaults()):
            asked = labels.selector(resolved.requirements).items()
            assert any(asked <= kind.labels.items() for kind in kinds.values()) != target.external


def test_a_second_ray_up_installs_the_newest_wheel_over_the_old_code(tmp_path):
    Path("dist").mkdir()
    for age, version in enumerate(["0.10.0", "0.9.0", "0.1.0"]):
        Path(f"dist/trt_farm-{version}.whl").touch()
        os.utime(f"dist/trt_farm-{version}.whl", (100 - age, 100 - age))
    script = 'pip() { echo "$@"; }; ' + " && ".join(launcher_file()["setup_commands"])
    calls = subprocess.check_output(
        ["bash", "-c", script], env=os.environ | {"HOME": str(tmp_path)}, text=True
    )
    wheel = tmp_path / "dist" / "trt_farm-0.10.0.whl"
    assert calls.splitlines() == [
        f"install {wheel}[cluster,rtx]",
        f"install --force-reinstall --no-deps {wheel}",
    ]


def test_the_autoscaler_can_read_the_kuberay_example(monkeypatch, tmp_path):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    account, cluster = yaml.safe_load_all((ROOT / "examples" / "kuberay.yaml").read_text())
    kind = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]["l4"]
    assert (kind["resources"]["GPU"], kind["min_workers"], kind["labels"]) == (1, 0, labels_of("L4"))
    assert cluster["spec"]["authOptions"] == {"mode": "token"} and cluster["spec"]["rayVersion"]
    head = cluster["spec"]["headGroupSpec"]["template"]["spec"]
    assert head["serviceAccountName"] == account["metadata"]["name"]
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(*head["containers"][0]["env"][0].values())
    assert labels.scalable_kinds() == [kind["labels"]]
