"""Reads a job from YAML: `MODEL_ARGS` or `ARGS` with `ENV_VARS`, or a Megatron-Bridge config."""

import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from ....core.errors import UsageError
from ....core.redaction import marks_a_secret
from .job import Flags, Job, parse_flags, spelling, split
from .options import options
from .settings import from_bridge
from .unknown import Unknown, unknowns

_VARIABLE = re.compile(r"\$\{(?:oc\.env:)?([\w.]+)(?:(?::?-|,)([^}]*))?\}|\$(\w+)")
_BRIDGE_SECTIONS = ("model", "mixed_precision", "comm_overlap", "optimizer", "ddp", "train")
_TRUE, _FALSE = ("true", "yes", "on"), ("false", "no", "off")


def read_yaml(text: str, path: Path, environment: Mapping[str, str]) -> Job:
    """Return the job in a YAML file.

    Values are taken as text from the parser's nodes. Loading the document would apply YAML's types,
    and turn `1:2` into 62, for example.
    """
    try:
        document = _mapping(yaml.compose(text, yaml.SafeLoader))
        reader = _Reader(path, dict(environment))
        variables = {k: reader.text(k, v) for k, v in _mapping(document.get("ENV_VARS")).items()}
        reader.variables |= variables
        if section := document.get("MODEL_ARGS") or document.get("ARGS"):
            return Job(reader.flags(section), variables)
        if "model" in document:
            sections = (_mapping(document.get(name)).items() for name in _BRIDGE_SECTIONS)
            return from_bridge([(k, reader.setting(v)) for items in sections for k, v in items])
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise UsageError(
            f"{path.name}{f', line {mark.line + 1}' if mark else ''}: this is not valid YAML: "
            f"{getattr(error, 'problem', None) or error}. "
            "Indent with spaces, and quote values that contain punctuation."
        ) from None
    raise UsageError(
        f"{path} has no MODEL_ARGS, ARGS or model at its top level. Put the flags under MODEL_ARGS."
    )


def _mapping(node: yaml.Node | None) -> dict[str, yaml.Node]:
    """Return a mapping node's entries with `<<` merges applied, or nothing for another node."""
    if not isinstance(node, yaml.MappingNode):
        return {}
    yaml.constructor.SafeConstructor().flatten_mapping(node)
    return {key.value: value for key, value in node.value if isinstance(key, yaml.ScalarNode)}


class _Reader:
    """Converts the nodes of one YAML file into flags and text."""

    def __init__(self, path: Path, variables: dict[str, str]) -> None:
        self._path, self.variables = path, variables

    def flags(self, section: yaml.Node) -> Flags:
        """Return the flags in a section, which may be a mapping, a list or one string."""
        if isinstance(section, yaml.SequenceNode):
            return parse_flags(self.text("the list", item) for item in section.value)
        if isinstance(section, yaml.ScalarNode):
            return parse_flags(split(self.text("the flags", section)))
        return parse_flags(
            word
            for key, node in _mapping(section).items()
            for word in self._words(spelling(key), node)
        )

    def text(self, key: str, node: yaml.Node) -> str:
        """Return a scalar's text with `$NAME` and `${NAME}` expanded. `key` names it in errors."""
        place = f"{self._path.name}, line {node.start_mark.line + 1}"
        if not isinstance(node, yaml.ScalarNode) or "python/" in node.tag:
            raise UsageError(f"{place}: {key} has no plain value. Give it a word or a number.")

        def value(match: re.Match[str]) -> str:
            name, default = match[1] or match[3], match[2]
            if name in self.variables and not marks_a_secret(name):
                return self.variables[name] or default or ""
            return Unknown(place, match[0], name).mark if default is None else default

        return _VARIABLE.sub(value, node.value)

    def setting(self, node: yaml.Node) -> str:
        """Return a Megatron-Bridge value in the form that Megatron's log would print."""
        if isinstance(node, yaml.MappingNode):
            parts = _mapping(node)
            if "_args_" in parts and parts["_args_"].value:
                return self.setting(parts.get("_name_") or parts["_args_"].value[0])
            return str(parts["_target_"].value) if "_target_" in parts else "None"
        if isinstance(node, yaml.SequenceNode):
            if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
                return self._stages(node)
            return f"[{', '.join(item.value for item in node.value)}]"
        names = {"null": "None", "": "None", "~": "None", "true": "True", "false": "False"}
        return names.get(node.value.lower(), self.text("a setting", node))

    def _stages(self, node: yaml.SequenceNode) -> str:
        """Convert a pipeline layout from a list of lists into Megatron's string form."""
        letters = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}
        stages = (stage.value for stage in node.value if isinstance(stage, yaml.SequenceNode))
        return "|".join("".join(letters.get(str(n.value)[:9], "") for n in s) for s in stages)

    def _words(self, flag: str, node: yaml.Node) -> list[str]:
        """Return the command-line words for one entry of a mapping of flags."""
        option = options().get(flag)
        if isinstance(node, yaml.SequenceNode):
            items = [self.text(flag, item) for item in node.value]
            if option and not option.is_list:
                return [flag, f"[{','.join(items)}]"]
            return [flag, *items] if items else []
        text = self.text(flag, node).strip()
        if node.tag.endswith("null"):
            return [flag] if not text and (not option or option.is_switch) else []
        if (not option or option.is_switch) and text.lower() in (*_TRUE, *_FALSE, ""):
            return [] if text.lower() in _FALSE else [flag]
        if option and option.takes == "1":
            return [flag, text]
        if option and option.is_switch and (found := unknowns(text)):
            return [flag + found[0]._replace(is_condition=True).mark]
        items = re.split(r"[\s,]+", text.strip("[]").strip()) if option else [text]
        return [flag, *items] if any(items) else []
