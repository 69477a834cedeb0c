"""Code that a setting names as `package.module:attribute`: a user's gate, or any mixer."""

import importlib
import re
import sys
from pathlib import Path
from typing import Any

from gcnn_lm.errors import UserError

MIXERS = {
    "conv": "gcnn_lm.model.mixers.convolution:GatedConvolution",
    "lstm": "gcnn_lm.model.mixers.lstm:Lstm",
    "pool": "gcnn_lm.model.mixers.pool:PooledConvolution",
    "attention": "gcnn_lm.model.mixers.attention:Attention",
}


def is_plugin(name: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", name))


def import_plugin(setting: str, name: str) -> Any:
    """Looks on Python's path, then in the working folder."""
    module, _, attribute = name.partition(":")
    if is_added := (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:  # the user's module may raise anything
        raise UserError(f"{setting} '{name}' cannot be imported: {type(error).__name__}: {error}") from error
    finally:
        if is_added:
            sys.path.remove(folder)
