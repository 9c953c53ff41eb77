"""`make deploy` and `make undeploy`: one run in one namespace of kubectl's current cluster."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from distrl.config import yaml_text
from distrl.config.sources import from_command_line, gather
from distrl.config.validation import validate
from distrl.core.errors import DistrlError, InputError, RunError
from distrl.transport import keys

Object = dict[str, Any]

KUBERNETES = Path(__file__).with_name("kubernetes")
OURS = ("app.kubernetes.io/managed-by", "distrl-deploy")
WORKLOADS = ("jobs", "deployments")
FITTINGS = ("configmaps", "secrets", "services", "networkpolicies")
ADD_ONS = (
    "scaledobjects.keda.sh",
    "podmonitors.monitoring.coreos.com",
    "prometheusrules.monitoring.coreos.com",
)
SECRETS = {
    "distrl-learner-keys": (keys.LEARNER_SECRET, keys.ADMITTED),
    "distrl-actor-keys": (keys.ACTOR_SECRET, keys.LEARNER_PUBLIC),
}


def deploy(asked: argparse.Namespace) -> None:
    objects = render(asked)
    print(f"Deploying to the namespace {asked.namespace} of {kubectl('config', 'current-context').strip()}.")
    if consent := ranks_consent(objects):
        print(consent)
    # A namespace that exists may hold others' pods, so its Pod Security level is left alone.
    if not kubectl("get", "namespace", asked.namespace, "--ignore-not-found", "--output=name"):
        apply([one for one in objects if one["kind"] == "Namespace"])
    objects = [one for one in objects if one["kind"] != "Namespace"]
    # Nothing that runs is stopped for manifests that will be refused. Jobs cannot be changed in place.
    apply([renamed(one) if one["kind"] == "Job" else one for one in objects], "--dry-run=server")
    remove(asked.namespace)
    print(apply(objects), end="")
    print(f"Follow it with: kubectl --namespace {asked.namespace} logs --follow job/distrl-learner")


def undeploy(asked: argparse.Namespace) -> None:
    remove(asked.namespace)
    for claim in kubectl("get", "pvc", *selection(asked.namespace), "--output=name").split():
        print(
            "The run's volume is kept, and `make deploy` resumes from it. To delete it with its checkpoints: "
            f"kubectl --namespace {asked.namespace} delete {claim}"
        )


def render(asked: argparse.Namespace) -> list[Object]:
    """The overlay, with the user's namespace, config, keys, image and number of ranks."""
    layer: Object = {"namespace": asked.namespace, "labels": [{"pairs": dict([OURS])}]}
    overlay = find_overlay(asked.overlay)
    if asked.config:
        given = from_command_line(asked.config)
        validate(given)
        entry = f"run.yaml={yaml_text.dump(given.keys)}"
        layer["configMapGenerator"] = [{"name": "distrl-config", "behavior": "replace", "literals": [entry]}]
    with tempfile.TemporaryDirectory() as scratch:  # which only this user can read
        layer["resources"] = [os.path.relpath(overlay.resolve(), Path(scratch).resolve())]
        layer["secretGenerator"] = [{"name": name, "files": files} for name, files in SECRETS.items()]
        Path(scratch, "kustomization.yaml").write_text(json.dumps(layer))
        copy_keys(asked.keys, Path(scratch))
        objects = list(YAML(typ="safe").load_all(kubectl("kustomize", scratch)))
    fit(objects, asked)
    return objects


def fit(objects: list[Object], asked: argparse.Namespace) -> None:
    """Sets the figures that must agree with each other, and which Kustomize cannot work out."""
    group, peers = find(objects, "ConfigMap", "distrl-ranks"), find(objects, "Job", "distrl-learner-peer")
    if asked.ranks is not None:
        if not group or asked.ranks < 2:
            raise InputError("RANKS should be 2 or more, and needs OVERLAY=several-learners.")
        group["data"]["WORLD_SIZE"] = str(asked.ranks)
    ranks = int(group["data"]["WORLD_SIZE"]) if group else 1
    actors = count_actors(objects)
    for job, pods in ((peers, ranks - 1), (find(objects, "Job", "distrl-actor"), actors)):
        if job:
            job["spec"].update(completions=pods, parallelism=pods)
    if scaler := find(objects, "ScaledObject", "distrl-actor"):
        if group:
            raise InputError("Autoscaled actors cannot be dealt to several learners. Drop one component.")
        scaler["spec"]["maxReplicaCount"] = actors
        trigger = scaler["spec"]["triggers"][0]["metadata"]
        trigger["query"] = trigger["query"].replace('namespace="distrl"', f'namespace="{asked.namespace}"')
    for one in objects:
        if one["kind"] in ("Job", "Deployment"):
            for container in one["spec"]["template"]["spec"]["containers"]:
                container["image"] = re.sub("^distrl:local", lambda _: asked.image, container["image"])


