"""The pod that does for a job what Kubernetes does not: replace the pods of a lost node, and stop the servers.

Only a pod's own node can report that it has ended, so the pods of a node that has vanished stay "Terminating"
and are never replaced. The keeper gives them up. One that still runs behind a cut link can do no harm: the
servers and the other workers refuse the messages of an earlier attempt.
"""

import http.client
import json
import ssl
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from oarlock.errors import ConfigError
from oarlock.log import logger
from oarlock.runtime import environment

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PAUSE_SECONDS = 5.0
# A Job that is missing may be about to be applied, or applied again.
_MISSING_SECONDS = 60.0
# How long after a pod's grace period its node may take to report the end.
_OVERDUE = timedelta(seconds=60)


class _Refused(Exception):
    pass


def keep(name: str) -> None:
    """Watch over the job `name`, until this pod is stopped. When the job has ended, it asks for that itself."""
    if not _ACCOUNT.is_dir():
        raise ConfigError("this command is for a pod of the manifests that `oarlock k8s` prints")
    last_seen = time.monotonic()
    while True:
        try:
            job = _request("GET", "apis/batch/v1", f"jobs/{name}-worker")
            if job is not None:
                last_seen = time.monotonic()
            _give_up_lost_pods(name)
            if _has_ended(job) if job else time.monotonic() - last_seen > _MISSING_SECONDS:
                logger.info("the job has ended; stopping its servers")
                for workload in (f"statefulsets/{name}-server", f"deployments/{name}-keeper"):
                    _request("PATCH", "apis/apps/v1", f"{workload}/scale", {"spec": {"replicas": 0}})
        except (OSError, http.client.HTTPException, _Refused) as error:
            logger.warning("Kubernetes' API: %s; trying again", error)
        time.sleep(_PAUSE_SECONDS)


def _has_ended(job: dict[str, Any]) -> bool:
    conditions = _conditions(job)
    return "Complete" in conditions or "Failed" in conditions


def _give_up_lost_pods(name: str) -> None:
    ours = f"app.kubernetes.io/name=oarlock,app.kubernetes.io/instance={name}"
    for pod in filter(_is_lost, _request("GET", "api/v1", f"pods?labelSelector={ours}")["items"]):
        path = f"pods/{pod['metadata']['name']}"
        logger.warning("giving up %s, since its node %s does not answer", path, pod["spec"].get("nodeName"))
        # A server's successor has the same name.
        same = {"uid": pod["metadata"]["uid"]}
        # A Job replaces a pod that has failed, and a StatefulSet one that is gone.
        _request("PATCH", "api/v1", f"{path}/status", {"metadata": same, "status": {"phase": "Failed"}})
        _request("DELETE", "api/v1", path, {"gracePeriodSeconds": 0, "preconditions": same})


def _is_lost(pod: dict[str, Any]) -> bool:
    if (deadline := pod["metadata"].get("deletionTimestamp")) is None or pod["status"]["phase"] == "Succeeded":
        return False
    conditions = _conditions(pod)
    # A node that answers may have a taint too, but its pods are ready while they write their checkpoint.
    if conditions.get("DisruptionTarget") == "DeletionByTaintManager" and "Ready" not in conditions:
        return True
    return datetime.now(UTC) > datetime.fromisoformat(deadline) + _OVERDUE


def _conditions(thing: dict[str, Any]) -> dict[str, str]:
    """Those that hold, with their reasons."""
    listed = thing.get("status", {}).get("conditions", [])
    return {each["type"]: each.get("reason", "") for each in listed if each["status"] == "True"}


def _request(method: str, group: str, path: str, body: object = None) -> Any:
    """The answer about something in this pod's namespace, or None if there is no such thing."""
    connection = http.client.HTTPSConnection(
        environment.variable("KUBERNETES_SERVICE_HOST") or "kubernetes.default.svc",
        int(environment.variable("KUBERNETES_SERVICE_PORT") or 443),
        timeout=30,
        context=ssl.create_default_context(cafile=_ACCOUNT / "ca.crt"),
    )
    headers = {
        "Authorization": f"Bearer {(_ACCOUNT / 'token').read_text()}",  # It is renewed every hour.
        "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
    }
    url = f"/{group}/namespaces/{(_ACCOUNT / 'namespace').read_text()}/{path}"
    try:
        connection.request(method, url, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        answer = response.read()
    finally:
        connection.close()
    if response.status == http.HTTPStatus.NOT_FOUND:
        return None
    if response.status >= http.HTTPStatus.MULTIPLE_CHOICES:
        raise _Refused(f"{method} {path}: {answer.decode(errors='replace')}")
    return json.loads(answer)
