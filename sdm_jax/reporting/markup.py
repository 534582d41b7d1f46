"""The Jinja filters that every report's templates can use.

Each returns plain text, which Jinja then escapes like any other value.
"""

import base64
import json

from ml_collections import ConfigDict


def data_uri(data: bytes, media_type: str) -> str:
    """Returns a URI that holds the data itself, so that the page needs no other file."""
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def config_json(config: ConfigDict) -> str:
    return json.dumps(config.to_dict(), indent=2)


def thousands(number: int) -> str:
    """Formats a whole number with commas, as in "200,000"."""
    return f"{number:,}"


FILTERS = dict(data_uri=data_uri, config_json=config_json, thousands=thousands)
