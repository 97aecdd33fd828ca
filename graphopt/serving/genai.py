"""onnxruntime-genai makes its own sessions, with the options that its config file gives."""

from __future__ import annotations

import json
import os
from pathlib import Path

from graphopt.errors import InputError

CONFIG = "genai_config.json"
_LIBRARY_OPTION = "custom_ops_library"


def add_library(config: Path, library: Path) -> None:
    """To the decoder, and to each model with options of its own. The others take the decoder's.

    It has room for one library, so one that is not ours stays.
    """
    try:
        settings = json.loads(config.read_bytes())
        parts = [part for part in settings["model"].values() if isinstance(part, dict)]
        settings["model"]["decoder"].setdefault("session_options", {})
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        raise InputError(f"{CONFIG} is not onnxruntime-genai's: {error!r}") from None
    for options in (part["session_options"] for part in parts if "session_options" in part):
        if Path(options.get(_LIBRARY_OPTION) or library).name.startswith(
            library.stem.partition(".")[0]
        ):
            options[_LIBRARY_OPTION] = Path(os.path.relpath(library, config.parent)).as_posix()
    config.write_text(json.dumps(settings, indent=4, ensure_ascii=False) + "\n", "utf-8")
