"""Kubernetes manifests for a job. They are built as data and dumped, so a user's text is never read as YAML."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import yaml

from oarlock.errors import ConfigError
from oarlock.launch.layout import Layout

Manifest = dict[str, Any]

_SERVER_PORT = 7100
_MASTER_PORT = 7000
_HTTP_PORT = 8000
_MOUNT = "/oarlock"
_USER = "10001"  # The Dockerfile's.
# How long a pod stays on a node that does not answer. Kubernetes' default is five minutes.
_NODE_SECONDS = 30
# A volume that has just been made is empty, and only a pod can fill it.
_AWAIT_FILES = """\
if [ ! -w . ]; then
  echo "user $(id -u) cannot write to the volume; give oarlock k8s its owner: --user $(stat -c %u:%g .)"
  exit 1
fi
[ -e .ready ] || echo "waiting for the job's files, and then a file called .ready"
until [ -e .ready ]; do sleep 1; done
"""
_RESERVED_FLAGS = ("--servers", "--replicas", "--nnodes", "--node-rank", "--master")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Deployment:
    """Workers are an indexed Job, which replaces a failed pod under the same name. Servers are a StatefulSet."""

    name: str
    image: str
    command: Sequence[str]
    workers: int
    servers: int
    replicas: int = 1
    namespace: str | None = None
    cpu: str = "4"
    memory: str = "8Gi"
    server_memory: str = "16Gi"
    gpus: int = 0
    storage: str = "100Gi"
    claim: str | None = None
    user: str = _USER

    def __post_init__(self) -> None:
        # A StatefulSet's name may have 52 characters, and ours add a suffix.
        _check("--name", self.name, r"[a-z]([a-z0-9-]{0,43}[a-z0-9])?", "up to 45 lower-case letters, digits and -")
        for flag, value in (("--namespace", self.namespace), ("--claim", self.claim)):
            _check(flag, value, r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?", "lower-case letters, digits and -")
        _check("--image", self.image, r"\S+", "an image's name, such as example.com/team/trainer:1")
        _check("--user", self.user, r"\d{1,9}(:\d{1,9})?", "a user's number, or that and a group's, such as 1000:100")
        for key in ("cpu", "memory", "server_memory", "storage"):
            _check(
                f"--{key.replace('_', '-')}", getattr(self, key), r"\d+(\.\d+)?([mkMGTP]|[KMGTP]i)?", "like 4 or 8Gi"
            )
        if self.workers < 1 or self.servers < 0 or self.gpus < 0:
            raise ConfigError("a job needs 1 or more workers, and 0 or more servers and GPUs")
        if not self.command or self.command[0] not in ("train", "launch", "serve"):
            raise ConfigError("end with what the workers run: `train JOB.toml ...`, `launch SCRIPT ...` or `serve ...`")
        if self.command[0] == "serve" and (not self.claim or any(word.startswith("--listen") for word in self.command)):
            raise ConfigError("to serve, give --claim, the volume that holds the model, and leave --listen out")
        if self.command[0] == "serve" and self.replicas != 1:
            raise ConfigError("--replicas is for a training job's shards; --workers counts the pods that serve")
        Layout(servers=self.servers, replicas=self.replicas)  # Its checks, before every pod fails them.
        taken = [word for word in self.command if word.split("=")[0] in _RESERVED_FLAGS]
        if self.command[0] == "train" and taken:
            raise ConfigError(f"leave {taken[0]} out of the workers' command; the manifests set it")

    @property
    def _secret(self) -> str:
        """Clients of a served model hold its token, so that is not the training job's."""
        return f"{self.name}-serve-token" if self.command[0] == "serve" else f"{self.name}-token"

    def render(self) -> str:
        kubectl = f"kubectl -n {self.namespace}" if self.namespace else "kubectl"
        secret = f"{kubectl} create secret generic {self._secret} --from-literal=token=$(openssl rand -hex 32)"
        note = f"# First make the job's token:\n#   {secret}\n"
        if not self.claim:
            unpack = f"{kubectl} exec -i job/{self.name}-worker -c files -- sh -c 'tar x && touch .ready'"
            note += f"# Once this is applied, the workers wait for their files:\n#   tar c job.toml data | {unpack}\n"
        return note + to_yaml(self.manifests())

    def manifests(self) -> list[Manifest]:
        if self.command[0] == "serve":
            return self._scorers()
        everyone = {"matchLabels": self._labels()}
        # Names must resolve before pods are ready, since workers become ready by finding each other.
        names = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": self._labels()}
        # Gloo picks its own ports, so the job's pods may reach each other on any. No other pod may reach them.
        fence = {
            "podSelector": everyone,
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [{"podSelector": everyone}]}],
        }
        volume = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": self.storage}}}
        return [
            self._object("v1", "Service", self.name, names),
            self._object("networking.k8s.io/v1", "NetworkPolicy", self.name, fence),
            *([] if self.claim else [self._object("v1", "PersistentVolumeClaim", self.name, volume)]),
            *([self._servers()] if self.servers else []),
            self._workers(),
            *self._keeper(),
        ]

    def _scorers(self) -> list[Manifest]:
        """Named and labelled apart from a job, so that they can run beside the one that writes their models."""
        arguments = ["serve", f"--listen=0.0.0.0:{_HTTP_PORT}", *map(_literal, self.command[1:])]
        container = self._container("serve", arguments, self.memory, []) | {
            "workingDir": _MOUNT,
            "volumeMounts": [{"name": "work", "mountPath": _MOUNT, "readOnly": True}],
            "readinessProbe": {"httpGet": {"path": "/v2/health/ready", "port": _HTTP_PORT}},
            # The Service goes on sending requests for a moment after a pod is told to stop.
            "lifecycle": {"preStop": {"exec": {"command": ["sleep", "5"]}}},
        }
        volumes = [{"name": "work", "persistentVolumeClaim": {"claimName": self.claim, "readOnly": True}}]
        name = f"{self.name}-serve"
        labels = self._labels("serve") | {"app.kubernetes.io/instance": name}
        pod = self._pod("serve", container, {"volumes": volumes}) | {"metadata": {"labels": labels}}
        spec = {"replicas": self.workers, "selector": {"matchLabels": labels}, "template": pod}
        return [
            self._object("v1", "Service", name, {"selector": labels, "ports": [{"port": _HTTP_PORT}]}),
            self._object("apps/v1", "Deployment", name, spec),
        ]

    def _servers(self) -> Manifest:
        health = {"httpGet": {"path": "/health", "port": _SERVER_PORT}, "periodSeconds": 10, "timeoutSeconds": 5}
        container = self._container("server", ["server", "--listen", f"0.0.0.0:{_SERVER_PORT}"], self.server_memory, [])
        container |= {
            "ports": [{"name": "tables", "containerPort": _SERVER_PORT}],
            "readinessProbe": health,
            # Generous, because restarting a server costs every worker its steps since the last checkpoint.
            "livenessProbe": health | {"initialDelaySeconds": 30, "failureThreshold": 12},
        }
        apart = {"labelSelector": {"matchLabels": self._labels("server")}, "topologyKey": "kubernetes.io/hostname"}
        spread = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]}
        spec = {
            "serviceName": self.name,
            "replicas": self.servers,
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": self._labels("server")},
            "template": self._pod("server", container, {"affinity": {"podAntiAffinity": spread}}),
        }
        return self._object("apps/v1", "StatefulSet", f"{self.name}-server", spec)

    def _workers(self) -> Manifest:
        index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
        servers = ",".join(f"{self.name}-server-{k}.{self.name}:{_SERVER_PORT}" for k in range(self.servers))
        variables = [
            {"name": "NODE_RANK", "valueFrom": index},
            {"name": "OARLOCK_SERVERS", "value": servers},
            {"name": "OARLOCK_REJOIN", "value": "1"},
        ]
        place = [f"--nnodes={self.workers}", "--node-rank=$(NODE_RANK)"]
        if self.replicas > 1:
            place.append(f"--replicas={self.replicas}")
        if self.workers > 1:
            place.append(f"--master={self.name}-worker-0.{self.name}:{_MASTER_PORT}")
        arguments = [self.command[0], *place, *map(_literal, self.command[1:])]
        container = self._container("worker", arguments, self.memory, variables)
        work = {"name": "work", "mountPath": _MOUNT}
        container |= {"workingDir": _MOUNT, "volumeMounts": [work, {"name": "shm", "mountPath": "/dev/shm"}]}
        if self.gpus:
            container["resources"]["limits"]["nvidia.com/gpu"] = self.gpus
        volumes = [
            {"name": "work", "persistentVolumeClaim": {"claimName": self.claim or self.name}},
            # A container has 64 MB there otherwise, too little for NCCL and for a DataLoader's processes.
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ]
        pod: Manifest = {"restartPolicy": "Never", "subdomain": self.name, "volumes": volumes}
        if not self.claim:
            files = self._container("files", [_literal(_AWAIT_FILES)], self.memory, [])
            pod["initContainers"] = [files | {"command": ["sh", "-c"], "workingDir": _MOUNT, "volumeMounts": [work]}]
        rules = [
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            # Stopped by SIGTERM, as when the pod is deleted by hand.
            {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [143]}},
            # A mistake in the code, the data or the arguments would only happen again.
            {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1, 2]}},
        ]
        spec = {
            "completionMode": "Indexed",
            "completions": self.workers,
            "parallelism": self.workers,
            # With a limit for each worker, the delay before a replacement doubles only with that worker's own losses.
            "backoffLimitPerIndex": 20,
            "maxFailedIndexes": 0,
            "podFailurePolicy": {"rules": rules},
            # The others stand by when they have finished, in case pod 0 is replaced.
            "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
            "template": self._pod("worker", container, pod),
        }
        return self._object("batch/v1", "Job", f"{self.name}-worker", spec)

    def _keeper(self) -> list[Manifest]:
        """The only pod with an account on Kubernetes' API. `keeper.py` says what it is for."""
        name = f"{self.name}-keeper"
        size = {"cpu": "100m", "memory": "256Mi"}
        container = self._container("keeper", ["k8s-keeper", self.name], size["memory"], [])
        container["resources"] = {"requests": size, "limits": size}
        pod = self._pod("keeper", container, {"serviceAccountName": name, "automountServiceAccountToken": True})
        rules = [
            # A Job's pods have random names, so these two cannot be narrowed to ours.
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "delete"]},
            {"apiGroups": [""], "resources": ["pods/status"], "verbs": ["patch"]},
            {"apiGroups": ["batch"], "resources": ["jobs"], "resourceNames": [f"{self.name}-worker"], "verbs": ["get"]},
            {
                "apiGroups": ["apps"],
                "resources": ["statefulsets/scale", "deployments/scale"],
                "resourceNames": [f"{self.name}-server", name],
                "verbs": ["patch"],
            },
        ]
        rbac = "rbac.authorization.k8s.io"
        binding = {
            "roleRef": {"apiGroup": rbac, "kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name}],
        }
        spec = {"replicas": 1, "selector": {"matchLabels": self._labels("keeper")}, "template": pod}
        return [
            self._object("v1", "ServiceAccount", name),
            self._object(f"{rbac}/v1", "Role", name) | {"rules": rules},
            self._object(f"{rbac}/v1", "RoleBinding", name) | binding,
            self._object("apps/v1", "Deployment", name, spec),
        ]

    def _container(self, role: str, arguments: list[str], memory: str, variables: Sequence[object]) -> Manifest:
        token = {"secretKeyRef": {"name": self._secret, "key": "token"}}
        if self.user != _USER:  # The image has no name and no home for this user, and torch's caches ask for both.
            variables = [*variables, {"name": "USER", "value": "oarlock"}, {"name": "HOME", "value": "/tmp"}]
        return {
            "name": role,
            "image": self.image,
            "command": ["oarlock"],
            "args": arguments,
            "env": [{"name": "OARLOCK_TOKEN", "valueFrom": token}, *variables],
            "resources": {
                "requests": {"cpu": self.cpu, "memory": memory},
                "limits": {"cpu": self.cpu, "memory": memory},
            },
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }

    def _pod(self, role: str, container: Manifest, extra: Manifest) -> Manifest:
        user, _, group = self.user.partition(":")
        security = {
            "runAsNonRoot": int(user) != 0,
            "runAsUser": int(user),
            "runAsGroup": int(group or user),
            # Many drivers of shared volumes ignore this, and `--user` is then the way to write there.
            "fsGroup": int(group or user),
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        taints = [f"node.kubernetes.io/{state}" for state in ("unreachable", "not-ready")]
        spec = {
            "terminationGracePeriodSeconds": 300,  # Time for the checkpoint that SIGTERM asks for.
            "automountServiceAccountToken": False,
            # A Service named "oarlock" would otherwise set variables that begin with OARLOCK_.
            "enableServiceLinks": False,
            # Our process would be number 1 otherwise, which ignores SIGTERM until it has set a handler.
            "shareProcessNamespace": True,
            "securityContext": security,
            "tolerations": [
                {"key": taint, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _NODE_SECONDS}
                for taint in taints
            ],
            "containers": [container],
        }
        return {"metadata": {"labels": self._labels(role)}, "spec": spec | extra}

    def _labels(self, role: str | None = None) -> dict[str, str]:
        labels = {"app.kubernetes.io/name": "oarlock", "app.kubernetes.io/instance": self.name}
        return labels | ({"app.kubernetes.io/component": role} if role else {})

    def _object(self, version: str, kind: str, name: str, spec: Manifest | None = None) -> Manifest:
        metadata = {"name": name, "labels": self._labels()} | ({"namespace": self.namespace} if self.namespace else {})
        return {"apiVersion": version, "kind": kind, "metadata": metadata} | ({"spec": spec} if spec else {})


def to_yaml(documents: Sequence[Manifest]) -> str:
    return str(yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True))


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Kubernetes reads more bare words as numbers and booleans than PyYAML does, such as 1e3 and y.
        bare = re.fullmatch(r"[A-Za-z][\w./-]+", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if bare else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def _literal(argument: str) -> str:
    """Kubernetes expands $(NAME) in a container's arguments, and reads $$ as $."""
    return argument.replace("$", "$$")


def _check(flag: str, value: str | None, pattern: str, wanted: str) -> None:
    if value is not None and not re.fullmatch(pattern, value, re.ASCII):
        raise ConfigError(f"{flag} is {value!r}; it must be {wanted}")
