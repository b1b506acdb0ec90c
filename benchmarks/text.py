"""Real text, on every machine that has Python: its own language reference."""

import re
from pydoc_data.topics import topics


def page() -> str:
    return " ".join(topics["objects"].split())


def sentences() -> list[str]:
    prose = " ".join(f"{topics['objects']} {topics['naming']} {topics['exceptions']}".split())
    return [sentence for sentence in re.split(r"(?<=\.) (?=[A-Z])", prose) if len(sentence) > 30]
