"""Loading of a LoRA adapter as a complete checkpoint."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import safe_open
from sentence_transformers.sentence_transformer.modules import Transformer

from vecpact.contract.errors import InputError
from vecpact.serving.hub import ADAPTER_CONFIG_FILE, get_base_model, resolve_checkpoint


@contextmanager
def link_base_model(directory: Path) -> Iterator[Path]:
    """Yield a directory with the files of a complete checkpoint.

    For an adapter, that is a temporary directory of links to its base model's files, in which the adapter's own
    modules, prompts and tokenizer take precedence. For any other checkpoint, it is `directory` itself.
    """
    base_model = get_base_model(directory)
    if base_model is None:
        yield directory
        return

    files = {path.name: path for path in resolve_checkpoint(base_model).iterdir()}
    files.update((path.name, path) for path in directory.iterdir())
    with TemporaryDirectory() as linked_directory:
        for name, path in files.items():
            if not name.startswith("adapter_"):
                Path(linked_directory, name).symlink_to(path)
        yield Path(linked_directory)


def merge_adapter(transformer: Transformer, directory: Path) -> None:
    """Add the LoRA adapter in `directory` to the weights of its base model.

    Raises:
        InputError: If the adapter is not LoRA, or has weights that match no layer.
    """
    import peft

    adapter_type = json.loads((directory / ADAPTER_CONFIG_FILE).read_bytes()).get("peft_type")
    if adapter_type != "LORA":
        raise InputError(
            f"{directory} is a {adapter_type} adapter, and vecpact merges only LoRA. Merge it with peft first."
        )
    adapted_model = peft.PeftModel.from_pretrained(transformer.model, str(directory))

    # peft ignores weights whose names match no layer, which would export the base model under the tuned one's name.
    loaded_names = peft.get_peft_model_state_dict(adapted_model, save_embedding_layers=True).keys()
    with safe_open(directory / "adapter_model.safetensors", "pt") as saved:
        unused_names = set(saved.keys()) - loaded_names
    if unused_names:
        raise InputError(
            f"{directory} has weights that match no layer of its base model, such as {min(unused_names)}. Merge it "
            "with peft first."
        )
    transformer.model = adapted_model.merge_and_unload(safe_merge=True)
