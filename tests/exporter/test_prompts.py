"""Selection of prompts from the options, the checkpoint and the table of model families."""

import pytest

import vecpact
from vecpact.exporter.prompts import match_family, select_prompts

E5_MODEL = "intfloat/e5-small-v2"


def get_prompts(model_name, directory, query_override=None, declared_prompts=None):
    """Return the query prompt and the document prompt that an export would use."""
    selection = select_prompts(
        query_override=query_override,
        document_override=None,
        declared_prompts=declared_prompts or {},
        default_prompt_name=None,
        family_match=match_family(model_name, directory, "sha256:0"),
    )
    return selection.policy.query_prompt, selection.policy.document_prompt


def test_options_override_the_checkpoint_which_overrides_the_family(tmp_path):
    assert get_prompts(E5_MODEL, tmp_path, declared_prompts={"query": "", "document": ""}) == ("query: ", "passage: ")
    assert get_prompts(E5_MODEL, tmp_path, declared_prompts={"query": "q: ", "passage": "p: "}) == ("q: ", "p: ")
    assert get_prompts(E5_MODEL, tmp_path, query_override="") == ("", "passage: ")


def test_hub_id_selects_the_family(tmp_path):
    assert get_prompts("nomic-ai/modernbert-embed-base", tmp_path) == ("search_query: ", "search_document: ")
    assert get_prompts("BAAI/bge-large-zh-v1.5", tmp_path)[0].startswith("为这个句子")
    assert get_prompts("nvidia/llama-3.2-nv-embedqa-1b-v2", tmp_path) == ("query: ", "passage: ")
    assert get_prompts("someone/base5-small", tmp_path) == ("", "")


def test_family_prompt_with_a_placeholder_is_refused(tmp_path):
    with pytest.raises(vecpact.InputError, match=r"unfilled \{task\}"):
        get_prompts("Qwen/Qwen3-Embedding-0.6B", tmp_path)


def test_name_that_only_mentions_a_family_is_refused(tmp_path):
    with pytest.raises(vecpact.InputError, match="suggests the E5 family"):
        get_prompts("someone/minilm-vs-e5-base", tmp_path)


def test_prompts_with_unknown_names_are_refused(tmp_path):
    with pytest.raises(vecpact.InputError, match="not clear which"):
        get_prompts("x/y", tmp_path, declared_prompts={"classify": "c: ", "cluster": "k: "})


def test_base_model_in_the_model_card_selects_the_family(tmp_path):
    (tmp_path / "README.md").write_text("---\nbase_model: intfloat/multilingual-e5-base\n---\n")
    assert get_prompts("run-7", tmp_path) == ("query: ", "passage: ")
