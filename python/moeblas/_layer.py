from __future__ import annotations

from typing import Any

from . import _core, _handles
from ._arrays import Array
from ._devices import open_device
from ._model import FilePath, Model
from ._names import PRECISIONS, instance, number_of
from ._recipe import Recipe, named_arrays, replace_arrays, to_native
from ._weights import Quantized, Weights

# A name's position is its moeblas_layer_part.
_PARTS = (
    *(f"{experts}.{projection}" for experts in ("experts", "shared") for projection in ("gate", "up", "down")),
    "router",
    "shared_gate",
    "latent_down",
    "latent_up",
    "hash_router",
)


class MoELayer:
    """A MoE block, packed for one device: router, routed experts and shared expert.

    It is immutable, so threads may share it. `precision` is how far activations may be rounded. `threads` are the
    host's, and 0 takes the default count. With `borrow`, the CPU reads the routed experts where they are, with no copy.
    `kernels` names the device's kernels, such as "avx2"; a pickle or another device takes the best that it has.
    """

    def __init__(
        self,
        recipe: Recipe,
        device: Any = "cpu",
        *,
        precision: str = "auto",
        threads: int = 0,
        borrow: bool = False,
        kernels: str = "",
    ) -> None:
        for name, value in named_arrays(instance(recipe, Recipe, "recipe")).items():
            if isinstance(value, Weights):
                raise TypeError(f"{name} must be in host memory, but is a packed Weights: unpack it")
        opened = open_device(device, threads, kernels)
        self._native = _core.Layer(
            opened,
            to_native(recipe),
            recipe.routing._fields,
            number_of(precision, PRECISIONS, "precision"),
            bool(borrow),
        )
        self._describe(recipe, opened.name, precision, threads, kernels)
        self._borrowed = recipe.experts if borrow else None

        def packed(name: str, value: Any) -> Any:
            if not isinstance(value, Quantized):
                return value
            native = self._native.weights(_PARTS.index(name))
            return Weights.__new__(Weights)._adopt(native, value.shape, self.device, threads)

        # The recipe with the layer's own weights in place of the portable ones.
        self._packed: Recipe = replace_arrays(recipe, packed)

    def _describe(self, recipe: Recipe, device: str, precision: str, threads: int, kernels: str) -> None:
        self.device, self.precision, self.routing = device, precision, recipe.routing
        self.experts, self.width, _ = recipe.experts.up.shape
        self.hidden = recipe.hidden
        self._threads, self._chosen_kernels, self._handle = threads, kernels, _handles.register(self)

    @classmethod
    def from_file(
        cls, path: FilePath, layer: int, device: Any = "cpu", *, type: str | None = None, **options: Any
    ) -> MoELayer:
        """A layer of a GGUF file or a safetensors folder. With `type`, its routed experts are quantized to that."""
        return cls(Model(path).recipe(layer, type=type), device, **options)

    def __call__(
        self,
        x: Array,
        ids: Array = None,
        weights: Array = None,
        *,
        addend: Array = None,
        out: Array = None,
        token_ids: Array = None,
    ) -> Array:
        """The block's output for `x`, (..., hidden), in an array of the same kind and dtype, or in `out`.

        `ids` and float32 `weights`, each (..., top_k), take the router's place. An id that names no expert adds
        nothing. `addend` joins the sum before it is rounded. A hash router needs `token_ids`, of shape (...), and other
        layers ignore them.
        """
        return self._native.run(x, ids, weights, addend, out, None if token_ids is None else token_ids[..., None])

    @property
    def kernels(self) -> str:
        """What the layer runs, for people to read."""
        return self._native.kernels()

    @property
    def nbytes(self) -> int:
        """The device memory of its weights."""
        return sum(value.nbytes for value in named_arrays(self._packed).values())

    def recipe(self) -> Recipe:
        """A copy of what it was made from, bit for bit."""
        return replace_arrays(self._packed, lambda _, value: value.unpack() if isinstance(value, Weights) else value)

    def to(self, device: Any) -> MoELayer:
        """The same layer on another device."""
        if open_device(device, self._threads).name == self.device:
            return self
        return MoELayer(self.recipe(), device, precision=self.precision, threads=self._threads)

    def __getstate__(self) -> dict[str, Any]:
        return {"recipe": self.recipe(), "device": self.device, "precision": self.precision, "threads": self._threads}

    def __setstate__(self, state: dict[str, Any]) -> None:
        MoELayer.__init__(self, **state)

    def _summary(self) -> str:
        experts = self._packed.experts
        types = "/".join(dict.fromkeys(part.type for part in (experts.gate, experts.up, experts.down) if part))
        return (
            f"experts={self.experts}, top_k={self.routing.top_k}, hidden={self.hidden}, width={self.width}, "
            f"type={types}, device={self.device}"
        )

    def __repr__(self) -> str:
        return f"MoELayer({self._summary()})"