def ranks_consent(objects: list[Object]) -> str:
    """What the user must know of the insecure=true that several learners get. Empty for one learner."""
    if not find(objects, "ConfigMap", "distrl-ranks"):
        return ""
    if not find(objects, "NetworkPolicy", "distrl-ranks"):
        raise InputError(
            "OVERLAY has several learners, but not the NetworkPolicy distrl-ranks, which is all that keeps "
            "other pods from joining them. Put it back."
        )
    return (
        "The learners get insecure=true, since they talk to each other without keys or encryption. Only the "
        "NetworkPolicy distrl-ranks keeps other pods out, and only if the cluster's network plugin enforces "
        "it. Actors still need their keys."
    )


def count_actors(objects: list[Object]) -> int:
    """Checks the whole config, which may come from an overlay."""
    if not (text := find(objects, "ConfigMap", "distrl-config").get("data", {}).get("run.yaml")):
        raise InputError("OVERLAY has no ConfigMap distrl-config. Build it on deploy/kubernetes/base.")
    given = gather(yaml_text.parse(text, "run.yaml"), {})
    config = validate(given)
    if not given.keys.get("actors"):
        raise InputError("The config does not say how many actors to start. Add actors=N to CONFIG.")
    return config.actors


def find(objects: list[Object], kind: str, name: str) -> Object:
    """Empty if there is none. Kustomize ends a ConfigMap's name with a hash."""
    found = (one for one in objects if one["kind"] == kind)
    return next((one for one in found if re.fullmatch(rf"{name}(-\w{{10}})?", one["metadata"]["name"])), {})


def find_overlay(name: str) -> Path:
    known = {"base": KUBERNETES / "base"} | {path.name: path for path in (KUBERNETES / "overlays").iterdir()}
    if not ((path := known.get(name, Path(name))) / "kustomization.yaml").is_file():
        raise InputError(
            f"OVERLAY is '{name}', but should be a directory with a kustomization.yaml, or one of: "
            f"{', '.join(sorted(known))}."
        )
    return path


def copy_keys(directory: Path, to: Path) -> None:
    if not directory.is_dir() or not any(directory.iterdir()):
        keys.generate(str(directory))
        print(f"Made keys in {directory}.")
    learner, actor = keys.LearnerKeys.read(str(directory)), keys.ActorKeys.read(str(directory))
    if keys.public_key(actor.secret) not in learner.admitted() or actor.learner != keys.public_key(
        learner.secret
    ):
        raise InputError(f"The keys in {directory} are not of one set. Give a new directory as KEYS.")
    for names in SECRETS.values():
        for name in names:
            (to / name).write_bytes((directory / name).read_bytes())


def renamed(job: Object) -> Object:
    return job | {"metadata": job["metadata"] | {"name": f"{job['metadata']['name']}-trial"}}


def apply(objects: list[Object], *flags: str) -> str:
    # The client-side form would copy each Secret into an annotation.
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    return kubectl("apply", "--server-side", "--validate=strict", "--filename=-", *flags, given=listed)


def remove(namespace: str) -> None:
    """All but the volume and the namespace. Returns when the learner has saved and its pod is gone."""
    # The listing fails, and still lists the rest, when any extension of the cluster is down.
    served = kubectl("api-resources", "--output=name", may_fail=True).split()
    fittings = [*FITTINGS, *(kind for kind in ADD_ONS if kind in served)]
    for kinds, cascade in ((WORKLOADS, "foreground"), (fittings, "background")):
        flags = (*selection(namespace), f"--cascade={cascade}")
        print(kubectl("delete", ",".join(kinds), *flags).removeprefix("No resources found\n"), end="")


def selection(namespace: str) -> tuple[str, str]:
    return f"--namespace={namespace}", f"--selector={'='.join(OURS)}"


def kubectl(*arguments: str, given: str = "", may_fail: bool = False) -> str:
    """What it prints. Its warnings and errors go straight to the user."""
    try:
        done = subprocess.run(["kubectl", *arguments], input=given, stdout=subprocess.PIPE, text=True)
    except FileNotFoundError:
        raise InputError("kubectl is not on PATH. Install it, or run `make tools`.") from None
    if done.returncode and not may_fail:
        raise RunError(f"`kubectl {arguments[0]}` failed, for the reason above.")
    return done.stdout


def namespace_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", text):
        raise argparse.ArgumentTypeError(
            f"'{text}' should be up to 63 lower-case letters, digits and hyphens"
        )
    return text


def main() -> None:
    verbs = {"deploy": deploy, "undeploy": undeploy}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verb", choices=verbs)
    parser.add_argument("config", nargs="*", help="A YAML file or a preset, and key=value overrides.")
    parser.add_argument("--namespace", type=namespace_name, default="distrl")
    parser.add_argument("--overlay", default="base")
    parser.add_argument("--image", default="distrl:local")
    parser.add_argument("--keys", type=lambda text: Path(text).expanduser(), default="keys")
    parser.add_argument("--ranks", type=int)
    asked = parser.parse_intermixed_args()
    sys.stdout.reconfigure(line_buffering=True)  # keeps its lines in order with kubectl's
    try:
        verbs[asked.verb](asked)
    except DistrlError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
