"""Gives each run its own state of torch's global generators, which dropout draws from."""

from collections.abc import Hashable

import torch


class RandomStates:
    """Installs one owner's state at a time in the global generators. `close` restores the caller's state."""

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            device_index = torch.cuda.current_device() if device.index is None else device.index
            self._generators.append(torch.cuda.default_generators[device_index])
        self._saved_states: dict[Hashable, list[torch.Tensor]] = {}
        self.owner: Hashable = None
        """The owner of the installed state. None denotes the caller."""

    def close(self) -> None:
        """Restore the caller's state."""
        self.set_owner(None)

    def get_state(self) -> list[torch.Tensor]:
        """Return a copy of each generator's current state."""
        return [generator.get_state() for generator in self._generators]

    def set_seed(self, owner: Hashable, seed: int) -> None:
        """Install a new state for `owner`: the one that `torch.manual_seed(seed)` gives."""
        self._saved_states[self.owner] = self.get_state()
        self.owner = owner
        for generator in self._generators:
            generator.manual_seed(seed)

    def set_owner(self, owner: Hashable) -> None:
        """Save the current owner's state and install that of `owner`. No other thread may be drawing."""
        if owner is self.owner:
            return
        self._saved_states[self.owner] = self.get_state()
        self.owner = owner
        for generator, state in zip(self._generators, self._saved_states[owner], strict=True):
            generator.set_state(state)
