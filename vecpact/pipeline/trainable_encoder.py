"""The model under training: the forward pass, and the backward pass of a loss on its vectors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import PreTrainedModel

from vecpact.contract.probes import ROLES, Role
from vecpact.pipeline.base_model import require_trainable_bundle
from vecpact.pipeline.dataset import Passage
from vecpact.pipeline.training_config import TrainingConfig
from vecpact.serving.batching import BatchLimits, batch_by_tokens
from vecpact.serving.embedder import Embedder
from vecpact.serving.modeling.checkpoint import get_base_transformer, load_source_model, supports_bfloat16
from vecpact.serving.modeling.encoder import TextEncoder
from vecpact.serving.modeling.log_suppression import suppress_library_logs

if TYPE_CHECKING:
    from peft import PeftMixedModel, PeftModel

# The maximum of tokens * hidden size * layers whose activations are kept for the backward pass on a CPU.
MAX_ACTIVATIONS = 2**26
_GPU_ACTIVATIONS_FACTOR = 4
_GPU_MICRO_BATCH_TOKENS = 16384
_MICRO_BATCH_TOKENS_PER_THREAD = 512


@dataclass(frozen=True, slots=True)
class EncoderInput:
    """A tokenized query or passage.

    Attributes:
        token_ids: The tokens of the prompt, the title and the text, with the special tokens.
        role: Whether it is a query or a document.
    """

    token_ids: list[int]
    role: Role


class TrainableEncoder:
    """The source checkpoint of an embedder, loaded for training.

    A batch is sorted by length and split into packed micro-batches, so no padding passes through the layers.
    Dropout is disabled.

    Args:
        base: The embedder whose checkpoint, tokenizer, prompts and dimension are used.
        config: The adapter's rank, the seed and the precision.
        accelerator: The device, and the processes that share each batch.

    Attributes:
        parameters: The trainable parameters, by name.
        base_parameter_count: The size of the transformer without an adapter.
    """

    def __init__(self, base: Embedder, config: TrainingConfig, accelerator: Accelerator) -> None:
        self._preprocessor = base.preprocessor
        self._dimension = base.contract.dimension
        self._accelerator = accelerator
        self._device = accelerator.device

        self._model = load_source_model(require_trainable_bundle(base))
        transformer = get_base_transformer(self._model)
        self.base_parameter_count = sum(parameter.numel() for parameter in transformer.parameters())
        self._encoder = TextEncoder(self._model, base.preprocessor.processor.pooling, self._dimension)
        self._adapter = _add_lora_adapter(transformer, config) if config.lora else None

        if config.precision == "bfloat16" or (config.precision == "auto" and supports_bfloat16(self._device.type)):
            self._encoder.compute_dtype = torch.bfloat16
        self._encoder.to(self._device)
        self.parameters = {
            name: parameter for name, parameter in self._encoder.named_parameters() if parameter.requires_grad
        }

        if self._device.type == "cuda":
            max_activations = MAX_ACTIVATIONS * _GPU_ACTIVATIONS_FACTOR
            micro_batch_tokens = _GPU_MICRO_BATCH_TOKENS
        else:
            max_activations = MAX_ACTIVATIONS
            micro_batch_tokens = _MICRO_BATCH_TOKENS_PER_THREAD * torch.get_num_threads()
        text_config = transformer.config.get_text_config()
        self._max_tokens_in_memory = max_activations // (text_config.hidden_size * text_config.num_hidden_layers)
        self._max_micro_batch_tokens = min(self._max_tokens_in_memory, micro_batch_tokens)

    def tokenize(self, passages: Sequence[Passage], role: Role) -> list[EncoderInput]:
        """Tokenize with the preprocessor that serving uses. Titles are included only in the role "document"."""
        texts = [passage.text for passage in passages]
        titles = [passage.title for passage in passages] if role == "document" else None
        return [EncoderInput(text.token_ids, role) for text in self._preprocessor.tokenize(texts, role, titles)]

    @torch.no_grad()
    def embed(self, inputs: Sequence[EncoderInput]) -> Tensor:
        """Return one vector for each input, without gradients."""
        micro_batches = self._split_micro_batches(inputs)
        outputs = [self._forward(inputs, indices) for indices in micro_batches]
        return self._gather_vectors(len(inputs), micro_batches, outputs)

    def backward(self, inputs: Sequence[EncoderInput], compute_loss: Callable[[Tensor], Tensor]) -> float:
        """Accumulate the gradients of a loss in `parameters`.

        Each process encodes a part of the inputs and computes the loss on all vectors, so the number of processes
        does not change the result. If the activations would exceed the memory limit, the gradients of the vectors
        are cached, and each micro-batch is encoded a second time for its backward pass.

        Args:
            inputs: The queries and passages of one step.
            compute_loss: Maps the vectors of all inputs to the loss.

        Returns:
            The value of the loss.
        """
        micro_batches = self._split_micro_batches(inputs)
        token_count = 0
        for indices in micro_batches:
            token_count += sum(len(inputs[index].token_ids) for index in indices)
        keeps_activations = token_count <= self._max_tokens_in_memory

        with torch.set_grad_enabled(keeps_activations):
            outputs = [self._forward(inputs, indices) for indices in micro_batches]
        vectors = self._gather_vectors(len(inputs), micro_batches, outputs).requires_grad_()
        loss = compute_loss(vectors)
        (vector_gradients,) = torch.autograd.grad(loss, vectors)

        if keeps_activations:
            torch.autograd.backward(outputs, [vector_gradients[indices] for indices in micro_batches])
        else:
            for indices in micro_batches:
                torch.autograd.backward(self._forward(inputs, indices), vector_gradients[indices])

        if self._accelerator.num_processes > 1:
            self._sum_gradients_across_processes()
        return loss.item()

    def get_weights(self) -> dict[str, Tensor]:
        """Return the values of the trainable parameters, by name."""
        return {name: parameter.detach() for name, parameter in self.parameters.items()}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Set the trainable parameters to the output of `get_weights`."""
        for name, parameter in self.parameters.items():
            parameter.data.copy_(weights[name])

    def save(self, directory: Path) -> None:
        """Save a sentence-transformers checkpoint, with any adapter merged and the prompts and limits of training."""
        if self._adapter is not None:
            self._adapter.merge_and_unload()

        model = self._model
        model.prompts = {role: self._preprocessor.get_prompt(role) for role in ROLES}
        model.default_prompt_name = None
        model.similarity_fn_name = "cosine"  # training normalizes the vectors, whatever the base model used
        model.max_seq_length = self._preprocessor.max_tokens
        model.truncate_dim = None  # so that get_embedding_dimension returns the full dimension
        if model.get_embedding_dimension() != self._dimension:
            model.truncate_dim = self._dimension

        with suppress_library_logs():
            model.save(str(directory), create_model_card=False)

    def _split_micro_batches(self, inputs: Sequence[EncoderInput]) -> list[list[int]]:
        """Return the indices in `inputs` of each micro-batch of this process."""
        lengths = [len(text.token_ids) for text in inputs]
        indices_by_length = sorted(range(len(inputs)), key=lambda index: lengths[index])
        local_indices = indices_by_length[self._accelerator.process_index :: self._accelerator.num_processes]

        limits = BatchLimits(self._max_micro_batch_tokens, max_batch_size=len(inputs))
        batches = batch_by_tokens([lengths[index] for index in local_indices], limits)
        return [[local_indices[position] for position in batch] for batch in batches]

    def _forward(self, inputs: Sequence[EncoderInput], indices: list[int]) -> Tensor:
        token_ids = [inputs[index].token_ids for index in indices]
        roles = [inputs[index].role for index in indices]
        return self._encoder.encode_batch(self._preprocessor.build_batch(token_ids, roles), self._device)

    def _gather_vectors(self, input_count: int, micro_batches: list[list[int]], outputs: list[Tensor]) -> Tensor:
        """Return the detached vectors of all processes, in the order of the inputs."""
        local_vectors = torch.zeros(input_count, self._dimension, device=self._device)
        for indices, output in zip(micro_batches, outputs, strict=True):
            local_vectors[indices] = output.detach()
        vectors: Tensor = self._accelerator.reduce(local_vectors, "sum")
        return vectors

    def _sum_gradients_across_processes(self) -> None:
        for parameter in self.parameters.values():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self._accelerator.reduce(gradient, "sum")


def _add_lora_adapter(transformer: PreTrainedModel, config: TrainingConfig) -> PeftModel | PeftMixedModel:
    """Freeze the transformer, and add an adapter to its linear layers in place."""
    import peft

    torch.manual_seed(config.seed)
    lora_config = peft.LoraConfig(r=config.lora, lora_alpha=2 * config.lora, target_modules="all-linear")
    return peft.get_peft_model(transformer, lora_config).eval()
