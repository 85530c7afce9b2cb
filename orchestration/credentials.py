"""Tokens and passwords in settings: they reach the user's code, and nothing that is stored or shown.

A setting is a secret by its name, or by the shape of its value. So is a part of one, such as a URL's password.
"""

import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal
from urllib.parse import quote, unquote

HIDDEN = "<secret>"
_HIDDEN_BY_PYDANTIC = "**********"  # a SecretStr
_HIDDEN_PART = "..."
_SHORTEST_KNOWN = 6  # a shorter secret would match ordinary words

_PASSWORD = re.compile(r"(password|passwd|passphrase|passcode|pwd)s?$|^(db|user|smtp|ftp|proxy)?(pass|pw)$")
_CERTAIN = re.compile(
    r"(secret|credential|authorization|cookie|jwt|webhook(url)?|^auth|basicauth|^bearer"
    r"|(api|access|secret|private|account|auth|licen[cs]e|subscription|app|client|encryption|wandb|openai)key(id)?"
    r"|(hf|hub|api|access|auth|bearer|session|security|refresh|private|github|gitlab|sas)token)s?$"
)
_OF_A_VOCABULARY = re.compile(
    r"(pad|padding|[beas]os|eo[ptd]|unk|unknown|oov|sep|cls|class|mask|start|begin|end|stop|special|blank|null|image"
    r"|prefix|suffix|prompt|label|pool|pooling|placeholder|query|answer|target|first|last|next|per)token$"
)
_NO_SECRET = re.compile(r"|basic|bearer|digest|none|oauth2?|token|\S+\.(json|pem|key|txt|ya?ml|env|ini|toml)")
_ISSUED = r"(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|dapi|AKIA|AIza|eyJ)"  # how well-known tokens begin
_USER_IN_URI = re.compile(r"(?<=://)(?:[^\s/]*|[^\s/:@\[]*:(?!\d*/)[^\s@]*)@")
_IN_A_QUERY = re.compile(r"([?&#]([\w.-]+)=)([^\s&'\"]*)")
_ASSIGNED = re.compile(  # as in `name=value`, `--name value`, a header or JSON
    r"""((?<![\w?&#.-])(-{0,2}[A-Za-z][\w.-]{0,60})(?:=|: (?:Basic |Bearer |Token )?|["']: ?)|(?<!\S)(--[\w-]+) +)"""
    r"""("[^"\n]+"|'[^'\n]+'|[^\s&;,'"]+)"""
)
_BY_SHAPE = re.compile(
    rf"(?<=Bearer )[^\s'\"]{{6,}}|\b{_ISSUED}(?:[\w.-]{{0,12}}[-_])?[A-Za-z\d]{{16,}}[\w.-]*"
    r"|(?<=PRIVATE KEY-----)(?:\s|\\n)*[A-Za-z\d+/][^-]{16,}"
    r"|(?:(?<=hooks\.slack\.com/services/)|(?<=/api/webhooks/)|(?<=api\.telegram\.org/bot))[\w/:-]{16,}"
)
_PASSWORD_WORDS = frozenset({"password", "passwd", "passphrase", "pwd", "pw", "pass", "secret", "token"})
_ABOUT_A_SECRET = frozenset({"file", "path", "dir", "env", "var", "name", "column", "field", "type", "pattern", "mode"})

Certainty = Literal["certain", "likely"]
_known: set[str] = set()  # the secrets of this process's experiments
_unmistakable: set[str] = set()


@functools.lru_cache(4096)
def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.rpartition(".")[2]).lower())


