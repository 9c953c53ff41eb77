"""A real Kubernetes control plane on loopback: etcd, kube-apiserver and the controllers. It has no nodes."""

import json
import os
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

from commands import PATIENCE, free_port, wait_until
from programs import make, program

_CONTROLLERS = "job,deployment,replicaset,endpoint,garbagecollector,serviceaccount"
_LONG_AGO = "2020-01-01T00:00:00Z"


class Cluster:
    def __init__(self, directory):
        self._directory, self._started = directory, []
        self._url, self._token = f"https://127.0.0.1:{free_port()}", secrets.token_hex()
        self._programs = {
            name: program(name) for name in ("etcd", "kube-apiserver", "kube-controller-manager")
        }
        self._kubeconfig, self._certificate = directory / "kubeconfig", directory / "apiserver.crt"
        self._kubectl, self.keys = program("kubectl"), directory / "keys"

    def start(self):
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            "etcd",
            *("--data-dir=etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            f"--initial-cluster=default={peer}",
        )
        (self._directory / "tokens").write_text(f"{self._token},test,test,system:masters\n")
        server = self._start(
            "kube-apiserver",
            *(f"--etcd-servers={store}", "--cert-dir=.", "--token-auth-file=tokens"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            f"--secure-port={self._url.rpartition(':')[2]}",
            # It makes this key for its own certificate, and any key will do to sign tokens that nobody uses.
            *("--service-account-key-file=apiserver.key", "--service-account-signing-key-file=apiserver.key"),
            *("--service-account-issuer=test", "--service-cluster-ip-range=10.96.0.0/24"),
            "--enable-priority-and-fairness=false",
        )
        wait_until(lambda: server.poll() is not None or self._is_ready())
        assert server.poll() is None, (self._directory / "kube-apiserver.log").read_text()
        place = {"server": self._url, "certificate-authority": str(self._certificate)}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": place}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._kubeconfig.write_text(json.dumps(kubeconfig))
        self._add_kind("keda.sh", "v1alpha1", "ScaledObject")
        self._add_kind("monitoring.coreos.com", "v1", "PodMonitor")
        self._add_kind("monitoring.coreos.com", "v1", "PrometheusRule")
        self._start(
            "kube-controller-manager",
            *("--kubeconfig=kubeconfig", f"--controllers={_CONTROLLERS}", "--leader-elect=false"),
            "--secure-port=0",
        )

    def stop(self):
        for process in self._started:
            process.kill()
            process.wait()

    def make(self, *arguments, status=0):
        """What the project's Makefile prints, with this cluster as the only one that it knows."""
        return make(
            f"KEYS={self.keys}",
            *arguments,
            status=status,
            KUBECONFIG=str(self._kubeconfig),
            KUBECACHEDIR=str(self._directory / "cache"),
            PATH=f"{Path(self._kubectl).parent}{os.pathsep}{os.environ['PATH']}",
            NO_PROXY="127.0.0.1",
        )

    def call(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{kind}"}
        request = urllib.request.Request(self._url + path, body and json.dumps(body).encode(), headers)
        request.method = method
        secure = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self._certificate))
        opener = urllib.request.build_opener(secure, urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=PATIENCE) as response:
            return json.load(response)

    def list(self, namespace, kind):
        """By name. `kind` is such as `pods` or `batch/v1/jobs`."""
        group, _, plural = kind.rpartition("/")
        path = f"/{f'apis/{group}' if group else 'api/v1'}/namespaces/{namespace}/{plural}"
        return {one["metadata"]["name"]: one for one in self.call("GET", path)["items"]}

    def waiting_pods(self, namespace, count, role=None):
        """The pods that have not run, once the controllers have made `count` of them."""

        def waiting():
            pods = [pod for pod in self.list(namespace, "pods").values() if role in (None, role_of(pod))]
            return [pod for pod in pods if pod["status"]["phase"] == "Pending"]

        wait_until(lambda: len(waiting()) == count)
        return waiting()

    def report(self, pod, status):
        """As a kubelet would."""
        path = "/api/v1/namespaces/{namespace}/pods/{name}/status".format(**pod["metadata"])
        try:
            self.call("PATCH", path, {"status": status})
        except urllib.error.HTTPError as error:
            if error.code != 404:  # a Job that has ended deletes its other pods
                raise

    def report_exit(self, pod, status, preempted=False):
        """The time is long past, which spares the wait for the Job's back-off."""
        container = pod["spec"]["containers"][0]
        state = {"terminated": {"exitCode": status, "finishedAt": _LONG_AGO}}
        report = {
            "phase": "Failed" if status else "Succeeded",
            "containerStatuses": [{"name": container["name"], "image": container["image"], "state": state}],
            "conditions": [{"type": "DisruptionTarget", "status": "True"}] if preempted else [],
        }
        self.report(pod, report)

    def outcome(self, namespace, job):
        """`Complete`, `Failed`, or None while the Job goes on."""
        conditions = self.list(namespace, "batch/v1/jobs")[job]["status"].get("conditions", [])
        return next((one["type"] for one in conditions if one["type"] in ("Complete", "Failed")), None)

    def _start(self, name, *arguments):
        with (self._directory / f"{name}.log").open("w") as log:
            command = [self._programs[name], *arguments]
            environment = {"GOGC": "400"}  # spends memory to save processor time
            process = subprocess.Popen(command, cwd=self._directory, env=environment, stdout=log, stderr=log)
        self._started.append(process)
        return process

    def _is_ready(self):
        try:
            return self.call("GET", "/api/v1/namespaces/default")
        except OSError:
            return False

    def _add_kind(self, group, version, kind):
        """A stand-in for an add-on's definition. It takes any fields."""
        plural = f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        }
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        self.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)


def role_of(pod):
    return pod["metadata"]["labels"]["app.kubernetes.io/component"]
