"""Gives access to the nodes of a YAML file, and to their text with variables filled in."""

import re
from functools import cache
from pathlib import Path

import yaml

from ....core.errors import UsageError
from ....core.limits import MAX_CONFIG_BYTES
from ....core.redaction import marks_a_secret
from .unknown import Unknown, shortened

_VARIABLE = re.compile(r"\$\{([^{}]*)\}|\$([A-Za-z_]\w*)")
_WITH_DEFAULT = re.compile(r"(?s)(?:oc\.env:)?(\w+)(?:(:?-|, *)(.*))?")
Entries = dict[str, yaml.Node]


def parse_yaml(text: str, path: Path) -> list[Entries]:
    """Return the top-level entries of each document in a YAML file.

    The values stay nodes. Loading the document would apply YAML's types, and turn `1:2` into 62,
    for example.
    """
    try:
        roots = [root for root in yaml.compose_all(text, yaml.SafeLoader) if not is_null(root)]
        _check_size(yaml.SequenceNode("", roots, roots[0].start_mark if roots else None), path, {})
        for root in roots:
            _merge(root, path, set())
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise UsageError(
            f"{path.name}{f', line {mark.line + 1}' if mark else ''}: this is not valid YAML: "
            f"{getattr(error, 'problem', None) or error}. "
            "Indent with spaces, and quote values that contain punctuation."
        ) from None
    return list(map(entries, roots))


def only_document(documents: list[Entries], path: Path) -> Entries:
    """Return the entries of a file that may have only one document."""
    if documents[1:]:
        raise UsageError(f"{path} has several documents, separated by `---`. Keep only the job's.")
    return documents[0] if documents else {}


def children(node: yaml.Node) -> list[yaml.Node]:
    """Return a list's items, or a mapping's keys and values."""
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _check_size(node: yaml.Node, path: Path, sizes: dict[yaml.Node, int]) -> int:
    """Return a node's size with its aliases written out, or raise an error if that is too much."""
    if node not in sizes:
        sizes[node] = MAX_CONFIG_BYTES  # This is found only by an alias within its own anchor.
        own = len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        sizes[node] = 1 + own + sum(_check_size(child, path, sizes) for child in children(node))
    if sizes[node] > MAX_CONFIG_BYTES:
        raise UsageError(
            f"{path.name}, line {node.start_mark.line + 1}: with its aliases written out, this is "
            f"over the limit of {MAX_CONFIG_BYTES:,} characters. Write the values without aliases."
        )
    return sizes[node]


def _merge(node: yaml.Node, path: Path, seen: set[yaml.Node]) -> None:
    """Apply every `<<`, and record the file's name in every node."""
    if node not in seen:
        seen.add(node)
        node.start_mark.name = path.name
        if isinstance(node, yaml.MappingNode):
            yaml.constructor.SafeConstructor().flatten_mapping(node)
        for child in children(node):
            _merge(child, path, seen)


def place_of(node: yaml.Node) -> str:
    """Return the file's name and the line's number."""
    return f"{node.start_mark.name}, line {node.start_mark.line + 1}"


def is_null(node: yaml.Node | None) -> bool:
    """Return whether a value is absent, blank or `null`."""
    return node is None or node.tag.endswith(":null")


def entries(node: yaml.Node | None) -> Entries:
    """Return a mapping's entries. A blank value has none, and any other value is an error."""
    if node is None or is_null(node):
        return {}
    if not isinstance(node, yaml.MappingNode) or not all(
        isinstance(key, yaml.ScalarNode) for key, _ in node.value
    ):
        raise UsageError(
            f"{place_of(node)}: this is not a section of settings. If it names a preset, write out "
            "that preset's settings below it, such as `bf16: true`, each on a line of its own."
        )
    return {key.value: value for key, value in node.value}


def unread(section: Entries, *known: str) -> dict[str, str]:
    """Return the `Job.unchecked` entry for each key of a section that is not one of these."""
    return {
        key: f"{place_of(node)} has this key, which is not understood"
        for key, node in section.items()
        if key not in known and not is_null(node)
    }


class Interpolation:
    """Fills in `$NAME`, `${NAME:-default}`, `${oc.env:NAME,default}` and `${section.key}`."""

    def __init__(self, variables: dict[str, str], document: Entries) -> None:
        self._variables, self._document = variables, document
        self._texts: dict[yaml.Node, str] = {}
        self._filled_in = 0
        self._entries = cache(entries)

    def _find(self, path: str) -> yaml.Node | None:
        section, node = self._document, None
        for key in path.split("."):
            node = section.get(key)
            section = self._entries(node) if isinstance(node, yaml.MappingNode) else {}
        return node

    def resolved(self, node: yaml.Node) -> yaml.Node:
        """Return the node that a value such as `${model.layers}` stands for, or else the value."""
        seen = set()
        while isinstance(node, yaml.ScalarNode) and node not in seen:
            seen.add(node)
            found = _VARIABLE.fullmatch(node.value)
            node = (found and found[1] and self._find(found[1])) or node
        return node

    def text(self, key: str, node: yaml.Node) -> str:
        """Return a scalar's text. `key` names it in errors."""
        place = place_of(node)
        if not isinstance(node, yaml.ScalarNode) or not re.fullmatch(r"tag:[^/]*", node.tag):
            raise UsageError(f"{place}: {key} has no plain value. Give it a word or a number.")
        if node not in self._texts:
            whole = Unknown(place, shortened(node.value))
            self._texts[node] = whole._replace(cause="refers to itself").mark
            text = _VARIABLE.sub(
                lambda match: self._counted(self._value(match, key, place), place), node.value
            )
            self._texts[node] = whole.mark if "${" in text else text
        return self._texts[node]

    def _counted(self, text: str, place: str) -> str:
        self._filled_in += len(text)
        if self._filled_in > MAX_CONFIG_BYTES:
            raise UsageError(
                f"{place}: the file's references grow over the limit of {MAX_CONFIG_BYTES:,} "
                "characters. Write the values out."
            )
        return text

    def _value(self, match: re.Match[str], key: str, place: str) -> str:
        if match[1] and isinstance(node := self._find(match[1]), yaml.ScalarNode):
            return self.text(key, node)
        if not (found := _WITH_DEFAULT.fullmatch(match[1] or match[2] or "")):
            return Unknown(place, match[0]).mark
        name, sign, default = found.groups()
        if marks_a_secret(name):
            return Unknown(place, match[0], name).mark
        if name in self._variables and (self._variables[name] or sign != ":-"):
            return self._variables[name]
        return Unknown(place, match[0], name, cause="is not set").mark if sign is None else default
