"""The encoder of `tsplat.cache.quantization` in torch operations, which a GPU runs before the copy to the host."""

import torch

from tsplat.cache.quantization import count_blocks


class TorchEncoder:
    """Encodes the consecutive layers of one set of rows, to the same bytes as `quantization.encode`."""

    def __init__(self) -> None:
        self._decoded_layer = torch.zeros(())

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        """Return the int8 [row, encoded width] form of the next layer's [row, width] `states`."""
        blocks = states.float().unflatten(1, (count_blocks(states.shape[1]), -1))
        decoded_layer = self._decoded_layer.to(blocks.device) if self._decoded_layer.ndim else 0.0
        differences = blocks - decoded_layer
        # CUDA replaces division by a Python number with multiplication by its reciprocal, which rounds differently.
        scales = differences.abs().amax(2, keepdim=True) / blocks.new_full((1,), 127)
        scales.clamp_(min=torch.finfo(torch.float32).tiny)
        levels = differences.div_(scales).round_()
        encoded_states = torch.cat([levels.flatten(1).to(torch.int8), scales.flatten(1).view(torch.int8)], 1)
        self._decoded_layer = levels.mul_(scales).add_(decoded_layer)
        return encoded_states
