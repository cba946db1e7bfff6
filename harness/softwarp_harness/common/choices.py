"""Matches the text of an option against its valid choices."""

import re
from collections.abc import Collection, Mapping


def match_choice(option_name: str, text: str, choices: Collection[str], aliases: Mapping[str, str] = {}) -> str:
    """Return the item of `choices` that `text` or its entry in `aliases` names, ignoring case and punctuation."""
    name = text.strip().lower()
    normalized_name = re.sub(r"[-_. ]", "", aliases.get(name, name))
    for choice in choices:
        if re.sub(r"[-_. ]", "", choice.lower()) == normalized_name:
            return choice
    raise ValueError(f"unknown {option_name} {text!r}: expected one of {', '.join(choices)}")
