"""Replaces a method of one object."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn


class Override:
    """Unlike a closure, it follows a deep copy of its owner."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        self.owner: Any = owner
        self._name, self._own = name, vars(owner).get(name)
        self.is_active = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs) if self.is_active else self.stock(*args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        if self._own is not None:
            return self._own(*args, **kwargs)
        return getattr(type(self.owner), self._name)(self.owner, *args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Gives `inspect` the stock signature."""
        return self._own or MethodType(getattr(type(self.owner), self._name), self.owner)

    def install(self) -> None:
        setattr(self.owner, self._name, self)

    def remove(self) -> None:
        """If the user has wrapped the method since, the wrapper stays, and calls the stock one."""
        self.is_active = False
        if vars(self.owner).get(self._name) is not self:
            return
        if self._own is None:
            delattr(self.owner, self._name)
        else:
            setattr(self.owner, self._name, self._own)
