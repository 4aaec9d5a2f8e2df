"""How long a context, and how many layers on the GPU, a machine has room for. Pure functions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvchat.backend.gpu.devices import Device
from kvchat.backend.models.header import ModelHeader
from kvchat.backend.models.layers import LayerState
from kvchat.backend.models.shape import ModelShape
from kvchat.backend.settings import EngineSettings

LARGEST_DEFAULT_CONTEXT = 32_768
SMALLEST_CONTEXT = 4_096
# What llama.cpp leaves free on each device, for the driver and for other programs.
MARGIN_BYTES = 2**30
# To keep layers on the GPU the context shrinks, but not below this, and not once its rows are this
# small beside the weights: a layer or two would be all the gain.
_SMALLEST_TRADED_CONTEXT, _SMALL_SHARE = 8_192, 1 / 16
_STEP = 1_024
_RAM_SHARE = 0.75
# The engine computes this many tokens at once, and pads its caches to a multiple of the second.
_MICRO_BATCH, _PADDING = 512, 256
_FLOAT_BYTES = 4
_EXPERT_ARGUMENTS = ("--cpu-moe", "-cmoe", "--n-cpu-moe", "-ncmoe")
_BITS = {"f32": 32, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5}


@dataclass(frozen=True)
class Load:
    """What an engine is to hold."""

    shape: ModelShape
    settings: EngineSettings
    # An image projector, which goes whole to the first device.
    projector_bytes: int = 0
    draft: ModelShape | None = None
    # Older engines reserve room for the logits of every token of a batch.
    reserves_logits: bool = True
    # Whether the default context may go beyond the usual limit, up to the model's own.
    largest_context: bool = False

    @property
    def layers(self) -> int:
        """As the engine counts them: with the output head."""
        return len(self.shape.states) + 1

    def state_bytes(self, context: int) -> int:
        return sum(self._state_bytes(state, context) for state in self.shape.states)

    def compute_bytes(self, context: int) -> int:
        """The working buffer, of which each device has one."""
        shape = self.shape
        mask = context if any(state.key for state in shape.states) else 0
        scores = 0 if self.settings.flash_attention else shape.heads * mask
        values = max(shape.working_values + scores, shape.vocabulary * self.reserves_logits)
        return (values + mask) * self._batch * _FLOAT_BYTES

    def layer_bytes(self, context: int, experts_in_ram: int = 0) -> list[int]:
        """Weights and state of each layer, in the order in which they go to the GPU: last first.

        The last `experts_in_ram` layers are counted without their experts.
        """
        shape = self.shape
        blocks = zip(shape.layer_bytes, shape.states, strict=True)
        sizes = [weights + self._state_bytes(state, context) for weights, state in blocks]
        for number in range(len(sizes) - experts_in_ram, len(sizes)):
            sizes[number] -= shape.expert_bytes[number]
        return [shape.output_bytes, *reversed(sizes)]

    def companion_bytes(self, context: int) -> int:
        """The projector and the draft model."""
        if self.draft is None:
            return self.projector_bytes
        draft = Load(self.draft, self.settings, reserves_logits=self.reserves_logits)
        return self.projector_bytes + draft.total_bytes(context)

    def total_bytes(self, context: int) -> int:
        own = self.shape.total_bytes + self.state_bytes(context) + self.compute_bytes(context)
        return own + self.companion_bytes(context)

    @property
    def _batch(self) -> int:
        return min(self.settings.batch_size or _MICRO_BATCH, _MICRO_BATCH)

    def _state_bytes(self, state: LayerState, context: int) -> int:
        slots = self.settings.slots
        tokens = min(context, state.window * slots + self._batch) if state.window else context
        rows = math.ceil(tokens / _PADDING) * _PADDING
        row = _bytes_of(state.key + state.value, self.settings.kv_type)
        # With MTP the engine keeps a recurrent state for each draft, to take a wrong one back.
        copies = 1 + self.settings.max_drafted * (self.settings.speculation == "mtp")
        return rows * row + state.recurrent * _FLOAT_BYTES * slots * copies


@dataclass(frozen=True)
class Fit:
    context: int
    gpu_layers: int
    # How many of the layers keep their experts in RAM, with the rest of each on the GPU.
    experts_in_ram: int = 0

    @property
    def whole_layers(self) -> int:
        """The layers that are on the GPU together with their experts."""
        return max(self.gpu_layers - self.experts_in_ram, 0)


def fit(load: Load, devices: Sequence[Device], ram: int, context: int | None = None) -> Fit:
    """The context, unless one is given, and the layers that `devices` then hold.

    More RAM, more free memory on a device, or a second device never gives a shorter context.
    """
    context = context or _default_context(load, devices, ram)
    movable = movable_experts(load, devices)
    held = _layers_held(load, devices, context, movable)
    enough = (n for n in range(movable) if _layers_held(load, devices, context, n) >= held)
    return Fit(context, held, next(enough, movable))


def movable_experts(load: Load, devices: Sequence[Device]) -> int:
    """How many layers may leave their experts in RAM.

    That costs far less speed than leaving a whole layer there, and llama-server does it by itself
    unless it is given a number of layers. A GPU that shares the RAM gains no room by it.
    """
    settings = load.settings
    is_asked = any(argument in _EXPERT_ARGUMENTS for argument in settings.extra_args)
    will_move = settings.gpu_layers is None or is_asked
    has_card = any(not device.shares_ram for device in devices)
    return len(load.shape.states) if will_move and has_card and any(load.shape.expert_bytes) else 0


def context_for_all_layers(load: Load, devices: Sequence[Device], most: int) -> int:
    """The longest context up to `most` with which the devices hold every layer. 0 if none.

    A layer counts as held if only its experts are in RAM.
    """
    movable = movable_experts(load, devices)
    wanted = min(load.layers, load.settings.gpu_layers or load.layers)
    return _longest(most, lambda context: _layers_held(load, devices, context, movable) >= wanted)


def longest_context(load: Load, devices: Sequence[Device], ram: int) -> int:
    """The model's own limit or the memory's, wherever the layers then have to be."""
    memory = ram * _RAM_SHARE + sum(_room(device) for device in devices if not device.shares_ram)
    trained = load.shape.trained_context or LARGEST_DEFAULT_CONTEXT
    return _longest(trained, lambda context: load.total_bytes(context) <= memory)


def longest_context_at_no_cost(load: Load, devices: Sequence[Device], ram: int, now: int) -> int:
    """The longest context that leaves on the GPU all that is there with the context `now`."""
    placed = fit(load, devices, ram, now)
    held = min(placed.gpu_layers, load.settings.gpu_layers or load.layers)
    in_ram = placed.experts_in_ram
    most = longest_context(load, devices, ram)
    return _longest(most, lambda context: _layers_held(load, devices, context, in_ram) >= held)


def state_bytes_per_token(header: ModelHeader, kv_type: str) -> int:
    return _bytes_of(header.kv_values_per_token, kv_type)


def _default_context(load: Load, devices: Sequence[Device], ram: int) -> int:
    wanted = load.shape.trained_context or LARGEST_DEFAULT_CONTEXT
    wanted = wanted if load.largest_context else min(wanted, LARGEST_DEFAULT_CONTEXT)
    context = min(wanted, longest_context(load, devices, ram))
    if devices:
        small = load.state_bytes(0) + load.shape.total_bytes * _SMALL_SHARE
        cheap = _longest(wanted, lambda context: load.state_bytes(context) <= small)
        on_gpu = context_for_all_layers(load, devices, wanted)
        context = min(context, max(on_gpu, cheap, _SMALLEST_TRADED_CONTEXT))
    return max(context, min(wanted, SMALLEST_CONTEXT))


def _layers_held(load: Load, devices: Sequence[Device], context: int, experts_in_ram: int) -> int:
    sizes, held = load.layer_bytes(context, experts_in_ram), 0
    # The last device takes the last layers.
    for number, device in reversed(list(enumerate(devices))):
        room = _room(device) - load.compute_bytes(context)
        room -= load.companion_bytes(context) if number == 0 else 0
        while held < len(sizes) and (room := room - sizes[held]) >= 0:
            held += 1
    return held


def _room(device: Device) -> int:
    return max(device.free_bytes - MARGIN_BYTES, 0)


def _longest(most: int, fits: Callable[[int], bool]) -> int:
    shorter = range((most - 1) // _STEP * _STEP, 0, -_STEP)
    return next((context for context in (most, *shorter) if fits(context)), 0)


def _bytes_of(values: int, kv_type: str) -> int:
    return math.ceil(values * _BITS.get(kv_type, 16) / 8)
