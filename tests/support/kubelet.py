"""In place of scheduler, kubelet and DNS: runs the pods that the controllers make, and reports on them."""

import base64
import os
import re
import signal
import tempfile
import time
from pathlib import Path

from cluster import role_of
from commands import wait_until


class Kubelet:
    def __init__(self, cluster, namespace, node):
        self._cluster, self._namespace, self._node = cluster, namespace, node
        self._pods, self._containers, self._reported = {}, {}, {}

    def run_until(self, condition):
        def turn():
            self._sync()
            time.sleep(0.2)
            return condition()

        return wait_until(turn)

    def containers(self, role):
        """In the order in which they started."""
        return [one for name, one in self._containers.items() if role_of(self._pods[name]) == role]

    def passes(self, container, probe):
        name = next(name for name, one in self._containers.items() if one is container)
        spec = self._pods[name]["spec"]["containers"][0]
        asked = spec[probe]["httpGet"]
        port = next(port["containerPort"] for port in spec["ports"] if port["name"] == asked["port"])
        return container.get(port, asked["path"]) is not None

    def _sync(self):
        for name, pod in self._cluster.list(self._namespace, "pods").items():
            if name not in self._pods:
                binding = {"metadata": {"name": name}, "target": {"name": "node"}}
                self._cluster.call(
                    "POST", f"/api/v1/namespaces/{self._namespace}/pods/{name}/binding", binding
                )
                self._containers[name] = self._start(pod)
            elif _is_deleted(pod) and not _is_deleted(self._pods[name]):
                self._containers[name].signal(signal.SIGTERM)
            self._pods[name] = pod
            self._report(name, self._containers[name])
        self._node.publish(dict(self._names()))

    def _report(self, name, container):
        status = container.status
        state = str(self.passes(container, "readinessProbe")) if status is None else status
        if self._reported.get(name) == state:
            return
        self._reported[name] = state
        if status is None:
            place = {"podIP": container.address, "podIPs": [{"ip": container.address}]}
            ready = [{"type": "Ready", "status": state}]
            self._cluster.report(self._pods[name], {"phase": "Running", "conditions": ready} | place)
        else:
            self._cluster.report_exit(self._pods[name], status)

    def _names(self):
        """A Service's name leads to a pod that the endpoints controller lists as ready for it."""
        for service, endpoints in self._cluster.list(self._namespace, "endpoints").items():
            for subset in endpoints.get("subsets", []):
                for address in subset.get("addresses", []):
                    yield service, address["ip"]
                    if "hostname" in address:
                        yield f"{address['hostname']}.{service}", address["ip"]

    def _start(self, pod):
        spec, image = pod["spec"], self._node.image
        (container,), security = spec["containers"], spec["securityContext"]
        environment = self._environment(pod)

        def expanded(word):
            return re.sub(r"\$(\$)|\$\((\w+)\)", lambda m: m[1] or environment.get(m[2], m[0]), word)

        volumes = {one["name"]: self._volume(one, security["fsGroup"]) for one in spec["volumes"]}
        return self._node.start(
            spec.get("hostname", pod["metadata"]["name"]),
            [expanded(word) for word in container.get("command", image.entrypoint) + container["args"]],
            [
                (volumes[one["name"]], one["mountPath"], one.get("readOnly"))
                for one in container["volumeMounts"]
            ],
            environment,
            "{runAsUser}:{runAsGroup}".format(**security),
            container["securityContext"]["readOnlyRootFilesystem"],
        )

    def _environment(self, pod):
        container, environment = pod["spec"]["containers"][0], {}
        for source in container.get("envFrom", []):
            environment |= self._data("configmaps", source["configMapRef"]["name"])
        for variable in container.get("env", []):
            if "value" in variable:
                environment[variable["name"]] = variable["value"]
            else:
                field = variable["valueFrom"]["fieldRef"]["fieldPath"]
                section, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", field).groups()
                environment[variable["name"]] = pod["metadata"][section][key]
        return environment

    def _volume(self, volume, group):
        """It belongs to root and the pod's fsGroup."""
        if claim := volume.get("persistentVolumeClaim"):
            assert claim["claimName"] in self._cluster.list(self._namespace, "persistentvolumeclaims")
            path = self._node.directory / claim["claimName"]
            path.mkdir(exist_ok=True)
        else:
            path = Path(tempfile.mkdtemp(dir=self._node.directory))
        files = {}
        if source := volume.get("secret"):
            coded = self._data("secrets", source["secretName"])
            files = {name: base64.b64decode(text) for name, text in coded.items()}
        elif source := volume.get("configMap"):
            files = {name: text.encode() for name, text in self._data("configmaps", source["name"]).items()}
        for name, content in files.items():
            (path / name).write_bytes(content)
            (path / name).chmod(source["defaultMode"])
        for entry in (path, *(path / name for name in files)):
            os.chown(entry, 0, group)
        path.chmod(0o2775)
        return path

    def _data(self, kind, name):
        return self._cluster.list(self._namespace, kind)[name]["data"]


def _is_deleted(pod):
    return "deletionTimestamp" in pod["metadata"]
