"""Tells the forms of YAML apart. In each, a key is read, listed as not checked, or refused."""

from collections.abc import Mapping
from pathlib import Path

from ....core.errors import UsageError
from .bridge import read_bridge
from .flagscale import read_flagscale
from .job import Job
from .kubernetes import read_manifest
from .yaml_file import Interpolation, only_document, parse_yaml
from .yaml_flags import FLAG_SECTIONS, read_flag_sections


def read_yaml(text: str, path: Path, environment: Mapping[str, str]) -> Job:
    """Return the job in a YAML file."""
    documents, variables = parse_yaml(text, path), dict(environment)
    try:
        if any("apiVersion" in document for document in documents):
            return read_manifest(documents, path, environment)
        document = only_document(documents, path)
        if document.keys() & FLAG_SECTIONS:
            return read_flag_sections(document, variables)
        if document.keys() & {"experiment", "system"}:
            return read_flagscale(document, path, variables)
        if "model" in document:
            return read_bridge(document, Interpolation(variables, document))
    except RecursionError:
        raise UsageError(
            f"{path} has a value that refers to itself, or nests too deeply. Write the value out."
        ) from None
    raise UsageError(
        f"{path} has no MODEL_ARGS, ARGS, model or experiment at its top level. Put the flags "
        "under MODEL_ARGS, or give a run's log."
    )
