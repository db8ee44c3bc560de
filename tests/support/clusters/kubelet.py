"""A stand-in for the nodes' kubelets and for DNS. Each pod is a host, whose commands run as root and in no container.

It heeds a pod's commands, variables, init containers, claim, account, readiness probe and grace period.
"""

import base64
import contextlib
import http.client
import re
import subprocess
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

from clusters.control_plane import PORT
from clusters.network import HEAD
from processes import OARLOCK, environment

# Puts the files of the folder $0 where a pod finds its account.
WITH_ACCOUNT = (
    "mount -t tmpfs none /run && mkdir -p /run/secrets/kubernetes.io"
    ' && cp -r "$0" /run/secrets/kubernetes.io/serviceaccount && exec "$@"'
)


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Kubelets:
    def __init__(self, api, network, folder, nodes):
        self.api = api
        self.network = network
        self.folder = folder
        # By uid, with those that have ended.
        self.pods = {}
        self._nodes = set(nodes)
        self._stopped = threading.Event()
        self._turn = threading.Lock()
        for name in nodes:
            api.call("POST", "nodes", {"metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}}})
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def close(self):
        self._stopped.set()
        self._thread.join()
        for pod in self.pods.values():
            pod.end()

    def vanish(self, node):
        """The node stays in the API, and nothing is heard from it or its pods again."""
        with self._turn:
            self._nodes.remove(node)
            for pod in self.pods.values():
                if pod.node == node:
                    pod.end()

    def _serve(self):
        reported = 0
        while not self._stopped.wait(0.5):
            with self._turn:
                if time.monotonic() - reported > 3:
                    reported = time.monotonic()
                    self._report_nodes()
                listed = {each["metadata"]["uid"]: each for each in self.api.call("GET", "pods")["items"]}
                for uid, described in listed.items():
                    if described["spec"].get("nodeName") in self._nodes:
                        self.pods[uid] = self.pods.get(uid) or Pod(self, described)
                        self.pods[uid].sync(described)
                for uid in self.pods.keys() - listed.keys():
                    self.pods[uid].end()
                self._publish_names()

    def _report_nodes(self):
        room = {"cpu": "64", "memory": "256Gi", "pods": "100"}
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now()}
        for name in self._nodes:
            status = {"capacity": room, "allocatable": room, "conditions": [ready]}
            self.api.call("PATCH", f"nodes/{name}/status", {"status": status})

    def _publish_names(self):
        names = {}
        for part in self.api.call("GET", "/apis/discovery.k8s.io/v1/endpointslices")["items"]:
            service = part["metadata"]["labels"]["kubernetes.io/service-name"]
            for endpoint in part["endpoints"] or []:
                if "hostname" in endpoint and endpoint["conditions"]["ready"]:
                    names[f"{endpoint['hostname']}.{service}"] = endpoint["addresses"][0]
        self.network.publish(names)


class Pod:
    def __init__(self, kubelets, described):
        self._api = kubelets.api
        self._metadata = described["metadata"]
        self._spec = described["spec"]
        self._space = f"namespaces/{self._metadata['namespace']}"
        self._path = f"{self._space}/pods/{self._metadata['name']}"
        self._folder = kubelets.folder / f"{self._metadata['name']}-{self._metadata['uid'][:4]}"
        self._folder.mkdir()
        self._to_run = [*self._spec.get("initContainers", []), *self._spec["containers"]]
        self._process = None
        self._phase = "Pending"
        self._kill_at = None
        self._ready = False
        self._reported = None
        self.name = self._metadata["name"]
        self.namespace = self._metadata["namespace"]
        self.node = self._spec["nodeName"]
        self.log = self._folder / "log"
        self.log.touch()
        self.host = kubelets.network.add_host(self._spec.get("hostname", self._metadata["name"]))

    def sync(self, described):
        deleting = "deletionTimestamp" in described["metadata"]
        if self.host is not None:
            if deleting and self._kill_at is None and self._process:
                self._process.terminate()
                self._kill_at = time.monotonic() + described["metadata"]["deletionGracePeriodSeconds"]
            if self._kill_at is not None and time.monotonic() > self._kill_at:
                self._process.kill()
            self._advance(deleting)
        if deleting and self.host is None:
            same = {"uid": self._metadata["uid"]}
            self._api.call("DELETE", self._path, {"gracePeriodSeconds": 0, "preconditions": same})

    def end(self):
        if self.host is not None:
            self.host.remove()
            self.host = None
            if self._process:
                self._process.wait()

    def _advance(self, deleting):
        code = self._process.poll() if self._process else 0
        is_init = len(self._to_run) > 1
        status = {"podIP": self.host.address, "podIPs": [{"ip": self.host.address}]}
        if code is None:
            self._ready = not is_init and (self._ready or self._answers(self._to_run[0].get("readinessProbe")))
        elif not deleting and (not self._process or self._spec["restartPolicy"] == "Always" or (is_init and not code)):
            if self._process and not code and is_init:
                del self._to_run[0]
            self._start(self._to_run[0])
        else:
            self._ready = False
            self._phase = "Failed" if code or is_init else "Succeeded"
            ended = {"exitCode": code if code >= 0 else 128 - code, "finishedAt": now()}
            container = {key: self._to_run[0][key] for key in ("name", "image")} | {"state": {"terminated": ended}}
            status["initContainerStatuses" if is_init else "containerStatuses"] = [container]
            self.end()
        status |= {"phase": self._phase, "conditions": [{"type": "Ready", "status": str(self._ready)}]}
        if status != self._reported:
            self._api.call("PATCH", f"{self._path}/status", {"status": status})
            self._reported = status

    def _answers(self, probe):
        if probe is None:
            return True
        connection = http.client.HTTPConnection(self.host.address, probe["httpGet"]["port"], timeout=1)
        with contextlib.suppress(OSError), contextlib.closing(connection):
            connection.request("GET", probe["httpGet"]["path"])
            return connection.getresponse().status == 200
        return False

    def _start(self, container):
        variables = {each["name"]: self._value(each) for each in container.get("env", [])}
        command = [
            re.sub(r"\$\$|\$\((\w+)\)", lambda match: variables.get(match[1], match[0]) if match[1] else "$", word)
            for word in (*container["command"], *container["args"])
        ]
        if command[0] == "oarlock":
            command[:1] = OARLOCK
        if self._spec.get("automountServiceAccountToken", True):
            command = ["unshare", "--mount", "sh", "-c", WITH_ACCOUNT, self._write_account(), *command]
        variables |= {"KUBERNETES_SERVICE_HOST": HEAD, "KUBERNETES_SERVICE_PORT": PORT}
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self.host.command(*command),
                cwd=self._working_folder(container),
                env=environment(variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._ready = False
        self._phase = "Pending" if len(self._to_run) > 1 else "Running"

    def _value(self, variable):
        source = variable.get("valueFrom", {})
        if secret := source.get("secretKeyRef"):
            stored = self._api.call("GET", f"{self._space}/secrets/{secret['name']}")
            return base64.b64decode(stored["data"][secret["key"]]).decode()
        if field := source.get("fieldRef"):
            group, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", field["fieldPath"]).groups()
            return self._metadata[group][key]
        return variable.get("value", "")

    def _working_folder(self, container):
        mounts = {mount["mountPath"]: mount["name"] for mount in container.get("volumeMounts", [])}
        if "workingDir" not in container:
            return self._folder
        (volume,) = (each for each in self._spec["volumes"] if each["name"] == mounts[container["workingDir"]])
        name = volume["persistentVolumeClaim"]["claimName"]
        claim = self._api.call("GET", f"{self._space}/persistentvolumeclaims/{name}")
        bound = self._api.call("GET", f"persistentvolumes/{claim['spec']['volumeName']}")
        return Path(bound["spec"]["hostPath"]["path"])

    def _write_account(self):
        account = self._folder / "account"
        account.mkdir(exist_ok=True)
        path = f"{self._space}/serviceaccounts/{self._spec['serviceAccountName']}/token"
        (account / "token").write_text(self._api.call("POST", path, {"spec": {}})["status"]["token"])
        (account / "namespace").write_text(self._metadata["namespace"])
        (account / "ca.crt").write_bytes(self._api.authority.read_bytes())
        return account
