"""A chat template as a table: the text between two messages depends only on their roles."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from ingot.errors import UnsupportedError
from ingot.runtime.generation import ROLES
from ingot.tasks.sizes import size_from
from ingot.tasks.tokenizer.public import Tokenizer

_EDGE = len(ROLES)
"""In place of a role: the start of the conversation, or its end."""
_LONGEST_TRIAL = 4
_SPACES = [chr(code).encode() for code in range(0x3001) if chr(code).isspace()]
_Joints: TypeAlias = Mapping[tuple[int, int], str]


class ChatTemplate(nn.Module):
    def __init__(self, joints: _Joints, trimmed: Sequence[bool]) -> None:
        super().__init__()
        pairs = list(itertools.product(range(_EDGE + 1), range(_EDGE + 1)))
        text, lengths = Tokenizer.join([joints.get(pair, "") for pair in pairs])
        self.text, self.lengths = nn.Buffer(functional.pad(text, (0, 1))), nn.Buffer(lengths)
        self.is_allowed = nn.Buffer(torch.tensor([pair in joints for pair in pairs]))
        self.trimmed = nn.Buffer(torch.tensor(trimmed)) if any(trimmed) else None
        self.longest = int(lengths.max())

    def forward(self, text: Tensor, lengths: Tensor, roles: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the prompt, and a flag for each byte that comes from a message."""
        if ((roles < 0) | (roles >= _EDGE)).any():
            raise ValueError("a role is 0 for system, 1 for user or 2 for assistant")
        if (lengths < 0).any() | (lengths.sum() != len(text)):
            raise ValueError("the lengths do not add up to the text's bytes")
        around = functional.pad(roles, (1, 1), value=_EDGE)
        joints = around[:-1] * (_EDGE + 1) + around[1:]
        if not self.is_allowed[joints].all():
            raise ValueError("the model's chat template does not take the roles in this order")
        starts = lengths.cumsum(0) - lengths
        if self.trimmed is not None:
            starts, lengths = _trim(text, starts, lengths, self.trimmed[roles])

        def interleaved(of_joints: Tensor, of_messages: Tensor) -> Tensor:
            return torch.stack(
                [of_joints[joints], functional.pad(of_messages, (0, 1))], 1
            ).flatten()

        sizes = interleaved(self.lengths, lengths)
        origins = interleaved(self.lengths.cumsum(0) - self.lengths, starts + len(self.text))
        places = torch.arange(size_from(sizes.sum(), 0, len(text) + len(joints) * self.longest))
        part = torch.searchsorted(sizes.cumsum(0), places, right=True)
        moves = origins - (sizes.cumsum(0) - sizes)
        return torch.cat([self.text, text])[places + moves[part]], part % 2 == 1


def _trim(
    text: Tensor, starts: Tensor, lengths: Tensor, is_trimmed: Tensor
) -> tuple[Tensor, Tensor]:
    """As Python's `strip` does."""
    wide, places = functional.pad(text.long(), (2, 3)), torch.arange(len(text) + 1)
    is_space = torch.zeros(len(places), dtype=torch.bool)
    for size in (1, 2, 3):
        codes = torch.tensor([int.from_bytes(x, "little") for x in _SPACES if len(x) == size])
        for shift in range(size):
            code = sum(wide[places + 2 - shift + at] << 8 * at for at in range(size))
            is_space = is_space | (torch.as_tensor(code)[:, None] == codes).any(1)
    solid = functional.pad((~is_space).cumsum(0), (1, 0))
    first = torch.searchsorted(solid, solid[starts], right=True) - 1
    end = torch.searchsorted(solid, solid[starts + lengths])
    kept = (end - first).clamp(min=0)
    return torch.where(is_trimmed, first, starts), torch.where(is_trimmed, kept, lengths)


def work_out(tokenizer: Any, source: str) -> ChatTemplate:
    """Renders conversations of marks, and then checks the table on others."""
    joints = _joints(tokenizer)
    trimmed = [_is_trimmed(tokenizer, joints, role) for role in range(_EDGE)]
    only_first = {pair: x for pair, x in joints.items() if pair[1] != 0 or pair[0] == _EDGE}
    is_dated = "strftime_now" in str(tokenizer.chat_template)
    for table in (joints, only_first) if joints and not is_dated else ():
        made = ChatTemplate(table, trimmed)
        if all(_agrees(made, tokenizer, roles) for roles in _orders(table)):
            return made
    raise UnsupportedError(
        f"the chat template of {source} does more than put fixed text between the messages; "
        "save the model to a folder with tokenizer.chat_template = None, and write the prompts"
    )


def _rendered(tokenizer: Any, roles: Sequence[int], texts: Sequence[str]) -> str | None:
    messages = [{"role": ROLES[x], "content": y} for x, y in zip(roles, texts, strict=True)]
    try:
        return str(
            tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        )
    except Exception:  # A template raises what it likes, for an order that it does not take.
        return None


def _every_order() -> Iterator[tuple[int, ...]]:
    counts = range(1, _LONGEST_TRIAL + 1)
    return (x for count in counts for x in itertools.product(range(_EDGE), repeat=count))


def _orders(joints: _Joints) -> Iterator[tuple[int, ...]]:
    return (x for x in _every_order() if joints.keys() >= {*itertools.pairwise((_EDGE, *x, _EDGE))})


def _joints(tokenizer: Any) -> _Joints:
    found: dict[tuple[int, int], str] = {}
    mark = "\ue000"
    for roles in _every_order():
        parts = (_rendered(tokenizer, roles, [mark] * len(roles)) or "").split(mark)
        if len(parts) == len(roles) + 1:
            found = (
                dict(zip(itertools.pairwise((_EDGE, *roles, _EDGE)), parts, strict=True)) | found
            )
    return found


def _is_trimmed(tokenizer: Any, joints: _Joints, role: int) -> bool:
    roles = next((x for x in _orders(joints) if role in x), ())
    spaced = [" x " if each == role else "x" for each in roles]
    return _rendered(tokenizer, roles, spaced) == _rendered(tokenizer, roles, ["x"] * len(roles))


def _agrees(made: ChatTemplate, tokenizer: Any, roles: Sequence[int]) -> bool:
    added = "\n".join([*tokenizer.get_added_vocab(), "<think>a</think> /no_think"])
    for text in ("", "\n\u3000 A <b>\r\n\n'é' \xa0", f"a{added}b"):
        texts = [f"{text}{at}{text}" if text else text for at in range(len(roles))]
        prompt, _ = made(*Tokenizer.join(texts), torch.tensor(roles))
        if prompt.numpy().tobytes().decode() != _rendered(tokenizer, roles, texts):
            return False
    return True
