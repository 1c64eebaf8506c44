"""Side passes: extra forward passes of the denoiser, which a processor runs in its step hooks."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffattn import compat
from diffattn.compat import uncompiled
from diffattn.core.generation.generation import Generation
from diffattn.core.generation.stack import Placement
from diffattn.core.intercept.hook import GenerationSlot
from diffattn.core.steps.thread_locks import lock_of
from diffattn.errors import ModelError
from diffattn.extend import Call, Edit, Evaluation, Pass
from diffattn.extend.evaluation import Editor, Kinds
from diffattn.extend.tensors import map_tensors
from diffattn.hooks import after_forward, keywords_of
from diffattn.protocols import Denoiser
from diffattn.timing import Stopwatch


class _StopPass(Exception):
    """Ends an extra forward pass early, after the last layer that its processor needs."""


@dataclass(frozen=True)
class PipelineEvaluation(Evaluation):
    """Implements the `Evaluation` that step hooks get, and runs their extra forward passes."""

    _generation: Generation
    _placement: Placement
    _slot: GenerationSlot

    @property
    def _model(self) -> Denoiser:
        return uncompiled(self.denoiser)  # other shapes and gradients would compile it anew

    @functools.cached_property
    def _hooks(self) -> list[compat.ModelHook]:
        return compat.model_hooks(self._model)

    @functools.cached_property
    def _offloading(self) -> str:
        return compat.offloading_of(self._model)

    def run(self, inputs: Pass, edits: Editor | None = None, joined_by: Kinds = ()) -> Tensor:
        if compat.is_cached(self._model, self._hooks):
            self._refuse(
                "a block cache would answer them with what it kept of other passes",
                "Call disable_cache() on the denoiser, or that of the cache's own library",
            )
        if getattr(self.pipe, "do_perturbed_attention_guidance", False):
            self._refuse(
                "perturbed-attention guidance would take some of their rows for its own",
                "Set pag_scale=0",
            )
        arguments = keywords_of(self._model, inputs.arguments) | {"return_dict": False}
        if torch.is_grad_enabled():
            arguments = map_tensors(lambda x: x.clone() if x.is_inference() else x, arguments)
        generation, stopwatch = self._generation, Stopwatch(inputs.latents.device)

        def editor(call: Call) -> Iterable[Edit]:
            self.log.layers[call.layer.name] = None
            return (edits(call) if edits else None) or ()

        side = generation.for_side_pass(self._placement, edits and editor, inputs.batch, joined_by)
        try:
            with self._slot.running(side):
                (output, *_) = self._model.forward(**arguments)  # not through our own hooks
        finally:
            stopwatch.stop()
            self.log.record(None, generation.step, "side pass", stopwatch)
        return generation.stack.family.prediction_sign * inputs.own(output)

    def watch(self, inputs: Pass, edits: Editor, joined_by: Kinds = ()) -> None:
        modules = set(self._model.modules())
        layers = [layer for layer in self.layers if layer.module in modules]
        if not layers:
            return

        def stop(*_: Any) -> None:
            if self._offloading != "group":  # which learns the layers' order from whole passes
                raise _StopPass
            torch.set_grad_enabled(False)

        with (
            torch.set_grad_enabled(torch.is_grad_enabled()),
            after_forward(layers[-1].module, stop),
            contextlib.suppress(_StopPass),
        ):
            self.run(inputs, edits, joined_by)

    @contextlib.contextmanager
    def gradients(self) -> Iterator[None]:
        self._require_true_gradients()
        # Frozen weights spare the activations that only their own gradients would need. They are
        # found by name, since offloading replaces them.
        with lock_of(self._model):
            trained = {name for name, each in self._model.named_parameters() if each.requires_grad}
            try:
                self._model.requires_grad_(False)
                with torch.enable_grad(), self._saving_copies():
                    yield
            finally:
                for name, weight in self._model.named_parameters():
                    weight.requires_grad_(name in trained)

    def _saving_copies(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which gradients work on weights that are moved or cast after use.

        Autograd keeps the weights as they were used. Where that would undo the saving of memory,
        it keeps them and the activations on the host.
        """
        on_host = (
            self._offloading in ("group", "sequential")
            or getattr(self._model, "quantization_method", None) == "gguf"
            or any("layerwise_casting" in hook.name for hook in self._hooks)
        )
        if not on_host and self._offloading == "none":
            return contextlib.nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(
            lambda x: (x.detach().to("cpu" if on_host else x.device), x.device),
            lambda saved: saved[0].to(saved[1]),
        )

    def _require_true_gradients(self) -> None:
        processors = [layer.module.processor for layer in self._generation.stack.layers]
        for backend in filter(None, map(compat.backend_of, processors)):
            if "sage" in backend:
                self._refuse(
                    f"the {backend!r} attention backend has no backward pass",
                    'Call set_attention_backend("native") on the denoiser',
                )
        if any(map(compat.parallel_config, processors)):
            self._refuse(
                "context parallelism would give them wrong gradients", "Run it on one device"
            )
        if any(weight.is_inference() for weight in self._model.parameters()):
            self._refuse(
                "weights that were made in inference mode allow no gradients",
                "Load the model outside torch.inference_mode()",
            )
        if getattr(self._model, "is_gradient_checkpointing", False):
            self._refuse(
                "gradient checkpointing would repeat them without their edits",
                "Call disable_gradient_checkpointing() on the denoiser",
            )
        if self._offloading == "group" and getattr(self._model, "is_loaded_in_4bit", False):
            self._refuse(
                "group offloading takes 4-bit weights away before their gradients are computed",
                "Use enable_model_cpu_offload()",
            )

    def _refuse(self, cause: str, remedy: str) -> None:
        raise ModelError(f"{self._placement.name} runs passes of its own, and {cause}. {remedy}.")
