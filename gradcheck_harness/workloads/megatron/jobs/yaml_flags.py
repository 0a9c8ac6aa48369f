"""Reads a job from YAML whose section `MODEL_ARGS` or `ARGS` holds flags."""

import re

import yaml

from ....core.errors import UsageError
from .job import Job, parse_flags, spelling, split
from .options import options
from .unknown import Doubt, unknowns
from .yaml_file import Entries, Interpolation, entries, is_null, place_of, unread

FLAG_SECTIONS = ("MODEL_ARGS", "ARGS")
_OF_MEGATRONS_TESTS = ("TEST_TYPE", "METRICS")
_TRUE, _FALSE = ("true", "yes", "on"), ("false", "no", "off")


def read_flag_sections(document: Entries, environment: dict[str, str]) -> Job:
    """Return the job in the sections of flags and in `ENV_VARS`."""
    values = Interpolation(environment, {})
    variables = {}
    for name, node in entries(document.get("ENV_VARS")).items():
        variables[name] = environment[name] = values.text(name, node)
    words: list[str] = []
    for section in (node for name, node in document.items() if name in FLAG_SECTIONS):
        if isinstance(section, yaml.SequenceNode):
            words += (values.text("the list", item) for item in section.value)
        elif isinstance(section, yaml.ScalarNode):
            words += split(values.text("the flags", section))
        else:
            words += (w for k, v in entries(section).items() for w in flag_words(values, k, v))
    unchecked = unread(document, "ENV_VARS", *FLAG_SECTIONS, *_OF_MEGATRONS_TESTS)
    return Job(parse_flags(words), variables, unchecked=unchecked)


def flag_words(values: Interpolation, key: str, node: yaml.Node) -> list[str]:
    """Return the command-line words for one entry of a mapping of flags."""
    flag, node = spelling(key), values.resolved(node)
    option = options().get(flag)
    if isinstance(node, yaml.SequenceNode):
        items = [values.text(flag, item) for item in node.value]
        if option and option.takes == "1":
            return [flag, f"[{','.join(items)}]"]
        return [flag, *items] if items else []
    text, may_be_switch = values.text(flag, node).strip(), not option or option.is_switch
    if is_null(node):
        return [flag] if not text and may_be_switch else []
    if text.lower() in (_FALSE if may_be_switch else ("false",)):
        return []
    if may_be_switch and text.lower() in (*_TRUE, ""):
        return [flag]
    if option and option.is_switch:
        for unknown in unknowns(text):
            return [flag + unknown.marked(Doubt.CONDITION)]
        raise UsageError(f"{place_of(node)}: {flag} is a switch. Set it to true or false.")
    if not option or option.takes == "1":
        return [flag, text]
    items = re.split(r"[\s,]+", text.strip("[]").strip())
    return [flag, *items] if any(items) else []
