"""The Kubernetes manifests as built by kustomize."""

import subprocess
from functools import cache

import kubernetes_validate
import pytest
import yaml

from segsearch.inference.job_queue import JOB_STREAMS
from tests.support import cluster
from tests.support.programs import ROOT, find_program

COMPOSE_SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]

parametrize_cpu_and_gpu = pytest.mark.parametrize("overlay", ["cpu", "gpu"])
parametrize_all_overlays = pytest.mark.parametrize("overlay", ["cpu", "gpu", "cluster"])


@cache
def build_overlay(overlay):
    command = [find_program("kubectl"), "kustomize", ROOT / "deploy" / overlay]
    return list(yaml.safe_load_all(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


def get_resources_by_name(overlay, *kinds):
    return {
        resource["metadata"]["name"]: resource
        for resource in build_overlay(overlay)
        if resource["kind"] in kinds
    }


def get_pod_specs(overlay):
    workloads = get_resources_by_name(overlay, "Deployment", "StatefulSet", "Job")
    return {name: resource["spec"]["template"]["spec"] for name, resource in workloads.items()}


@parametrize_all_overlays
@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_non_keda_resources_match_kubernetes_schema(overlay, version):
    for resource in build_overlay(overlay):
        if not resource["apiVersion"].startswith("keda.sh/"):
            assert kubernetes_validate.validate(resource, version, strict=True)


@parametrize_cpu_and_gpu
def test_pods_match_compose_commands_and_variables(overlay):
    assert get_pod_specs(overlay).keys() == COMPOSE_SERVICES.keys() - {"secrets"}
    for name, pod in get_pod_specs(overlay).items():
        [container] = pod["containers"]
        command = container.get("command") or container["args"]
        extra_arguments = ["--locked"] if name == "init" else []
        assert (
            command
            == [argument.replace("$$", "$") for argument in COMPOSE_SERVICES[name]["command"]]
            + extra_arguments
        )
        assert container["image"] == COMPOSE_SERVICES[name].get("image", container["image"])

    [config_map] = get_resources_by_name(overlay, "ConfigMap").values()
    variables = COMPOSE_SERVICES["gateway"]["environment"].items()
    assert config_map["data"] == {name: "" if value.startswith("${") else value for name, value in variables}


@parametrize_all_overlays
def test_pods_run_as_non_root_and_manifests_contain_no_secret(overlay):
    for pod in get_pod_specs(overlay).values():
        assert pod["securityContext"]["runAsNonRoot"]
        assert pod["containers"][0]["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert not get_resources_by_name(overlay, "Secret")


@parametrize_cpu_and_gpu
def test_workers_scale_on_length_of_each_stream(overlay):
    scaled_object = get_resources_by_name(overlay, "ScaledObject")["worker"]["spec"]
    assert (
        "replicas"
        not in get_resources_by_name(overlay, "Deployment")[scaled_object["scaleTargetRef"]["name"]]["spec"]
    )
    assert tuple(trigger["metadata"]["stream"] for trigger in scaled_object["triggers"]) == JOB_STREAMS
    for trigger in scaled_object["triggers"]:
        assert trigger["metadata"].keys() == {"address", "stream", "streamLength"}
        assert trigger["authenticationRef"]["name"] in get_resources_by_name(overlay, "TriggerAuthentication")


def test_network_policy_allows_only_gateways_to_reach_search_service():
    policies = {
        name: policy["spec"] for name, policy in get_resources_by_name("cpu", "NetworkPolicy").items()
    }
    assert policies["closed"] == {"podSelector": {}, "policyTypes": ["Ingress"]}
    [rule] = policies["search"]["ingress"]
    assert rule["from"] == [{"podSelector": {"matchLabels": {"app": "gateway"}}}]


def test_cluster_overlay_matches_compose_commands_and_variables():
    added_containers = {
        name: pod["containers"][0]
        for name, pod in get_pod_specs("cluster").items()
        if name not in get_pod_specs("cpu")
    }
    assert {name: container["command"] for name, container in added_containers.items()} == {
        name: [argument.replace("$$", "$") for argument in cluster.COMPOSE_SERVICES[service]["command"]]
        for name, service in [("cluster", "cluster-0"), ("cluster-join", "cluster-join")]
    }
    stateful_set = get_resources_by_name("cluster", "StatefulSet")["cluster"]["spec"]
    hosts = [
        f"cluster-{index}.{stateful_set['serviceName']}:6379" for index in range(stateful_set["replicas"])
    ]
    assert added_containers["cluster-join"]["env"] == [{"name": "NODES", "value": " ".join(hosts)}]

    [(name, config_map)] = get_resources_by_name("cluster", "ConfigMap").items()
    assert config_map["data"].items() > cluster.COMPOSE_SERVICES["search"]["environment"].items()
    assert get_pod_specs("cluster")["search"]["containers"][0]["envFrom"] == [
        {"configMapRef": {"name": name}}
    ]


def test_gpu_overlay_assigns_gpu_only_to_worker():
    assert [name for name, pod in get_pod_specs("gpu").items() if pod != get_pod_specs("cpu")[name]] == [
        "worker"
    ]
    [worker] = get_pod_specs("gpu")["worker"]["containers"]
    assert (worker["image"], worker["resources"]["limits"]["nvidia.com/gpu"]) == ("segsearch:gpu", 1)
    assert {"name": "SEGSEARCH_DEVICE", "value": "cuda"} in worker["env"]
