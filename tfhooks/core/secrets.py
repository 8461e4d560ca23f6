"""Which of a job's arguments and params may be stored. People share the folder that they go to.

A value is kept only if it is known to be harmless. Everything else is hidden.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import Any, Iterable, Iterator, Mapping

HIDDEN = "***"

_LONGEST_VALUE = 1000  # No pattern sees more text than this, so a long value costs no time.
_LONGEST_WORD, _LONGEST_PIECE, _MOST_PARTS = 32, 20, 4
_SHORTEST_SECRET, _MOST_WORDS = 4, 60
_MOST_SETTINGS = 10_000  # Params may also hold data, such as a vocabulary.
_PUNCTUATION = "\"'`()[]{}<>,.:;!?="

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|passcode|credential|authoriz|bearer|signature|cookie|login|webhook"
    r"|(key|token|auth|pwd|(?<![a-z])(api_?keys|pass|pw|pin|otp|pat|sas|sig|jwt|creds?|salt))"
    r"(?![a-z])(?!_(dim|size|len|length|depth|count|rate|prob|dropout|channels|weight)$)|^_p$"
)
_FLAG = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z][a-z_-]*")
_NUMBER = re.compile(r"[-+]?(\d{1,15}(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_ROOT = re.compile(r"(gs|s3|hdfs|file|ram)://|[A-Za-z]:[\\/]|(~|\.\.?)?/")
_PATH = re.compile(r"[\w.*/\\-]*")
_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_SETTING = re.compile(r"""([\w.-]+)["']?\s*[=:]\s*["']?(?=([^\s,;&"'})]+))""")
_PASSWORD_IN_URL = re.compile(r"://[^:/@]*:([^/]+)@")

_secrets_in_params: set[str] = set()


def safe_command(arguments: Iterable[str]) -> list[str]:
    """A command line with only its harmless values.

    >>> safe_command(["train.py", "--api_key", "abc", "--login=me:abc", "--max_tokens=5"])
    ['train.py', '--api_key', '***', '--login=***', '--max_tokens=5']
    """
    kept, flag = [], ""
    for word in arguments:
        name, equals, value = word.partition("=")
        may_be_a_secret = _looks_secret(flag) and not word.startswith("--")
        if len(name) <= _LONGEST_VALUE and _FLAG.fullmatch(name) and not may_be_a_secret:
            kept.append(name + equals + _safe(name, value))
            flag = "" if equals else name
        else:
            kept.append(_safe(flag, word))
    return kept


def safe_params(params: Mapping[str, Any]) -> dict[str, str]:
    """The numbers and texts among an Estimator's params, as text, with only the harmless ones.

    >>> safe_params({"rate": 0.1, "storage": "Account=me;Signature=abc", "layers": [1, 2]})
    {'rate': '0.1', 'storage': '***'}
    """
    return {
        str(name): _safe(str(name), str(value))
        for name, value in params.items()
        if isinstance(value, (int, float, str))
    }


def note_secrets_in(params: object) -> None:
    """Has `safe_message` hide them for the rest of the process."""
    with contextlib.suppress(Exception):  # Any object of the script's may be among them.
        _secrets_in_params.update(_secrets_in(params))


def safe_message(message: str) -> str:
    """A line of an error with only its harmless words. A secret's name hides all that follows it.

    >>> safe_message("Cannot reach https://me:abc@db (status 403), with the password swordfish")
    'Cannot reach *** (status 403), with the password ***'
    """
    given = [word.rpartition("=")[2] for word in sys.argv]
    secrets = [v for v, safe in zip(given, safe_command(sys.argv)) if safe.endswith(HIDDEN)]
    variables = {name: v for name, v in os.environ.items() if name not in ("PWD", "OLDPWD")}
    secrets += [*_secrets_in(variables), *_secrets_in(sys.argv), *_secrets_in_params]
    for secret in sorted(secrets, key=len, reverse=True):
        message = message.replace(secret, HIDDEN) if len(secret) >= _SHORTEST_SECRET else message
    kept, words = [], message[:_LONGEST_VALUE].split()[:_MOST_WORDS]
    for position, word in enumerate(words, start=1):
        bare = re.sub(r":\d$", "", word.strip(_PUNCTUATION).replace("'", ""))  # As in "loss:0".
        kept.append(word if _safe("", bare) == bare else HIDDEN)
        if _looks_secret(bare) and position < len(words):
            return " ".join([*kept, HIDDEN])
    return " ".join(kept)


def _secrets_in(settings: object) -> Iterator[str]:
    """The values with a secret's name, also in a text, a dict, a list or an object like HParams.

    >>> list(_secrets_in({"db": ["sql://me:abc@db", "user=me,pwd=xyz"], "pin": 1234}))
    ['1234', 'abc', 'xyz']
    """
    queue: list[tuple[str, Any]] = [("", settings)]
    for name, value in queue:
        if isinstance(value, (str, int)) and not isinstance(value, bool):
            text = str(value)
            yield from [text] * _looks_secret(name)
            yield from _PASSWORD_IN_URL.findall(text[:_LONGEST_VALUE])
            pairs = _SETTING.findall(text[:_LONGEST_VALUE])
            yield from (each for key, each in pairs if _looks_secret(key))
            continue
        parts = value if isinstance(value, (dict, list, tuple)) else getattr(value, "__dict__", {})
        if len(queue) + len(parts) <= _MOST_SETTINGS:
            named = parts.items() if isinstance(parts, dict) else enumerate(parts)
            queue += [(name if _looks_secret(name) else str(key), each) for key, each in named]


def _safe(name: str, value: str) -> str:
    """A list such as "rate=0.1,layers=2" is kept only whole, as a secret may contain a comma."""
    if value.lower() in ("", "true", "false", "none"):
        return value
    if len(value) > _LONGEST_VALUE or _looks_secret(name):
        return HIDDEN
    for item in value.split(","):
        key, _, text = (each.strip(" []()") for each in item.rpartition("="))
        if _looks_secret(key) or not (_is_plain(key) and _is_harmless(text)):
            return HIDDEN
    return value


def _looks_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name[-_LONGEST_VALUE:])
    return _SECRET_NAME.search(words.lower()) is not None


def _is_harmless(text: str) -> bool:
    root = _ROOT.match(text)
    if root:  # The name of a temporary folder is random too, but shorter than a key.
        return _is_plain(re.sub(r"(?<![^\W_])[^\W_]{1,12}(?![^\W_])", "", text[root.end() :]))
    is_short = len(text) <= _LONGEST_WORD or re.search(r"/|\.[a-z]{2,8}$", text)
    return bool(_NUMBER.fullmatch(text) or (is_short and text[:1] != "-" and _is_plain(text)))


def _is_plain(text: str) -> bool:
    """Whether it has only words like "resnet50". A key often changes its kind of character."""
    return _PATH.fullmatch(text) is not None and all(
        len(piece) <= _LONGEST_PIECE and len(_PART.findall(piece)) <= _MOST_PARTS
        for piece in re.findall(r"[^\W_]+", text)
    )
