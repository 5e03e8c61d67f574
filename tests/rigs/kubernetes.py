"""A Kubernetes control plane of its own, on the loopback of a lab's host 0. It has no kubelet, so
pods are made but stay pending."""

import json
import secrets
import subprocess
from pathlib import Path
from typing import Any

from rigs.lab import Lab, wait_until


class ControlPlane:
    def __init__(self, lab: Lab, programs: Path, folder: Path) -> None:
        self.lab, self.bin, self.folder = lab, programs / "bin", folder
        self.config = folder / "kubeconfig"
        self._write_credentials()
        store = lab.start("etcd", 0, [f"{self.bin}/etcd", f"--data-dir={folder}/etcd"], {})
        server = lab.start("kube-apiserver", 0, self._api_server(), {})
        wait_until(
            lambda: self.run("kubectl", "get", "--raw=/readyz").stdout == "ok", server, store
        )
        manager = lab.start("kube-controller-manager", 0, self._controller_manager(), {})
        wait_until(lambda: self.get("serviceaccounts"), manager)

    def run(self, *words: object) -> subprocess.CompletedProcess[str]:
        """Runs a command whose kubectl knows only this control plane."""
        variables = [f"PATH={self.bin}:/usr/bin:/bin", f"KUBECONFIG={self.config}"]
        command = self.lab.command(
            "exec", 0, "env", "-i", f"HOME={self.folder}", *variables, *words
        )
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    def get(self, kinds: str) -> list[dict[str, Any]]:
        done = self.run("kubectl", "get", kinds, "--output=json")
        assert done.returncode == 0, done.stderr
        return list(json.loads(done.stdout)["items"])

    def _write_credentials(self) -> None:
        token = secrets.token_hex(16)
        (self.folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", self.folder / "accounts.key"], check=True)
        cluster = {
            "server": "https://127.0.0.1:6443",
            "certificate-authority": f"{self.folder}/apiserver.crt",
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        }
        self.config.write_text(json.dumps(config))

    def _api_server(self) -> list[str]:
        return [
            f"{self.bin}/kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--advertise-address={self.lab.address(0)}",
            f"--cert-dir={self.folder}",
            f"--token-auth-file={self.folder}/tokens",
            "--authorization-mode=RBAC",
            "--service-account-issuer=lab",
            f"--service-account-key-file={self.folder}/accounts.key",
            f"--service-account-signing-key-file={self.folder}/accounts.key",
        ]

    def _controller_manager(self) -> list[str]:
        return [
            f"{self.bin}/kube-controller-manager",
            f"--kubeconfig={self.config}",
            "--controllers=job,deployment,replicaset,serviceaccount,garbagecollector",
            "--leader-elect=false",
            "--secure-port=0",
        ]
