"""Reads a job from a Kubernetes manifest, such as a PyTorchJob, by its container's command."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from ....core.errors import UsageError
from .bash.launch import read_bash
from .bash.notes import ScriptInput
from .job import Job
from .unknown import Unknown
from .yaml_file import Entries, Interpolation, children, entries, place_of, unread


def read_manifest(documents: list[Entries], path: Path, environment: Mapping[str, str]) -> Job:
    """Return the job that the containers of a manifest start. They must all start the same."""
    roots = (node for document in documents for node in document.values())
    containers = [container for root in roots for container in _containers(root)]
    script = "\n".join(_command(container, environment) for container in containers)
    if not script:
        raise UsageError(
            f"{path} has no container with a `command`. Give the script that its image starts, or "
            "a run's log."
        )
    job = read_bash(
        script, Path(f"the command in {path.name}"), ScriptInput(environment), has_lines=False
    )
    for container in containers:
        job.unchecked |= unread({key: node for key, node in container.items() if key == "envFrom"})
    return job


def _containers(node: yaml.Node) -> Iterator[Entries]:
    if isinstance(node, yaml.MappingNode) and (found := entries(node).get("containers")):
        yield from (entries(item) for item in children(found) if "command" in entries(item))
    else:
        for child in children(node):
            yield from _containers(child)


def _command(container: Entries, environment: Mapping[str, str]) -> str:
    """Return a container's command as a line of bash."""
    values = Interpolation(dict(environment), {})
    variables = {}
    for item in children(container["env"]) if "env" in container else ():
        setting = entries(item)
        name = values.text("a name", setting.get("name", item))
        from_cluster = Unknown(place_of(item), "valueFrom").mark
        variables[name] = (
            values.text(name, setting["value"]) if "value" in setting else from_cluster
        )
    nodes = [
        item for key in ("command", "args") if key in container for item in children(container[key])
    ]
    # A manifest is often a template for `envsubst`, but a shell expands its own variables.
    is_script = any(re.fullmatch(r"-\w*c", str(node.value)) for node in nodes)
    words = [str(n.value) if is_script else values.text("the command", n) for n in nodes]
    words = [re.sub(r"\$\((\w+)\)", lambda m: variables.get(m[1], m[0]), word) for word in words]
    settings = [f"{k}={shlex.quote(v)}" for k, v in variables.items() if k.isidentifier()]
    return " ".join([*settings, shlex.join(words)])
