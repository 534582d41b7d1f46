"""Refuses a folder whose path Orbax, TensorStore or a bucket's client would misread."""

import os
import re
from pathlib import Path

from sdm_jax.errors import UserError, printable
from sdm_jax.files import absolute, in_bucket

# These map a pattern to the words that name it in the message.
_ANYWHERE = {
    r"[\ud800-\udfff]": "bytes that are not UTF-8",  # TensorStore cannot take them.
    r"(?<=.)gs:/": 'a name that ends in "gs:"',  # Orbax takes it for the start of a bucket's URL.
}
_ON_A_DISK = {
    r"\\": "a backslash",  # TensorStore takes it for a slash.
    r"\*\*": '"**"',  # Orbax puts the path into a glob.
    r"\.__lock/": 'a name that ends in ".__lock"',  # TensorStore keeps those for itself.
    r"^/(gs|s3|az|hf)/": "/gs, /s3, /az or /hf at its start",  # Orbax takes those for URLs.
}
_IN_A_BUCKET = {
    r"[#?*[]": "one of # ? * [",  # The path is parsed both as a URL and as a glob.
    r"[\x00-\x1f\x7f]": "a control character",  # Parsing a URL drops some of them.
    r"/\.\./": '".."',  # Only some of the clients resolve it.
}


def check_for_checkpoints(folder: Path) -> None:
    """Raises UserError unless checkpoints can be kept in `folder`, with its links resolved."""
    path = os.fspath(absolute(folder))
    for pattern, words in (_ANYWHERE | (_IN_A_BUCKET if in_bucket(path) else _ON_A_DISK)).items():
        if re.search(pattern, f"{path}/"):
            raise UserError(
                f"{printable(path)}: has {words}, and Orbax cannot write or read checkpoints "
                "under such a path. Rename the folder, or give another --workdir."
            )
