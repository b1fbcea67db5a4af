"""The compose files as resolved by Compose. `tests/support/services.py` runs their commands."""

import json
import re
import subprocess

import pytest

from tests.support.processes import build_environment
from tests.support.programs import ROOT, find_program

SEGSEARCH_SERVICES = ["init", "gateway", "search", "worker"]


def load_compose_services(*overrides, **variables):
    file_options = [argument for name in ("docker-compose.yml", *overrides) for argument in ("--file", name)]
    file_options += ["--env-file", "/dev/null"]
    command = [find_program("docker-compose"), *file_options, "config", "--format", "json"]
    process = subprocess.run(
        command, cwd=ROOT, env=build_environment(variables), capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    return json.loads(process.stdout)["services"]


@pytest.fixture(scope="module")
def services():
    return load_compose_services()


def test_only_gateway_port_is_published_on_loopback(services):
    published_ports = [
        (name, port["host_ip"], port["published"])
        for name, service in services.items()
        for port in service.get("ports", [])
    ]
    assert published_ports == [("gateway", "127.0.0.1", "8000")]


def test_services_start_after_migrations_and_restart_on_failure(services):
    for name in "gateway", "search", "worker":
        assert services[name]["depends_on"]["init"]["condition"] == "service_completed_successfully"
    for name in "gateway", "search", "worker", "postgres", "redis":
        assert services[name]["restart"] == "unless-stopped"


def test_environment_contains_no_password(services):
    for service in services.values():
        for name, value in service.get("environment", {}).items():
            assert not re.search("(PASSWORD|TOKEN|KEY)$", name)
            assert not re.search("://[^/]*:[^/]*@", value)


def test_init_logging_is_disabled_to_hide_first_key(services):
    assert services["init"]["logging"] == {"driver": "none"}


def test_secrets_are_random_and_generated_once(services, tmp_path):
    def generate_secrets(directory):
        directory.mkdir(exist_ok=True)
        command = [argument.replace("$$", "$") for argument in services["secrets"]["command"]]
        subprocess.run(command, env=build_environment({"SEGSEARCH_SECRETS": directory}), check=True)
        return {file.read_text() for file in directory.iterdir()}

    first_secrets = generate_secrets(tmp_path / "one")
    assert [len(secret) for secret in first_secrets] == [48, 48, 48]
    assert generate_secrets(tmp_path / "one") == first_secrets
    assert generate_secrets(tmp_path / "other").isdisjoint(first_secrets)


def test_model_variable_applies_to_every_service():
    services = load_compose_services(SEGSEARCH_MODEL="resnet101")
    assert {services[name]["environment"]["SEGSEARCH_MODEL"] for name in SEGSEARCH_SERVICES} == {"resnet101"}


def test_gpu_override_changes_only_worker(services):
    gpu_services = load_compose_services("docker-compose.gpu.yml")
    assert [name for name in services if gpu_services[name] != services[name]] == ["worker"]
    worker = gpu_services["worker"]
    assert (worker["build"]["target"], worker["environment"]["SEGSEARCH_DEVICE"]) == ("gpu", "cuda")
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_cluster_override_adds_six_unpublished_nodes_with_shared_alias(services):
    cluster_services = load_compose_services("docker-compose.cluster.yml")
    assert {name for name in services if cluster_services[name] != services[name]} == {"search", "worker"}
    cluster_variables = {"SEGSEARCH_CLUSTER_URL": "redis://cluster:6379"}
    assert cluster_services["search"]["environment"] == services["search"]["environment"] | cluster_variables

    nodes = [
        cluster_services[node.split(":")[0]]
        for node in cluster_services["cluster-join"]["environment"]["NODES"].split()
    ]
    assert len({node["volumes"][-1]["source"] for node in nodes}) == 6
    for node in nodes:
        assert node["networks"]["default"]["aliases"] == ["cluster"]
        assert "ports" not in node


def test_dockerfile_matches_compose_targets_port_and_volumes(services):
    base_stage, *targets = re.split(r"^FROM ", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)[1:]
    users = {target.split()[2]: re.findall(r"^USER (\S+)", target, re.MULTILINE) for target in targets}
    assert users == {"cpu": ["10001:10001"], "gpu": ["10001:10001"]}

    [healthcheck_port] = re.findall(r"HEALTHCHECK.*?:(\d+)/readyz", base_stage, re.DOTALL)
    assert {services[name]["command"][-1] for name in ("gateway", "search", "worker")} == {healthcheck_port}

    owned_directories = re.search(r"install -d -o segsearch.*\\\n(.*)", base_stage)[1].split()
    assert {volume["target"] for name in SEGSEARCH_SERVICES for volume in services[name]["volumes"]} <= set(
        owned_directories
    )
