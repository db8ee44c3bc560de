"""Kubernetes' own etcd, API server, controllers and scheduler, from the programs on the PATH."""

import contextlib
import http.client
import json
import secrets
import ssl

import trustme
from clusters.network import HEAD, daemon
from processes import run, wait_for

PORT = 6443


class ControlPlane:
    def __init__(self, folder, stack):
        self.authority = folder / "ca.crt"
        self._token = secrets.token_hex(16)
        self._configuration = folder / "kubeconfig"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.authority)
        issued = authority.issue_cert(HEAD)
        issued.cert_chain_pems[0].write_to_path(folder / "cert")
        issued.private_key_pem.write_to_path(folder / "key")
        (folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        self._tls = ssl.create_default_context(cafile=self.authority)
        self.kubectl("config", "set-cluster", "test", f"--server=https://{HEAD}:{PORT}")
        self.kubectl("config", "set-cluster", "test", f"--certificate-authority={self.authority}")
        self.kubectl("config", "set-credentials", "admin", f"--token={self._token}")
        self.kubectl("config", "set-context", "test", "--cluster=test", "--user=admin")
        self.kubectl("config", "use-context", "test")

        def start(name, *options):
            stack.enter_context(daemon([name, *options], folder / f"{name}.log"))

        start("etcd", f"--data-dir={folder}/etcd")
        start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={HEAD}",
            "--authorization-mode=RBAC",
            f"--token-auth-file={folder}/tokens",
            f"--tls-cert-file={folder}/cert",
            f"--tls-private-key-file={folder}/key",
            "--service-cluster-ip-range=10.99.0.0/24",
            "--service-account-issuer=test",
            f"--service-account-key-file={folder}/key",
            f"--service-account-signing-key-file={folder}/key",
        )
        wait_for(self._is_ready, "the API server")
        client = [f"--kubeconfig={self._configuration}", "--leader-elect=false", "--secure-port=0"]
        start("kube-scheduler", *client)
        start("kube-controller-manager", *client, f"--root-ca-file={self.authority}", "--node-monitor-grace-period=20s")

    def kubectl(self, *words, check=True):
        own = [f"--kubeconfig={self._configuration}", f"--cache-dir={self._configuration.parent}/cache"]
        return run(["kubectl", *own, *words], check=check)

    def call(self, method, path, body=None):
        """None if the object is gone or has changed. A path that does not begin with / is below /api/v1."""
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        with contextlib.closing(http.client.HTTPSConnection(HEAD, PORT, timeout=60, context=self._tls)) as connection:
            headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
            url = path if path.startswith("/") else f"/api/v1/{path}"
            connection.request(method, url, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            answer = response.read()
        if response.status in (404, 409):
            return None
        assert response.status < 300, answer
        return json.loads(answer)

    def _is_ready(self):
        with contextlib.suppress(OSError, AssertionError):
            return self.call("GET", "namespaces/kube-node-lease")
        return False
