"""Reads a job from a FlagScale config: an experiment's file, or the file of its `train` section."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from ....core.errors import UsageError
from .files import read_text
from .job import GIVE_WORLD_SIZE, Job, parse_flags
from .unknown import file_name, unknowns
from .yaml_file import (
    Entries,
    Interpolation,
    entries,
    is_null,
    only_document,
    parse_yaml,
    place_of,
    unread,
)
from .yaml_flags import flag_words

_SECTIONS = ("system", "model", "data")
_OF_THE_RUNNER = re.compile(r"(log|details|scripts|pids|straggler)_dir")


def read_flagscale(document: Entries, path: Path, environment: dict[str, str]) -> Job:
    """Return the job of a FlagScale config, whose runner makes a flag of every key in `train`."""
    if "experiment" in document:
        return _read(_with_defaults(document, path), environment)
    return _read({"train": _as_node(document, document["system"])}, environment)


def _with_defaults(document: Entries, path: Path) -> Entries:
    """Return a Hydra config, merged with the files that its list `defaults` names."""
    merged: Entries = {}
    listed = document.pop("defaults", None)
    items = listed.value if isinstance(listed, yaml.SequenceNode) else [listed] if listed else []
    for item in items:
        if item.value == "_self_":
            merged, document = _merged(merged, document), {}
            continue
        for group, name in entries(item).items():
            file = path.parent / group / f"{str(name.value).removesuffix('.yaml')}.yaml"
            if not file.is_file():
                raise UsageError(
                    f"{place_of(item)}: the job depends on {file}, which is missing. Put it there."
                )
            inner = only_document(parse_yaml(read_text(file), file), file)
            merged = _merged(merged, {group: _as_node(inner, item)})
    return _merged(merged, document)


def _as_node(section: Entries, at: yaml.Node) -> yaml.Node:
    pairs = [(yaml.ScalarNode("", key), value) for key, value in section.items()]
    return yaml.MappingNode("", pairs, at.start_mark)


def _merged(earlier: Entries, later: Entries) -> Entries:
    merged = earlier | later
    for key in earlier.keys() & later.keys():
        if isinstance(earlier[key], yaml.MappingNode) and isinstance(later[key], yaml.MappingNode):
            merged[key] = _as_node(_merged(entries(earlier[key]), entries(later[key])), later[key])
    return merged


def _read(document: Entries, environment: dict[str, str]) -> Job:
    values = Interpolation(environment, document)
    experiment, train = entries(document.get("experiment")), entries(document.get("train"))
    task, runner = entries(experiment.get("task")), entries(experiment.get("runner"))

    def text(section: Entries, key: str) -> str:
        return "" if is_null(section.get(key)) else values.text(key, section[key])

    def flattened(section: Entries) -> Iterator[str]:
        for key, node in section.items():
            if isinstance(node := values.resolved(node), yaml.MappingNode):
                yield from flattened(entries(node))
            elif not (is_null(node) or _OF_THE_RUNNER.fullmatch(key)):
                yield from flag_words(values, key, node)

    if text(task, "backend") not in ("", "megatron") or text(task, "type") not in ("", "train"):
        raise UsageError(
            f"{place_of(experiment['task'])}: this task does not train with Megatron. Give a "
            "config whose task has `type: train` and `backend: megatron`."
        )
    if "defaults" in train:
        raise UsageError(
            f"{place_of(train['defaults'])}: `defaults` is read only in the file that has "
            "`experiment`. Write the settings of those files into this one."
        )
    settings = {k: v for name in _SECTIONS for k, v in entries(train.get(name)).items()}
    job = Job(parse_flags(flattened(settings)), script=file_name(text(task, "entrypoint")))
    variables = entries(experiment.get("envs"))
    job.unchecked = unread(document, "experiment", "train", "action", "hydra")
    job.unchecked |= unread(train, *_SECTIONS)
    for name, node in variables.items():
        if isinstance(node, yaml.ScalarNode):
            job.environment[name] = text(variables, name)
        else:
            job.unchecked |= unread({name: node})
    job.unchecked |= unread({k: v for k, v in experiment.items() if k == "auto_tuner"})
    for name, node in entries(experiment.get("cmds")).items():
        if re.search(r"\bexport\b|=", str(node.value)):
            job.unchecked[name] = f"the commands at {place_of(node)} are not read"
    nodes, each = text(runner, "nnodes"), text(runner, "nproc_per_node")
    if text(runner, "hostfile") in ("", "null"):  # The job then uses this machine's visible GPUs.
        visible = job.environment.get("CUDA_VISIBLE_DEVICES", "")
        nodes = nodes or "1"
        each = each or ("" if unknowns(visible) else str(visible.count(",") + 1))
    if nodes.isdecimal() and each.isdecimal():
        job.world_size = int(nodes) * int(each)
    elif experiment:
        job.unknown_ranks = f"the runner lacks nnodes or nproc_per_node, so {GIVE_WORLD_SIZE}."
    return job
