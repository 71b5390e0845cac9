"""The cluster launcher's configuration."""

import json
import re
from pathlib import Path

import jsonschema
import yaml

from tiny import REPOSITORY_ROOT
from tsplat_jobs.executor.ray_startup import restrict_to_loopback


def test_cluster_yaml_matches_rays_schema_and_exposes_no_port():
    with restrict_to_loopback():
        import ray

    config = yaml.safe_load((REPOSITORY_ROOT / "cluster.yaml").read_text())
    jsonschema.validate(
        config, json.loads(Path(ray.__file__).with_name("autoscaler").joinpath("ray-schema.json").read_text())
    )
    head_command, worker_command = (config[f"{kind}_start_ray_commands"][-1] for kind in ("head", "worker"))
    assert (
        "RAY_AUTH_MODE=token" in head_command
        and "RAY_AUTH_MODE=token" in worker_command
        and "--include-dashboard=false" in head_command
    )
    assert "security_group" not in config["provider"] and "0.0.0.0" not in str(config)


def test_cluster_yaml_installs_the_required_python_and_creates_the_documented_scratch_directory():
    setup_commands = " ".join(yaml.safe_load((REPOSITORY_ROOT / "cluster.yaml").read_text())["setup_commands"])
    scratch_directory = re.search(r"--scratch (/\S+)", (REPOSITORY_ROOT / "docs/cluster.md").read_text())[1]
    assert f"--python {(REPOSITORY_ROOT / '.python-version').read_text().strip()} " in setup_commands
    assert re.search(rf"install -d .*{scratch_directory}", setup_commands)
