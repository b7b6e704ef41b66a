"""Settings as YAML that is read back to the same values."""

import io
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from mlconform_reference._config.parsing import TUPLE_TAG
from mlconform_reference._config.unquoted import needs_quotes


class _Representer(SafeRepresenter):
    """A class of its own, so that other users of the library do not get these forms."""


def _text(writer: SafeRepresenter, text: str) -> Any:
    return writer.represent_scalar(
        "tag:yaml.org,2002:str", text, '"' if needs_quotes(text) else None
    )


def _other(writer: SafeRepresenter, value: Any) -> Any:
    return writer.represent_data(to_jsonable_python(value, fallback=repr))


_Representer.add_representer(str, _text)
_Representer.add_representer(
    tuple, lambda writer, items: writer.represent_sequence(TUPLE_TAG, items)
)
_Representer.add_representer(None, _other)


def dump(settings: Mapping[str, Any]) -> bytes:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    text = io.BytesIO()
    yaml.dump(settings, text)
    return text.getvalue()
