"""The manifests, on a real control plane. The test stands in for the kubelets."""

import base64
import json
import re
import shutil
from pathlib import Path

import pytest

from bert.upheavals import steps_done
from launch.clusters.sightings import checkpoints
from rigs.kubernetes import ControlPlane
from rigs.lab import finish, wait_for, wait_until
from rigs.programs import ROOT

pytestmark = pytest.mark.slow

KINDS = "jobs,deployments,pods,secrets,services,configmaps,networkpolicies"


def ours(plane, kinds=KINDS):
    return [each for each in plane.get(kinds) if each["metadata"]["name"].startswith("gradsum")]


def set_count(manifest, count):
    text = re.sub(r"(completions|replicas): \S+", rf"\1: {count}", manifest.read_text())
    manifest.write_text(text)


class Kubelet:
    """Runs a pod's command on a host, with the variables, Secret and names that it would have."""

    def __init__(self, plane):
        self.lab = plane.lab
        (settings,), (secret,) = ours(plane, "configmaps"), ours(plane, "secrets")
        self.settings = settings["data"] | {"DMLC_ENABLE_RDMA": 0}
        self.secret = base64.b64decode(secret["data"]["secret"]).decode()
        self.root = plane.folder / "root"

    def publish(self, host, pod, service):
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert pod["spec"]["subdomain"] == service["metadata"]["name"]
        line = f"{self.lab.address(host)} {pod['spec']['hostname']}.{pod['spec']['subdomain']}\n"
        for hosts in Path("/etc/netns").glob(f"{self.lab.name}-*/hosts"):
            hosts.write_text(hosts.read_text() + line)

    def start(self, host, pod, arguments=None):
        (container,) = pod["spec"]["containers"]
        annotations = pod["metadata"].get("annotations", {})
        fields = {f"metadata.annotations['{k}']": v for k, v in annotations.items()}
        fields |= {f"metadata.labels['{k}']": v for k, v in pod["metadata"]["labels"].items()}
        fields["spec.nodeName"] = f"host{host}"
        variables = self.settings | {
            each["name"]: fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
            for each in container["env"]
        }
        (mount,) = (each for each in container["volumeMounts"] if each["name"] == "secret")
        folder = Path(f"{self.root}{mount['mountPath']}")
        if not folder.exists():
            folder.mkdir(parents=True)
            (folder / "secret").write_text(self.secret)
        variables["GRADSUM_SECRET_FILE"] = f"{self.root}{variables['GRADSUM_SECRET_FILE']}"
        words = [*container["command"], *(arguments or container["args"])]
        return self.lab.start(pod["metadata"]["name"], host, words, variables)


def wait_for_join(survivor, *nodes):
    """Since the last departure."""
    wait_until(
        lambda: re.search(r"has joined.*2 worker", survivor.errors.split("has left")[-1]), *nodes
    )


def end_pod(plane, pod, status):
    container = {"name": "worker", "state": {"terminated": {"exitCode": status}}}
    news = {"phase": "Failed" if status else "Succeeded", "containerStatuses": [container]}
    patch = ["--subresource=status", "--type=merge", "--patch", json.dumps({"status": news})]
    done = plane.run("kubectl", "patch", "pod", pod["metadata"]["name"], *patch)
    assert done.returncode == 0, done.stderr


def test_a_failed_pod_is_replaced_and_the_job_does_not_wait_for_it(tools, netlab, tmp_path):
    plane = ControlPlane(netlab(hosts=1), tools("kubernetes"), tmp_path)
    folder = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "job")
    set_count(folder / "servers.yaml", 0)
    assert plane.run(folder / "submit").returncode == 0
    wait_until(lambda: len(ours(plane, "pods")) == 4)
    pods = ours(plane, "pods")
    end_pod(plane, pods[0], 137)
    wait_until(lambda: len(ours(plane, "pods")) == 5)
    end_pod(plane, pods[1], 0)
    done = plane.run("kubectl", "wait", "--for=condition=Complete", "job/gradsum-worker")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("is_elastic", [True, False], ids=["elastic", "rigid"])
def test_a_submitted_job_outlives_an_eviction_and_goes_when_deleted(
    tools, netlab, training, tmp_path, is_elastic
):
    lab, model = netlab(hosts=3), tmp_path / "model"
    plane = ControlPlane(lab, tools("kubernetes"), tmp_path)
    folder = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "job")

    if not is_elastic:
        shared = folder / "job.yaml"
        shared.write_text(re.sub(r".*GRADSUM_MIN_WORKERS.*\n", "", shared.read_text()))

    set_count(folder / "workers.yaml", -1)
    assert "must be greater than or equal to 0" in plane.run(folder / "submit").stderr
    assert not ours(plane)

    set_count(folder / "workers.yaml", 2)
    set_count(folder / "servers.yaml", 0)
    rehearsal = plane.run("kubectl", "create", "-k", folder, "--dry-run=server", "-o", "yaml")
    assert 'DMLC_NUM_SERVER: "0"' in rehearsal.stdout, rehearsal.stderr

    set_count(folder / "servers.yaml", 1)
    submitted = plane.run(folder / "submit")
    assert (submitted.returncode, submitted.stderr) == (0, "")
    assert "already exists" in plane.run(folder / "submit").stderr
    wait_until(lambda: len(ours(plane, "pods")) == 3)
    server_pod, *worker_pods = ours(plane, "pods")
    assert worker_pods[0]["spec"]["containers"][0]["resources"]["requests"]["nvidia.com/gpu"] == "8"

    (policy,) = (each["spec"] for each in ours(plane, "networkpolicies"))
    for selector in (policy["podSelector"], policy["ingress"][0]["from"][0]["podSelector"]):
        for pod in (server_pod, *worker_pods):
            assert selector["matchLabels"].items() <= pod["metadata"]["labels"].items()

    kubelet = Kubelet(plane)
    assert len(kubelet.secret) == 64
    assert kubelet.secret not in submitted.stdout
    kubelet.publish(0, worker_pods[0], *ours(plane, "services"))
    server = kubelet.start(2, server_pod)
    words = training("--steps", 10**6, "--resume", "--checkpoint-every", 10**6)
    workers = [kubelet.start(host, pod, words) for host, pod in enumerate(worker_pods)]
    wait_until(lambda: steps_done(model) > 2, server, *workers)
    for evicted in (0, 1):
        workers[evicted].process.terminate()
        assert wait_for([workers[evicted]], timeout=120) == [143]
        assert bool(checkpoints(model)) != is_elastic
        saved = steps_done(model)
        workers[evicted] = kubelet.start(evicted, worker_pods[evicted], words)
        if is_elastic:
            wait_for_join(workers[1 - evicted], server, *workers)
            saved = steps_done(model)
        wait_until(lambda: steps_done(model) > saved + 2, server, *workers)  # noqa: B023
        assert wait_for(workers, timeout=0) == [None, None]  # the other kept its pod
    for worker in workers:
        worker.process.terminate()
    assert wait_for(workers, timeout=120) == [143, 143]

    saved = checkpoints(model)[-1]
    words += ["--stop-after", "2"]
    finish([kubelet.start(host, pod, words) for host, pod in enumerate(worker_pods)], timeout=120)
    assert checkpoints(model)[-1] == saved + 2
    server.process.terminate()
    assert wait_for([server], timeout=60) == [0]

    assert plane.run("kubectl", "delete", "job", "gradsum-worker").returncode == 0
    wait_until(lambda: not ours(plane))
