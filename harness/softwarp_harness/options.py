"""Parses the options of the commands, and the equivalent arguments of `check` and `bench`."""

import ast
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from numbers import Integral
from typing import Any

import numpy as np

from softwarp.spec.dtypes import FLOAT_DTYPES
from softwarp_harness.cases import OPERATIONS
from softwarp_harness.cases.presets import PRESETS
from softwarp_harness.common.choices import match_choice
from softwarp_harness.implementations import PEERS

_DTYPE_ALIASES = {"half": "float16", "float": "float32", "single": "float32", "double": "float64"}
_DTYPE_ALIASES |= {name.replace("float", prefix): name for name in FLOAT_DTYPES for prefix in ("f", "fp")}
_PEER_ALIASES = {"torch": "pytorch", "eager": "pytorch", "compile": "torch.compile"}
_PRESET_ALIASES = {"classifier": "classifiers", "vocabulary": "vocabularies", "vocab": "vocabularies"}
_SHAPE_SYNTAX = "--shape must be rows x columns, such as 4096x50257, or a list such as 32x10,64x1000"
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_STRING_LITERAL = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_BYTE_PREFIXES = "kmgt"


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def parse_list[Parsed](parse: Callable[[Any], Parsed], values: object) -> list[Parsed]:
    """Apply `parse` to `values`, which is one value or an iterable. Split strings at commas, and drop duplicates."""
    items = [item for value in _as_list(values) for item in (value.split(",") if isinstance(value, str) else [value])]
    return list(dict.fromkeys(map(parse, items)))


def split_functions(texts: Iterable[str]) -> list[str]:
    """Split `texts` into `FILE.py:NAME` items. Only a comma after `:NAME` separates, since a path may contain one."""
    return [part.strip() for text in texts for part in re.sub(r"(:\s*[\w.]+)\s*,(?=.*:)", "\\1\0", text).split("\0")]


def parse_params(params: Mapping[str, object] | Iterable[str] | None) -> dict[str, list[Any]]:
    """Return the distinct values of each keyword, from a mapping or from texts such as `block=64,128`."""
    pairs = params.items() if isinstance(params, Mapping) else map(_parse_param, _as_list(params or ()))
    values_by_keyword: dict[str, dict[str, Any]] = {}  # indexed by text, since a value may be unhashable
    for keyword, values in pairs:
        if keyword == "out":
            raise ValueError("--param cannot set `out`, which receives the result")
        values_by_keyword.setdefault(keyword, {}).update((str(value), value) for value in _as_list(values))
        if not values_by_keyword[keyword]:
            raise ValueError(f"params[{keyword!r}] must have at least one value: got {values!r}")
    return {keyword: list(values.values()) for keyword, values in values_by_keyword.items()}


def _parse_param(text: str) -> tuple[str, list[Any]]:
    keyword, _, values_text = text.partition("=")
    values = _split_values(values_text)
    if not keyword.strip().isidentifier() or not all(values) or "=" in re.sub(_STRING_LITERAL, "", values_text):
        raise ValueError(f"--param must be one keyword and its values, such as block=64,128: got {text!r}")
    return keyword.strip(), list(map(_parse_literal, values))


def _split_values(text: str) -> list[str]:
    """Split `text` at the commas that are outside brackets and quotes."""
    values = [""]
    expected_brackets = []
    for token in re.findall(f"{_STRING_LITERAL}|.", text, re.DOTALL):
        if token in _CLOSING_BRACKETS:
            expected_brackets.append(_CLOSING_BRACKETS[token])
        elif token in _CLOSING_BRACKETS.values() and (not expected_brackets or expected_brackets.pop() != token):
            raise ValueError(f"--param has an unmatched {token!r} in {text!r}")
        if token == "," and not expected_brackets:
            values.append("")
        else:
            values[-1] += token
    if expected_brackets:
        raise ValueError(f"--param lacks a closing {expected_brackets[-1]!r} in {text!r}")
    return [value.strip() for value in values]


def _parse_literal(text: str) -> Any:
    """Return the value of `text` if it is a Python literal, `true` or `false`, and otherwise `text` itself."""
    try:
        return ast.literal_eval(text.title() if text in ("true", "false") else text)
    except (SyntaxError, TypeError, ValueError):
        return text


def parse_byte_count(text: str) -> int:
    """Return the bytes of a size such as `512MB` or `1.5 GiB`. A number with no unit is in MB."""
    match = re.fullmatch(
        r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d\d?)?)\s*(?:([kmgt])(i)?b?|(b))?", text.strip().lower().replace("_", "")
    )
    if not match:
        raise ValueError(f"a size must be a number of MB or have a unit, such as 512, 512MB or 1.5GiB: got {text!r}")
    number, prefix, is_binary, is_bytes = match.groups()
    exponent = 0 if is_bytes else _BYTE_PREFIXES.index(prefix or "m") + 1
    return int(Decimal(number) * (1024 if is_binary else 1000) ** exponent)


def parse_operation(text: str) -> str:
    return match_choice("operation", text, OPERATIONS)


def parse_preset(text: str) -> str:
    return match_choice("preset", text, PRESETS, _PRESET_ALIASES)


def parse_peer(text: str) -> str:
    return match_choice("peer", text, [*PEERS, "none"], _PEER_ALIASES)


def parse_dtype(dtype: object) -> str:
    """Return the NumPy name of `dtype`, which may be a type or a text such as `bf16` or `torch.float32`."""
    text = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype)
    return match_choice("dtype", re.sub(r"^\s*(\w+\.)+", "", text), FLOAT_DTYPES, _DTYPE_ALIASES)


def parse_shapes(shapes: object) -> list[tuple[int, ...]]:
    """Return the distinct shapes in `shapes`, which holds texts or tuples. A single number denotes one row."""
    values = _as_list(shapes)
    if values and all(isinstance(value, Integral) for value in values):
        values = [values]  # one shape
    texts = (value if isinstance(value, str) else "x".join(map(str, _as_list(value))) for value in values)
    return list(dict.fromkeys(shape for text in texts for shape in _parse_shape_text(text)))


def _parse_shape_text(text: str) -> list[tuple[int, ...]]:
    """Return the shapes in `text`. Reject it if a comma or a space could separate shapes, sizes or thousands."""
    normalized = re.sub(r"\s*[x*\N{MULTIPLICATION SIGN}]\s*", "x", text.lower())
    normalized = re.sub(r"[(\[]([\d\s,_]+)[)\]]", lambda sizes: f" {'x'.join(_split_tokens(sizes[1]))} ", normalized)
    tokens = _split_tokens(normalized.strip("()[] "))
    if len(tokens) > 1 and not all("x" in token for token in tokens):
        has_thousands_separator = re.fullmatch(r"\d{1,3}[, ]\d{3}", text.strip())
        if "x" in normalized or len(tokens) > 2 or has_thousands_separator:
            raise ValueError(f"{_SHAPE_SYNTAX}: got {text!r}, which is ambiguous")
        tokens = ["x".join(tokens)]
    if not tokens or not all(re.fullmatch(r"[1-9][0-9_]*(x[1-9][0-9_]*)*", token) for token in tokens):
        raise ValueError(f"{_SHAPE_SYNTAX}: got {text!r}")
    shapes = (tuple(map(int, token.replace("_", "").split("x"))) for token in tokens)
    return [(1, *shape) if len(shape) == 1 else shape for shape in shapes]


def _split_tokens(text: str) -> list[str]:
    return text.replace(",", " ").split()
