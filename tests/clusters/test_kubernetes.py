"""The manifests under Kubernetes' real API server, controllers and scheduler, with a stand-in for the kubelets."""

import contextlib
import itertools
import json
import shutil
import time
import urllib.request

import pytest
import resumable
import scenarios
from clusters.control_plane import ControlPlane
from clusters.kubelet import Kubelets
from processes import oarlock, plant, stored_bytes, wait_for, write_script

from oarlock.run.failover import losses

pytestmark = pytest.mark.timeout(1200)
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def kubelets(network, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        api = ControlPlane(tmp_path_factory.mktemp("kubernetes"), stack)
        kubelets = Kubelets(api, network, tmp_path_factory.mktemp("pods"), [f"node{k}" for k in range(5)])
        stack.callback(kubelets.close)
        yield kubelets


class Job:
    """The job `ctr`, in a namespace that has the strictest security level, and a volume that is a folder."""

    def __init__(self, kubelets, volume):
        self.kubelets = kubelets
        self.volume = volume
        self.namespace = f"test-{next(NUMBERS)}"
        self._api = kubelets.api
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self._api.call("POST", "namespaces", {"metadata": {"name": self.namespace, "labels": labels}})
        spec = {"capacity": {"storage": "1Ti"}, "accessModes": ["ReadWriteMany"], "hostPath": {"path": str(volume)}}
        spec["claimRef"] = {"namespace": self.namespace, "name": "ctr"}
        self._api.call("POST", "persistentvolumes", {"metadata": {"name": self.namespace}, "spec": spec})
        for secret in ("ctr-token", "ctr-serve-token"):
            self.kubectl("create", "secret", "generic", secret, "--from-literal=token=test")

    def kubectl(self, *words):
        return self._api.kubectl("--namespace", self.namespace, *words).stdout

    def apply(self, *words):
        manifests = self.volume / ".manifests.yaml"
        manifests.write_text(oarlock("k8s", "--name", "ctr", *words).stdout)
        self.kubectl("apply", "--validate=strict", "--warnings-as-errors", "--filename", manifests)

    def pods(self, prefix=""):
        found = self._api.call("GET", f"namespaces/{self.namespace}/pods")["items"]
        return [pod for pod in found if pod["metadata"]["name"].startswith(f"ctr-{prefix}")]

    def pod(self, prefix):
        """The one that runs now."""

        def running():
            found = [pod for pod in self.pods(prefix) if "deletionTimestamp" not in pod["metadata"]]
            return [pod for pod in found if pod["status"]["phase"] == "Running"]

        (pod,) = self.wait(running, prefix)
        return pod

    def history(self, prefix=""):
        """The logs of all the pods that there have been, in order."""
        ours = [pod for pod in list(self.kubelets.pods.values()) if pod.namespace == self.namespace]
        return [pod.log.read_text() for pod in ours if pod.name.startswith(f"ctr-{prefix}")]

    def evict(self, prefix):
        """As `kubectl drain` does."""
        name = self.pod(prefix)["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self._api.call("POST", f"namespaces/{self.namespace}/pods/{name}/eviction", eviction)

    def status(self):
        return self._api.call("GET", f"/apis/batch/v1/namespaces/{self.namespace}/jobs/ctr-worker")["status"]

    def outcome(self):
        held = {each["type"] for each in self.status().get("conditions", []) if each["status"] == "True"}
        return held & {"Complete", "Failed"}

    def wait(self, condition, what):
        try:
            return wait_for(lambda: condition() or time.sleep(0.3), what, 400)
        except AssertionError as error:
            error.add_note("\n----\n".join([self.kubectl("get", "pods,events"), *self.history()]))
            raise

    def reach(self, step):
        self.wait(lambda: (self.volume / f"paused-{step}").exists() or self.outcome(), f"step {step}")
        assert not self.outcome(), self.history()

    def ends(self, outcome):
        assert self.wait(self.outcome, "the job's end") == {outcome}, self.history()
        ended = ("Succeeded", "Failed")
        self.wait(lambda: all(pod["status"]["phase"] in ended for pod in self.pods()), "every pod to stop")
        assert not self.pods("server") and not self.pods("keeper")


@pytest.fixture
def job(kubelets, tmp_path):
    job = Job(kubelets, tmp_path)
    yield job
    job.kubectl("delete", "jobs,statefulsets,deployments", "--all")


def resumable_job(job, *faults, options=()):
    scenarios.write_all(job.volume)
    plant(job.volume, *faults)
    (job.volume / ".ready").touch()
    job.apply("--workers", 2, "--servers", 2, *options, "launch", resumable.__file__, "run")


def delete_worker_1(job, paused_at):
    job.kubectl("delete", "pod", "--wait=false", job.pod("worker-1")["metadata"]["name"])
    job.wait(lambda: "stopping" in job.history("worker-1")[0], "the signal")
    (job.volume / f"go-{paused_at}").touch()


@pytest.fixture(scope="module")
def unbroken(network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    scenarios.write_all(folder)
    layout = ["--workers", 2, "--servers", 2]
    oarlock("launch", *layout, resumable.__file__, "run", cwd=folder, env={"OARLOCK_SHARED_MEMORY": 0})
    model = stored_bytes(folder / "run/model")
    assert len(model) >= 3
    return model


def test_the_documented_command_waits_for_its_files_trains_and_leaves_a_model_to_serve(job, clicks):
    job.apply("--workers", 2, "--servers", 2, "train", "job.toml", "--out", "run")
    job.wait(lambda: "".join(job.history("worker")).count("waiting for the job's files") == 2, "the workers")
    assert len({job.pod(f"server-{k}")["spec"]["nodeName"] for k in (0, 1)}) == 2
    shutil.copytree(clicks.folder, job.volume, dirs_exist_ok=True)
    (job.volume / ".ready").touch()
    job.ends("Complete")
    assert json.loads((job.volume / "run/metrics.json").read_text())["test"]["auc"] > 0.7
    assert len(job.history("worker")) == 2

    job.apply("--claim", "ctr", "--workers", 1, "serve", "run/model")
    job.kubectl("wait", "--for=condition=Available", "--timeout=200s", "deployment/ctr-serve")
    row = json.dumps({"user": ["u1"], "item": ["i1"], "views": [3], "age": [40]}).encode()
    url = f"http://{job.pod('serve-')['status']['podIP']}:8000/predict"
    request = urllib.request.Request(url, row, {"Authorization": "Bearer test", "Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
        assert 0 < json.load(answer)["predictions"][0] < 1


def test_an_evicted_worker_is_the_only_pod_that_is_replaced(job, unbroken):
    resumable_job(job, "hold-8", "pause-23")
    job.reach(8)
    job.evict("worker-0")
    job.reach(23)
    delete_worker_1(job, paused_at=23)
    job.ends("Complete")
    assert [len(job.history(role)) for role in ("worker-0", "worker-1", "server")] == [2, 2, 2]
    assert "".join(job.history("worker-0")).count("with a checkpoint") == 2
    assert stored_bytes(job.volume / "run/model") == unbroken


def test_with_replicas_evictions_cost_no_finished_step(job, unbroken):
    # A copy of a shard is begun only between two steps.
    resumable_job(job, "rest-8", "rest-13", "pause-23", options=["--replicas", 2])
    for server, step in enumerate((8, 13)):
        job.reach(step)
        job.evict(f"server-{server}")
        refilled = 2 * (server + 1)
        job.wait(lambda n=refilled: job.history("worker-0")[0].count("has two copies again") == n, "the catch-up")
        (job.volume / f"go-{step}").touch()
    job.reach(23)
    assert "restarting" not in "".join(job.history("worker"))
    delete_worker_1(job, paused_at=23)
    job.ends("Complete")
    assert [len(job.history(role)) for role in ("worker-0", "worker-1", "server")] == [1, 2, 4]
    assert losses.totals(job.volume / "run") == {"failovers": 2, "steps_redone": 0}
    assert stored_bytes(job.volume / "run/model") == unbroken


def test_the_pods_of_a_vanished_node_are_replaced(job, unbroken):
    resumable_job(job, "pause-13")
    job.reach(13)
    for node in {job.pod(role)["spec"]["nodeName"] for role in ("worker-1", "server-1")}:
        job.kubelets.vanish(node)
    (job.volume / "go-13").touch()
    job.ends("Complete")
    assert [len(job.history(role)) for role in ("worker-1", "server-1")] == [2, 2]
    assert stored_bytes(job.volume / "run/model") == unbroken


def test_pod_0_finds_its_peers_when_it_is_replaced_after_they_have_finished(job):
    script = """
        import pathlib, time
        from oarlock import fleet
        fleet.init()
        fleet.barrier_worker()
        if fleet.is_first_worker() and not pathlib.Path("once").exists():
            pathlib.Path("once").touch()
            time.sleep(600)
    """
    (job.volume / ".ready").touch()
    job.apply("--workers", 2, "--servers", 0, "launch", write_script(script, job.volume).name)
    job.wait(lambda: "stands by" in "".join(job.history("worker-1")), "pod 1 to finish")
    job.evict("worker-0")
    job.ends("Complete")
    assert [len(job.history(role)) for role in ("worker-0", "worker-1")] == [2, 1]


def test_a_mistake_fails_the_job_at_once_and_applying_it_again_starts_it_again(job):
    script = "from oarlock import fleet\nfleet.init()\nassert fleet.is_first_worker() or {}\nfleet.barrier_worker()"
    command = ["--workers", 2, "--servers", 1, "launch", write_script(script.format(False), job.volume).name]
    (job.volume / ".ready").touch()
    job.apply(*command)
    job.ends("Failed")
    assert len(job.history("worker")) == 2 and "restarting" not in "".join(job.history("worker"))
    write_script(script.format(True), job.volume)
    job.kubectl("delete", "job", "ctr-worker")
    job.apply(*command)
    job.ends("Complete")
