"""A real Kubernetes control plane on loopback. It has no kubelet, so pods are scheduled and never run."""

import contextlib
import json
import secrets
import subprocess

from tools.cluster import Cluster
from tools.servers import accepts, free_ports, running

REQUIRED = {"image": {"repository": "registry.example/casfs"}, "store": "s3://images/casfs"}


def _write_credentials(directory, port):
    token = secrets.token_hex()
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", directory / "accounts.key", "2048"], check=True, capture_output=True)
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(directory / "certs/apiserver.crt")}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (directory / "kubeconfig").write_text(json.dumps(kubeconfig))
    (directory / "kubeconfig").chmod(0o600)


@contextlib.contextmanager
def control_plane(directory):
    cluster = Cluster(directory)
    port, client_port, peer_port = free_ports(3)
    client, peer = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
    _write_credentials(directory, port)
    etcd = ["etcd", "--data-dir=data", f"--listen-client-urls={client}", f"--advertise-client-urls={client}"]
    etcd += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"]
    apiserver = [
        *("kube-apiserver", f"--etcd-servers={client}", f"--secure-port={port}", "--cert-dir=../certs"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *("--token-auth-file=../tokens.csv", "--authorization-mode=RBAC", "--allow-privileged"),
        *("--service-account-key-file=../accounts.key", "--service-account-signing-key-file=../accounts.key"),
        *("--service-account-issuer=https://127.0.0.1", "--service-cluster-ip-range=127.1.0.0/24"),
        # With no kubelet, nothing would lift the taint that a new node gets.
        "--disable-admission-plugins=TaintNodesByCondition,ServiceAccount",
    ]
    component = ["--kubeconfig=../kubeconfig", "--secure-port=0", "--leader-elect=false"]
    controllers = ["--controllers=deployment,replicaset,daemonset", "--flex-volume-plugin-dir=plugins"]

    def ready():
        return accepts(port) and not cluster.kubectl("get", "--raw=/readyz", check=False).returncode

    with (
        running(etcd, directory / "etcd", lambda: accepts(client_port)),
        running(apiserver, directory / "apiserver", ready),
        running(["kube-scheduler", *component], directory / "scheduler", lambda: True),
        running(["kube-controller-manager", *component, *controllers], directory / "controllers", lambda: True),
    ):
        yield cluster
