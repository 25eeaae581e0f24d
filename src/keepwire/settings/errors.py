"""Turns a failed validation into lines that name the setting, what was expected and what came."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from pydantic import ValidationError

from keepwire.settings.fields import section_in
from keepwire.settings.section import Section

UNKNOWN = "unexpected_keyword_argument"  # The type of pydantic's error for a setting that does not exist.
_SECRET_WORDS = ("secret", "token", "redis", "database", "headers", "url", "password", "operator_webhook")


class SettingsError(Exception):
    """One problem a line."""


def nearest(name: str, valid: Iterable[str]) -> str:
    return get_close_matches(name, list(valid), n=1, cutoff=0)[0]


def explain(error: ValidationError, model: type[Section]) -> list[tuple[str, str]]:
    """Each problem as (the setting's path, what is wrong)."""
    problems = []
    for problem in error.errors():
        location, value = problem["loc"], problem["input"]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
        if problem["type"] == UNKNOWN:
            text = _unknown(model, location)
        elif problem["type"] == "missing":
            text = "is required"
        elif problem["type"] == "too_long":  # Without the list, whose tables may hold secrets.
            text = f"expected at most {problem['ctx']['max_length']} entries"
        else:
            text = problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
            text = text.replace("a valid tuple", "a list")
            text = re.sub(r"a dictionary or an instance of \w+", "a table", text)
            # A table may hold a secret.
            is_table = isinstance(value, dict) or problem["type"] == "dataclass_type"
            if not is_table and not any(word in path for word in _SECRET_WORDS):
                text += f", got {value!r:.80}"
        problems.append((path, text))
    return problems


def _unknown(root: type[Section], location: Sequence[int | str]) -> str:
    section, name = root, str(location[-1])
    for part in location[:-1]:
        if isinstance(part, str):
            section = section_in(section.model_fields[part].type) or section
    # In TOML a key that follows a [table] belongs to it, which surprises people.
    if section is not root and name in root.model_fields:
        return "unknown setting here; it is a top-level setting, so move it above the first [table]"
    for table, field in section.model_fields.items():
        inner = section_in(field.type)
        if table == "apps" and inner and name in inner.model_fields:
            return "unknown setting here; it belongs to an app, so move it under [[apps]]"
    return f'unknown setting; the nearest valid name is "{nearest(name, section.model_fields)}"'
