"""Architectures that transformers does not have. Importing this module registers them."""

import transformers


class BidirectionalLlamaConfig(transformers.LlamaConfig):
    """The config of NVIDIA's Llama without the causal mask."""

    model_type = "llama_bidirec"
    is_causal: bool = False


class BidirectionalLlama(transformers.LlamaModel):
    """NVIDIA's Llama without the causal mask. With this class, its checkpoints need none of their own code."""

    config: BidirectionalLlamaConfig


transformers.AutoConfig.register("llama_bidirec", BidirectionalLlamaConfig, exist_ok=True)
transformers.AutoModel.register(BidirectionalLlamaConfig, BidirectionalLlama, exist_ok=True)
