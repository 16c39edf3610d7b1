"""What an optimizer's `state` turns into once a Trainer holds it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, NoReturn

from ..errors import StateError

REMEDY = "read it with trainer.optimizer_state_dict(), and change or clear it with trainer.load_optimizer_state_dict()"


def refuse(*_: object) -> NoReturn:
    raise StateError(f"optimizer.state is sharded, and the optimizer no longer holds it; {REMEDY}")


class _ParameterState(MutableMapping[str, Any]):
    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = refuse

    def __repr__(self) -> str:
        return "<sharded>"


class ShardedState(MutableMapping[Any, Any]):
    """It is empty while PyTorch's would be. Then its keys are the parameters, and any use of a value is an error."""

    def __init__(self) -> None:
        self._parameters: dict[int, Any] = {}

    def fill(self, parameters: Iterable[Any]) -> None:
        self._parameters = {id(parameter): parameter for parameter in parameters}

    def __getitem__(self, parameter: Any) -> _ParameterState:
        return _ParameterState()

    def __contains__(self, parameter: object) -> bool:
        return id(parameter) in self._parameters

    def get(self, parameter: Any, default: Any = None) -> Any:
        return _ParameterState() if parameter in self else default

    def pop(self, parameter: Any, *default: Any) -> Any:
        return default[0] if default and parameter not in self else refuse()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parameters.values())

    def __len__(self) -> int:
        return len(self._parameters)

    def __repr__(self) -> str:
        return f"ShardedState({len(self)} parameters)"

    __setitem__ = __delitem__ = refuse
