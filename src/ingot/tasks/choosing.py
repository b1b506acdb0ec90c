"""Finds the program for a model and a task."""

import os
from typing import Any

from ingot.capture.file_kinds import HUB, is_on_hub
from ingot.capture.hf.loading import load
from ingot.errors import IngotError, warn_user
from ingot.tasks.classify import classify
from ingot.tasks.detect import detect
from ingot.tasks.embed import embed
from ingot.tasks.generation.generator import generate
from ingot.tasks.program import TaskProgram
from ingot.tasks.transcription.transcriber import transcribe

_PROGRAMS = {
    "embed": embed,
    "classify": classify,
    "detect": detect,
    "generate": generate,
    "transcribe": transcribe,
}


def program_for(source: Any, task: str) -> TaskProgram:
    if not is_on_hub(source):
        raise IngotError(
            f"a task is for a model of transformers; give {HUB}org/name, or {HUB}folder for one "
            "from save_pretrained"
        )
    loaded = load(os.fspath(source), keeps_decoder=True)
    program = _PROGRAMS[task](loaded)
    for warning in loaded.warnings if task != "embed" else ():  # An embedding needs no head.
        warn_user(f"{source} {warning}")
    return program
