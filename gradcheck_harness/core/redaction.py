"""Hiding secrets. All text that is printed or stored passes through `redact`.

A secret is the value of a variable or a flag whose name marks it as one, such as `HF_TOKEN` or
`--wandb-api-key`, or the password in a URL. It is hidden wherever it stands beside that name. Once
`remember` has seen it in a command or in the environment, it is also hidden where it stands alone.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeVar

HIDDEN = "REDACTED"
"""It needs no quoting in a shell, a case's id, JSON or Markdown."""

_MARKS_ANYWHERE = re.compile(r"secret|passw(or)?d|passphrase|credential|api_?key|access_?key")
_MARKS_AT_THE_END = re.compile(r"(token|(^|_)(key|pass|pat|auth|authorization)|_pwd)(_?\d+)?$")
# Language models have other tokens, and data sets have other keys.
_ORDINARY = re.compile(
    r"(^|_)(eos|bos|eod|eot|pad|padding|unk|mask|sep|cls|start|end|stop|special|placeholder|"
    r"initializer|image|class|next|first|last|per|max|min|num|n|no)_?token(_?\d+)?$"
    r"|(^|_)(input|output|sort|text|label|image|caption|data|dataset|metric|monitor|cache|state|"
    r"dict|json|jsonl|prompt|target|source|split|obs|query|rng|dispatch|gpg)_key$"
    r"|(^|_)(forward|backward|first|second|single|one|two|multi|grad|low|high)_pass$"
    r"|_(file|path|dir|sock|name|helper)$"
)
_NOT_A_SECRET = re.compile(rf"(?i)true|false|none|null|yes|no|on|off|[-\d.]{{0,5}}|\$.*|{HIDDEN}")
_OUR_OWN_WORDS = {"pass", "fail", "error", "test", "token", "password", "secret", "weight", "state"}
_SHORTEST_ALONE = 4
_SHORTEST_INSIDE_A_WORD = 8

_HINT = re.compile(r"(?i)token|key|secret|pass|credential|auth|pwd|pat\b|://")
_VALUE = r"""(?P<value>"[^"\n]*"|'[^'\n]*'|[^\s"'\[{(][^\s"',;&)]*)"""
_FLAG_AND_VALUE = re.compile(rf"(?<![\w-])--?(?P<name>[\w.-]{{1,80}}) +(?=(?!-){_VALUE})")
_SETTING = re.compile(
    # NAME=value, --name=value, "name": "value", name: value, and Megatron's `name ..... value`.
    r"""(?<![\w.-])(?P<name>[\w.-]{1,80})(?:=|["']: ?(?=["'])|: | \.{3,} )"""
    rf"(?=(?:(?:Bearer|Basic) )?{_VALUE})"
)
_URL_PASSWORD = re.compile(r"""(?<=://)[^\s:/@"']*:(?P<value>[^\s/"']+)@""")
_URL_TOKEN = re.compile(r"(?<=://)(?P<value>[\w.-]{20,})@")

_Value = TypeVar("_Value")
_remembered: set[str] = set()


@lru_cache(maxsize=4096)
def marks_a_secret(name: str) -> bool:
    """Return whether the value of a variable or a flag with this name is a secret."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]+", "_", name).lower().strip("_")
    marked = _MARKS_ANYWHERE.search(words) or _MARKS_AT_THE_END.search(words)
    return bool(marked) and not _ORDINARY.search(words)


def secrets_in(words: Iterable[str], variables: Mapping[str, str]) -> set[str]:
    """Return the secrets among the words of a command and among its variables."""
    found = set()
    for previous, word in pairwise(["", *words, *(f"{k}={v}" for k, v in variables.items())]):
        name, equals, value = word.partition("=")
        if equals and re.fullmatch(r"[\w.+-]+", name) and marks_a_secret(name):
            found.add(value)
        elif re.fullmatch(r"-[\w.-]+", previous) and marks_a_secret(previous) and word[:1] != "-":
            found.add(word)
        # The word may be a whole command, as after `sh -c`.
        found.update(word[start:end] for start, end in _named_secrets(word, in_command=True))
    return {secret for secret in found if not _NOT_A_SECRET.fullmatch(secret)}


def remember(secrets: Iterable[str]) -> None:
    """Hide these values from now on, also where no name stands beside them."""
    _remembered.update(secrets)


def remember_command(command: str) -> None:
    """Remember the secrets in a shell command and in this process's environment."""
    try:
        words = shlex.split(command)
    except ValueError:
        words = [command]
    remember(secrets_in(words, os.environ))


def redact(text: str) -> str:
    """Return the text with each secret replaced by `HIDDEN`."""
    if _remembered:
        text = _pattern_for(frozenset(_remembered)).sub(HIDDEN, text)
    pieces, position = [], 0
    for start, end in sorted(_named_secrets(text)):
        if start >= position:
            pieces += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join([*pieces, text[position:]])


def redacted(value: _Value) -> _Value:
    """Return a copy of a dataclass, list or dict in which all text is redacted."""
    data: Any = value
    if isinstance(data, str):
        data = redact(data)
    elif is_dataclass(data) and not isinstance(data, type):
        data = replace(data, **{f.name: redacted(getattr(data, f.name)) for f in fields(data)})
    elif isinstance(data, dict):
        data = {redacted(key): _redacted_entry(key, item) for key, item in data.items()}
    elif type(data) in (list, tuple):  # A named tuple is a row of numbers and tensors' names.
        data = type(data)(map(redacted, data))
    return data  # type: ignore[no-any-return]


def _redacted_entry(name: object, value: object) -> object:
    is_named = isinstance(name, str) and re.fullmatch(r"[A-Z\d_]+", name) and marks_a_secret(name)
    if is_named and isinstance(value, str) and not _NOT_A_SECRET.fullmatch(value):
        return HIDDEN
    return redacted(value)


def _named_secrets(text: str, in_command: bool = False) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each secret that a name or a URL around it identifies."""
    if not _HINT.search(text):
        return
    for pattern in (_URL_PASSWORD, _URL_TOKEN, _FLAG_AND_VALUE, _SETTING):
        for match in pattern.finditer(text):
            start, end = match.span("value")
            if text[start] in "\"'":
                start, end = start + 1, end - 1
            name = match.groupdict().get("name")
            if name and not (marks_a_secret(name) and _names_a_value(name, match[0], in_command)):
                continue
            if not _NOT_A_SECRET.fullmatch(text[start:end]):
                yield start, end


def _names_a_value(name: str, with_separator: str, in_command: bool) -> bool:
    """Tell a setting from a sentence, such as "1 pass: ..." or "--hf-token: it is no flag"."""
    if with_separator == f"{name}: ":
        is_compound = "_" in name or name.lower() in ("password", "authorization")
        return is_compound and not name.startswith("-")
    return in_command or name != "key"  # A traceback may quote `key=len`.


@lru_cache(maxsize=8)
def _pattern_for(secrets: frozenset[str]) -> re.Pattern[str]:
    # Logs are redacted line by line, and a private key has many lines.
    lines = {line.strip() for secret in secrets for line in secret.splitlines()}
    forms = {form for line in lines for form in (line, shlex.quote(line)[1:-1], repr(line)[1:-1])}
    forms = {form for form in forms if form in lines or not any(form in line for line in lines)}
    patterns = [
        re.escape(form)
        if len(form) >= _SHORTEST_INSIDE_A_WORD
        else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
        for form in sorted(forms - _OUR_OWN_WORDS, key=len, reverse=True)
        if len(form) >= _SHORTEST_ALONE
    ]
    return re.compile("|".join(patterns) or "(?!)")
