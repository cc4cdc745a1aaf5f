import pytest
import torch
import transformers

from vecpact.pipeline.sdg.llm import QuestionAnswer
from vecpact.pipeline.sdg.local_llm import LocalLanguageModel
from vecpact.pipeline.sdg.prompts import CONCEPTS_SCHEMA, CONCEPTS_TASK

from helpers import tiny_models


def test_batched_loss_equals_unbatched_loss_with_and_without_the_context(tmp_path):
    tokenizer = tiny_models.make_tokenizer("qwen3")
    tokenizer.chat_template = "[CLS] {{ messages[0].content }} [SEP]"
    tokenizer.save_pretrained(tmp_path)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), **tiny_models.FAMILIES["llama_bidirec"], initializer_range=0.1
    )
    reference_model = transformers.LlamaForCausalLM(config).eval()
    reference_model.save_pretrained(tmp_path)

    llm = LocalLanguageModel(str(tmp_path))
    llm._decoder.model.float()
    contexts = [tiny_models.make_text(30), "red fox"]
    replies = llm.generate(contexts, {0: CONCEPTS_TASK, 1: CONCEPTS_TASK}, CONCEPTS_SCHEMA)
    assert replies[1]["concepts"]

    question_ids = {0: [5, 6, 7, 8], 1: [7, 5]}
    answer_ids = {0: [9], 1: [6, 9]}
    for hide_context, visible_text in ((True, ""), (False, "red fox")):
        prompt_ids = tokenizer.encode(f"[CLS] {visible_text} Question:", add_special_tokens=False)
        input_ids = torch.tensor(prompt_ids + question_ids[1])
        logits = reference_model(input_ids[None]).logits[0]
        expected_loss = torch.nn.functional.cross_entropy(logits[-3:-1], input_ids[-2:]).item()

        with torch.inference_mode():
            losses = llm._compute_pair_losses(contexts, question_ids, answer_ids, hide_context=hide_context)
        assert losses[1].question == pytest.approx(expected_loss, abs=0.02)

    scores = llm.score_pairs(contexts, {1: QuestionAnswer("hi", "moon")})
    assert len(scores[1]) == 5
