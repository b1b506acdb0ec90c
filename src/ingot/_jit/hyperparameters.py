"""Chooses which of an optimizer's settings are inputs of a jitted function, and not constants."""

import torch

from ingot.capture.python.heap import Heap
from ingot.capture.python.places import ContainerContents, Place, is_a
from ingot.capture.state.skeletons import Splitter


class Hyperparameters:
    """The learning rate is an input from the start, and any other float once it has changed."""

    def __init__(self) -> None:
        self._first: dict[str, float] = {}
        self._moved: set[str] = set()

    def read_from(self, heap: Heap) -> tuple[list[Place], set[str]]:
        """Returns the parameter groups that a run read, and the paths of the inputs among them."""
        optimizers = (x for x in heap.objects if is_a(x, torch.optim.Optimizer))
        groups = {id(x) for each in optimizers for x in vars(each).get("param_groups", ())}
        places: list[Place] = [
            x for x in heap.reads if isinstance(x, ContainerContents) and id(x.owner) in groups
        ]
        splitter = Splitter(lambda _: False)
        for place in places:
            splitter.place(place)
        floats = {path: x for path, x in splitter.constants.items() if is_a(x, float)}
        self._moved.update(k for k, x in floats.items() if self._first.setdefault(k, x) != x)
        return places, {k for k in floats if k.endswith("['lr']") or k in self._moved}
