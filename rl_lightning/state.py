"""How a part of an agent gets into a checkpoint."""

from typing import Any, Protocol, runtime_checkable

# Named numbers, text, arrays and tensors, also in lists and dictionaries: all that a checkpoint can hold.
State = dict[str, Any]


@runtime_checkable
class Stateful(Protocol):
    """A part with a state. As an attribute of an agent, it is saved and restored for each rank."""

    def state_dict(self) -> State: ...
    def load_state_dict(self, state: State, /) -> None: ...


class Shared:
    """Marks a `Stateful` whose state is equal on all ranks. Its agent saves it once, in `shared_state`."""
