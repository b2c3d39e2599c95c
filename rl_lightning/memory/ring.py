"""The ring of transitions that every memory is built on."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rl_lightning import checks
from rl_lightning.batch import Batch, as_arrays, named_leaves
from rl_lightning.errors import CheckpointError, SettingError
from rl_lightning.memory.observations import (
    Frames,
    Pairs,
    bytes_per_row,
    moved,
    placed,
    restore,
    saved,
    store_for,
    to_numpy,
    zeros,
)
from rl_lightning.parts import Part
from rl_lightning.state import State


class Memory(Part):
    """The latest transitions of a vector environment, first in, first out.

    A step is a `Batch` of arrays [n_envs, ...] with `observation`, `action`, `reward`, `next_observation`,
    `terminated` and `truncated`, and any other fields. Rows where an optional field `valid` is false are no
    transitions: they keep the environments in step, and are never sampled.

    A transition's slot is `row * n_envs + environment`, so its episode continues `n_envs` slots later.
    """

    on_device = False

    def __init__(self) -> None:
        self.rows = self.n_envs = self.count = 0
        self.frame_stack = 1
        self.device: torch.device | None = None
        self._kept_in_ram: tuple[str, ...] = ()  # keys of the observation that do not move to the device
        self._fields: dict[str, Any] = {}  # NumPy's arrays, or with a `_field_device` tensors
        self._field_device: torch.device | None = None
        self._in_pairs = False  # whether large observations are kept twice too
        self._observations: dict[str, Pairs | Frames] = {}
        self._has_added = False  # since it was cleared or loaded

    def reserve(self, capacity: int, n_envs: int = 1, frame_stack: int = 1) -> None:
        """Set the size. The arrays are allocated once, when the first step shows their shapes.

        Args:
            capacity: Transitions, over all environments.
            n_envs: Environments in each step.
            frame_stack: If above 1, each observation stacks that many frames on its first dimension, newest last.
        """
        self.n_envs, self.frame_stack = checks.count("n_envs", n_envs), checks.count("frame_stack", frame_stack)
        self.rows = -(-checks.count("capacity", capacity) // n_envs)
        self.clear()

    def clear(self) -> None:
        self.count, self._fields, self._observations, self._has_added = 0, {}, {}, False

    def nbytes(self, step: Batch) -> int:
        """The size of the full memory, for steps like this one. With tensors, it is that after `expect_tensors`."""
        entries = named_leaves(step["observation"]).values()
        others = (array.nbytes for name, array in step.items() if not name.endswith("observation"))
        per_step = sum(
            bytes_per_row(array, self.frame_stack, isinstance(array, torch.Tensor)) for array in entries
        ) + sum(others)
        return self.rows * self.n_envs * per_step // len(step["action"])

    @property
    def filled(self) -> int:
        return min(self.count, self.rows) * self.n_envs

    def __len__(self) -> int:
        valid = self._fields.get("valid")
        return self.filled if valid is None else int(valid[: self.filled].sum())

    def __bool__(self) -> bool:
        return True

    def add(self, step: Batch) -> None:
        """Store one step of the vector environment."""
        if not self._has_added:
            self._prepare(step)
        self._write_rows(step, 1)

    def expect_tensors(self, device: torch.device) -> None:
        """Get ready for `extend`, and from now on hold everything on the device, unless that is the CPU."""
        self._in_pairs = True  # to find an observation's frames, it would have to be read
        self.move_to(device if device.type != "cpu" or self.on_device else None)

    def move_to(self, device: torch.device | None) -> None:
        """Keep the observations on a device, and after `expect_tensors` the rest too. Without one, all is in RAM."""
        self.device, self._field_device = device, device if self._in_pairs and not self._reads_fields else None
        self._fields = {name: moved(array, self.filled, self._field_device) for name, array in self._fields.items()}
        for key, store in self._observations.items():
            store.move(None if key in self._kept_in_ram else device, self.count)

    @property
    def _reads_fields(self) -> bool:
        """Whether sampling looks at rewards and flags, which then stay in RAM."""
        return "valid" in self._fields

    def extend(self, steps: Batch) -> None:
        """Store consecutive steps of the vector environment, as tensors [steps × n_envs, ...]."""
        n, done, total = self.n_envs, 0, len(steps["action"]) // self.n_envs
        if not self._has_added:
            self._prepare(steps.take(slice(n)).map(to_numpy))
        in_pairs = all(isinstance(store, Pairs) for store in self._observations.values())
        steps = steps if in_pairs and self._field_device is not None else self._for_ram(steps, in_pairs)
        while done < total:
            rows = min(total - done, self.rows - self.count % self.rows) if in_pairs else 1
            self._write_rows(steps if rows == total else steps.take(slice(done * n, (done + rows) * n)), rows)
            done += rows

    def _for_ram(self, steps: Batch, in_pairs: bool) -> Batch:
        """With arrays in place of the tensors that are not kept on the device."""
        stay = ("observation", "next_observation") if in_pairs and self.device is not None else ()
        return Batch(steps, **as_arrays(Batch({name: steps[name] for name in steps if name not in stay})))

    def _write_rows(self, step: Batch, rows: int) -> None:
        first = self.count % self.rows * self.n_envs
        slots = slice(first, first + rows * self.n_envs)
        if self._field_device is not None:
            step = Batch(step, **{name: placed(step[name], self._field_device) for name in self._fields})
        for name, array in self._fields.items():
            array[slots] = step[name]
        before, after, valid = step["observation"], step["next_observation"], step.get("valid")
        for key, store in self._observations.items():
            store.write(self.count, before[key] if key else before, after[key] if key else after, valid)
        self.count += rows

    def _prepare(self, step: Batch) -> None:
        if not self._fields:
            self._allocate(step)
        for name in ("action_mask", "next_action_mask"):  # format 1 has none where they come from `action_masks()`
            if name in step and name not in self._fields:
                self._fields[name] = np.ones((self.rows * self.n_envs, *step[name].shape[1:]), bool)
        self._has_added = True

    def _allocate(self, step: Batch, saved_stores: State | None = None) -> None:
        if not self.rows:
            raise SettingError("Call reserve(capacity, n_envs) on the memory before adding to it.")
        for name, array in step.items():
            if name not in ("observation", "next_observation"):
                self._fields[name] = zeros((self.rows * self.n_envs, *array.shape[1:]), array.dtype, self._field_device)
        for key, array in named_leaves(step["observation"]).items():
            device = None if key in self._kept_in_ram else self.device
            pairs = self._in_pairs if saved_stores is None else "before" in saved_stores[key]
            self._observations[key] = store_for(self.rows, array, self.frame_stack, device, pairs)

    def read(self, slots: np.ndarray, last: np.ndarray | None = None) -> Batch:
        """The transitions in `slots`. With `last`, what describes their outcome comes from those slots instead."""
        last = slots if last is None else last
        batch = Batch()
        index = None if self._field_device is None else placed(slots, self._field_device)
        for name, array in self._fields.items():
            outcome = name in ("terminated", "truncated") or name.startswith("next_")
            batch[name] = array.take(last if outcome else slots, 0) if index is None else array[index]
        for name, where, after in (("observation", slots, False), ("next_observation", last, True)):
            entries = {key: store.read(where, self.count, after) for key, store in self._observations.items()}
            batch[name] = entries.get("", entries)
        return batch

    def field(self, name: str) -> np.ndarray:
        """A stored field other than the observations, by slot."""
        return self._fields[name]

    def rewrite_rewards(self, reward_of: Callable[[Batch], np.ndarray], at_once: int = 8192) -> None:
        """Replace the reward of every stored transition by a function of the transition."""
        for start in range(0, self.filled, at_once):
            slots = np.arange(start, min(start + at_once, self.filled))
            self._fields["reward"][slots] = reward_of(self.read(slots))

    def latest(self, rows: int) -> Batch:
        """The newest steps, oldest first, flattened from [rows, n_envs]."""
        return self.read(self._latest_slots(rows))

    def latest_actions(self, rows: int) -> Any:
        """`latest(rows).action`, without reading the observations."""
        return self._fields["action"][self._latest_slots(rows)]

    def _latest_slots(self, rows: int) -> np.ndarray:
        first = max(self.count - min(rows, self.rows), 0) * self.n_envs
        return np.arange(first, self.count * self.n_envs) % (self.rows * self.n_envs)

    def cut(self, environments: np.ndarray) -> None:
        """Mark the running episodes of some environments (a boolean mask) as truncated at the newest step."""
        if self.count:
            self._fields["truncated"][(self.count - 1) % self.rows * self.n_envs + environments.nonzero()[0]] = True

    def _layout(self) -> dict[str, int]:
        return {"capacity": self.rows * self.n_envs, "n_envs": self.n_envs, "frame_stack": self.frame_stack}

    def state_dict(self) -> State:
        """The contents, as views of the filled part."""
        example = dict(self.latest(1).map(to_numpy)) if self.count else None
        fields = {name: saved(array[: self.filled]) for name, array in self._fields.items()}
        stores = {key: store.state_dict(self.count) for key, store in self._observations.items()}
        return self._layout() | {"count": self.count, "example": example, "fields": fields, "observations": stores}

    def require_same_layout(self, state: State) -> None:
        """Refuse the state of a memory of another size or shape, unless this one has none yet."""
        for name, value in self._layout().items() if self.rows else ():
            if state[name] != value:
                setting = "buffer_size" if name == "capacity" else name
                raise CheckpointError(
                    f"The saved memory has {name} {state[name]}, so it cannot resume with {value}. Keep the saved "
                    f"{setting}, or start a new run from these weights with init_from."
                )

    def load_state_dict(self, state: State) -> None:
        """Restore the contents of a memory of the same layout."""
        self.require_same_layout(state)
        if not self.rows and state["capacity"]:
            self.reserve(state["capacity"], state["n_envs"], state["frame_stack"])
        self.clear()
        self.count = state["count"]
        if self.count:
            self._allocate(Batch(state["example"]), state["observations"])
        for name, contents in state["fields"].items():
            restore(self._fields[name], contents)
        for key, contents in state["observations"].items():
            self._observations[key].load_state_dict(contents)