def _certainty(name: str, value: Any, in_a_uri: bool = False) -> Certainty | None:
    words = _words(name)
    joined, last = "".join(words), "".join(words[-1:])
    if _PASSWORD.search(joined) and type(value) in (str, int, float) and value != "":
        return "certain"
    if type(value) is int and _CERTAIN.search(joined) and len(str(value)) >= _SHORTEST_KNOWN:
        return "likely"
    if not isinstance(value, str) or _NO_SECRET.fullmatch(value.lower()) or value == _HIDDEN_PART:
        return None
    if _CERTAIN.search(joined) or (in_a_uri and last in ("sig", "signature", "token")):
        return None if os.path.isabs(value) and os.path.exists(value) else "certain"
    if joined.endswith("token"):
        is_a_symbol = len(value) < _SHORTEST_KNOWN or re.fullmatch(r"<.*>|\[.*\]", value)
        return None if is_a_symbol or _OF_A_VOCABULARY.search(joined) else "certain" if joined == "token" else "likely"
    if _PASSWORD_WORDS & set(words) and last not in _ABOUT_A_SECRET:
        is_a_word = re.fullmatch(r"[A-Za-z_-]*|[\d.]*", value) and not re.search(r"[a-z][A-Z]", value)
        if len(value) >= _SHORTEST_KNOWN and not is_a_word and not re.search(r"[\s/<\[]", value):
            return "likely"
    if {"key", "token", "secret", "password", "sig", "signature", "auth", "pat"} & set(words):
        is_random = re.match(_ISSUED, value) or re.search(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{12,}", value)
        return "likely" if is_random or (in_a_uri and not re.fullmatch(r"[a-z_]{0,15}|\d{0,6}", value)) else None
    return None


Found = Callable[[str, Certainty], Any]


def _without_in_uris(text: str, found: Found) -> str:
    def user(match: re.Match[str]) -> str:
        name, colon, password = match[0][:-1].partition(":")
        found(password if colon else name, "certain" if colon else "likely")
        return ""

    def pair(match: re.Match[str]) -> str:
        if not (certainty := _certainty(match[2], match[3], in_a_uri=True)):
            return match[0]
        found(match[3], certainty)
        return match[1] + _HIDDEN_PART

    return _IN_A_QUERY.sub(pair, _USER_IN_URI.sub(user, text))


def _without_in_text(text: str, found: Found) -> str:
    """Removes secrets from text, also from a connection string, a command line or a header."""

    def pair(match: re.Match[str]) -> str:
        value = match[4].strip("\"'")
        if value == HIDDEN:
            return match[0]
        before = match.string[max(0, match.start() - 1) : match.start()]
        is_in_a_sentence = ": " in match[1] and before not in "\n'\""  # such as a prompt's "Keep this secret: ..."
        if is_in_a_sentence or not (certainty := _certainty(match[2] or match[3], value)):
            return match[1] + _ASSIGNED.sub(pair, match[4])
        found(value, "likely" if ": " in match[1] else certainty)
        return match[1] + match[4].replace(value, HIDDEN)

    def shaped(match: re.Match[str]) -> str:
        found(match[0], "certain")
        return HIDDEN

    return _BY_SHAPE.sub(shaped, _ASSIGNED.sub(pair, _without_in_uris(text, found)))


def _scrubbed(value: Any, name: str, found: Found) -> Any:
    if isinstance(value, dict):
        is_all_secret = _certainty(name, "any value") == "certain" and name.lower() != "token"
        name_of = {key: name if is_all_secret else str(key) for key in value}
        if value.keys() == {"name", "value"} and not is_all_secret:  # as Kubernetes lists variables
            name_of["value"] = str(value["name"])
        return {key: _scrubbed(part, name_of[key], found) for key, part in value.items()}
    if isinstance(value, list):
        names = [name, *(one if isinstance(one, str) and one.startswith("--") else name for one in value)]
        return [_scrubbed(part, part_name, found) for part, part_name in zip(value, names, strict=False)]
    if value not in (HIDDEN, _HIDDEN_BY_PYDANTIC) and (certainty := _certainty(name, value)):
        found(str(value), certainty)
        return HIDDEN
    if not isinstance(value, str):
        return value
    # Another setting may hold a copy, as a URL's path may. A password that is a word may be anything else too.
    return _without(_without_in_text(value, found), _unmistakable)


def _ignore(*_: Any) -> None:
    pass


def without_credentials(text: str) -> str:
    """The text with the user, password and secret query values taken out of its URIs."""
    return _without_in_uris(text, _ignore)


def scrubbed(settings: Any) -> Any:
    """Plain settings, nested or by dotted key, as they may be stored."""
    return _scrubbed(settings, "", _ignore)


def scrubbed_as_in_format_1(value: Any) -> Any:
    """What release 0.1.0 hashed: it kept secret settings, and hid more of a URI."""
    if isinstance(value, dict):
        return {name: scrubbed_as_in_format_1(part) for name, part in value.items()}
    if isinstance(value, list):
        return list(map(scrubbed_as_in_format_1, value))
    if not (isinstance(value, str) and "://" in value):
        return value
    value = re.sub(r"(?<=://)[^\s/]*@", "", value)
    return re.sub(r"(?i)([?&][\w-]*(?:password|secret|token|key|sig)[\w-]*=)[^\s&'\"]*", r"\1...", value)


def likely_secrets(settings: Any) -> list[str]:
    """The values that are hidden in case they are secrets, but may also be settings that decide a result."""
    found: dict[str, Certainty] = {}
    _scrubbed(settings, "", found.__setitem__)
    return [secret for secret, certainty in found.items() if certainty == "likely"]


def remember(settings: Any) -> None:
    """From now on, `redacted` finds these settings' secrets in any text."""

    def note(secret: str, certainty: Certainty) -> None:
        forms = {secret, unquote(secret), quote(secret, safe=""), repr(secret)[1:-1], json.dumps(secret)[1:-1]}
        _known.update(forms, [secret.rpartition(" ")[2]])
        if certainty == "certain" and re.search("[A-Za-z]", secret) and re.search(r"\d|\S{20}", secret):
            _unmistakable.update(forms)

    _scrubbed(settings, "", note)


def _without(text: str, secrets: set[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_KNOWN and secret in text:
            as_a_word = rf"(?<![A-Za-z\d]){re.escape(secret)}(?![A-Za-z\d])"
            text = text.replace(secret, HIDDEN) if secret in _unmistakable else re.sub(as_a_word, HIDDEN, text)
    return text


def redacted(text: str) -> str:
    """A message or a log, as it may be shown or stored."""
    return _without(without_credentials(text), _known)


def redacted_facts(facts: Any, may_be_a_label: bool = False) -> Any:
    """Removes secrets from `Splits.info`. A list may be a vocabulary, so its plain words stay."""
    if not _known:
        return facts
    if type(facts) is dict:
        return {name: redacted_facts(part, not isinstance(name, str)) for name, part in facts.items()}
    if type(facts) in (list, tuple):
        return type(facts)(redacted_facts(part, may_be_a_label=True) for part in facts)
    if isinstance(facts, str):
        return _without(facts, _unmistakable if may_be_a_label and not re.search("[=@ ]", facts) else _known)
    return facts


def redacted_file(content: bytes) -> bytes:
    """Removes secrets from a file that the user's code logs. Only text files can be changed."""
    if b"\0" in content or not any(secret.encode() in content for secret in _known):
        return content
    return _without(content.decode(errors="surrogateescape"), _known).encode(errors="surrogateescape")


def variable_for(key: str) -> str:
    return "ORCHESTRATION_SECRET_" + re.sub(r"\W", "_", key).upper()


def restored(stored: Any, given: Any = None, key: str = "") -> Any:
    """Stored settings with their secrets back: from environment variables, or from the settings as `given`."""
    if isinstance(stored, dict | list):
        theirs = dict(_entries(given))
        parts = {name: restored(part, theirs.get(name), f"{key}.{name}".lstrip(".")) for name, part in _entries(stored)}
        return parts if isinstance(stored, dict) else list(parts.values())
    if not isinstance(stored, str):
        return stored
    for value in (os.environ.get(variable_for(key)), given):
        is_hidden = stored in (HIDDEN, _HIDDEN_BY_PYDANTIC)
        if value is not None and (is_hidden or _scrubbed(value, key, _ignore) == stored):
            return value
    return stored


def still_hidden(settings: Any, key: str = "") -> Iterator[str]:
    """The keys whose secrets have been taken out."""
    if isinstance(settings, str) and re.search(rf"{HIDDEN}|^\*{{10}}$|[?&][\w-]+=\.\.\.(&|$)", settings):
        yield key
    for name, part in _entries(settings):
        yield from still_hidden(part, f"{key}.{name}".lstrip("."))


def _entries(value: Any) -> list[tuple[Any, Any]]:
    return list(value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list) else ())
