import json
import random

import pytest

import vecpact
from vecpact.pipeline.dataset import normalize_text, read_beir
from vecpact.utils import http

from helpers import tiny_models
from helpers.chat_server import RawChoice, make_valid_reply, run_chat_server
from helpers.fake_embedder import FakeEmbedder, make_sentence

FAKE_EMBEDDER = FakeEmbedder("a", max_tokens=64)


def read_questions(directory):
    return [json.loads(line) for line in (directory / "questions.jsonl").read_text().splitlines()]


def write_corpus(path, texts):
    path.write_text("".join(json.dumps({"id": str(number), "text": text}) + "\n" for number, text in enumerate(texts)))
    return path


def format_reply(question):
    return json.dumps({"question": question, "answer": "yes"})


def test_questions_have_hops_complexity_and_scores_and_are_proportional_to_text_length(documents_directory, tmp_path):
    bodies = []
    with run_chat_server(bodies=bodies) as url:
        result = vecpact.sdg(documents_directory, FAKE_EMBEDDER, tmp_path / "out", llm=url, tokens_per_question=17)

    questions = read_questions(tmp_path / "out")
    dataset = read_beir(tmp_path / "out")
    assert {len(question["hops"]) for question in questions} == {1, 2, 3}
    assert {question["complexity"] for question in questions} == {2, 3, 4, 5}
    assert {question["kind"] for question in questions} == {"contextual", "structural", "multi-hop"}
    for question in questions:
        assert list(dataset.splits["train"][question["id"]]) == [hop["segment"] for hop in question["hops"]]
        assert all(hop["summary"] for hop in question["hops"])
        assert len(question["scores"]) == 5

    token_count = sum(len(passage.text.split()) for passage in dataset.passages.values())
    assert result.questions + sum(result.dropped.values()) == pytest.approx(token_count / 17, rel=0.1)
    assert result.left_out == {"repeated passages": 11}
    assert result.tokens["prompt"] == 10 * len(bodies)
    assert all(body["response_format"]["json_schema"]["strict"] for body in bodies)
    assert all(body["model"] == "theirs" for body in bodies)


def test_unusable_questions_are_dropped_and_counted_by_reason(tmp_path):
    replies = [
        "Sure! Here it is: " + format_reply("what follows a preamble?"),
        f"```json\n{format_reply('what stands in fences?')}\n```",
        "I'm sorry, but I can't help with that.",
        RawChoice({"message": {"content": None, "refusal": "No."}}),
        format_reply("I cannot write that question"),
        format_reply("what follows a preamble?"),
        RawChoice({"message": {"content": '{"question": "what is cut'}, "finish_reason": "length"}),
        json.dumps({"question": ["a list?"], "answer": "yes"}),
        '{"question": "half of \\ud83d?", "answer": "yes"}',
        format_reply("What does the text say?"),
        format_reply("什么是向量检索?"),
        format_reply("is this one poor?"),
    ]

    def make_reply(prompt):
        if "Write one question" in prompt:
            first_word = prompt.split()[1]  # make_sentence puts the document's number between a letter and "x"
            return replies[int(first_word[1:].partition("x")[0])]
        if "poor" in prompt:
            return make_valid_reply(prompt) | {"overall": 6}
        return make_valid_reply(prompt)

    corpus_path = write_corpus(tmp_path / "a.jsonl", [make_sentence(number, 20) for number in range(len(replies))])
    with run_chat_server(make_reply) as url:
        result = vecpact.sdg(corpus_path, FAKE_EMBEDDER, tmp_path / "out", llm=url)

    kept_questions = sorted(read_beir(tmp_path / "out").queries.values())
    assert kept_questions == ["what follows a preamble?", "what stands in fences?"]
    assert result.dropped == {
        "refused": 3,
        "duplicate": 1,
        "cut off": 1,
        "not in the form asked for": 2,
        "points at the text": 1,
        "in another script": 1,
        "judged too low": 1,
    }


def test_rerun_resumes_after_a_failure_and_rejects_changed_documents(documents_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(http, "MIN_ATTEMPTS", 2)
    monkeypatch.setattr(http, "MODEL_RETRY_SECONDS", 0)
    is_failing = False
    bodies = []

    def make_reply(prompt):
        return 503 if is_failing and "Segment 3" in prompt else make_valid_reply(prompt)

    with run_chat_server(make_reply, bodies) as url:
        expected = vecpact.sdg(documents_directory, FAKE_EMBEDDER, tmp_path / "uninterrupted", llm=url)

        is_failing = True
        with pytest.raises(vecpact.VecpactError, match="503"):
            vecpact.sdg(documents_directory, FAKE_EMBEDDER, tmp_path / "out", llm=url)

        is_failing = False
        bodies.clear()
        assert vecpact.sdg(documents_directory, FAKE_EMBEDDER, tmp_path / "out", llm=url) == expected
        assert bodies
        assert all("Segment 3" in body["messages"][0]["content"] for body in bodies)
        assert read_questions(tmp_path / "out") == read_questions(tmp_path / "uninterrupted")

        (documents_directory / "0.md").write_text(tiny_models.make_text(40))
        with pytest.raises(vecpact.InputError, match=r"other inputs \(documents\)"):
            vecpact.sdg(documents_directory, FAKE_EMBEDDER, tmp_path / "out", llm=url)


@pytest.mark.parametrize("prefix", ["", "x"])
@pytest.mark.parametrize("letters", [tiny_models.CHINESE, tiny_models.THAI], ids=["Chinese", "Thai"])
def test_text_without_spaces_gets_a_question_for_each_passage(embedder, tmp_path, letters, prefix):
    text = prefix + "".join(random.Random(0).choices(letters, k=20_000))
    corpus_path = write_corpus(tmp_path / "a.jsonl", [text, text])

    with run_chat_server() as url:
        result = vecpact.sdg(corpus_path, embedder, tmp_path / "out", llm=url, max_hops=1)

    passages = [passage.text for passage in read_beir(tmp_path / "out").passages.values()]
    assert normalize_text("".join(passages)) == normalize_text(text)  # complete, and without the second copy
    assert not embedder.embed(passages).truncated
    assert result.dropped.keys() <= {"duplicate"}
    assert result.questions + sum(result.dropped.values()) >= len(passages) - 1 > 30


def test_passage_that_the_endpoint_rejects_is_counted_and_skipped(tmp_path):
    texts = [f"{tiny_models.make_text(40, start)} marker{start}" for start in range(6)]
    corpus_path = write_corpus(tmp_path / "a.jsonl", texts)

    def reject_first_passage(prompt):
        return 400 if "marker0" in prompt else make_valid_reply(prompt)

    with run_chat_server(reject_first_passage) as url:
        result = vecpact.sdg(corpus_path, FAKE_EMBEDDER, tmp_path / "out", llm=url, tokens_per_question=20)
    assert result.questions > 0
    assert result.dropped["rejected by the endpoint"] > 0

    with run_chat_server(lambda prompt: 400) as url, pytest.raises(vecpact.InputError, match="answered 400"):
        vecpact.sdg(corpus_path, FAKE_EMBEDDER, tmp_path / "other", llm=url, tokens_per_question=20)


def test_zero_hops_are_refused(embedder, tmp_path):
    with pytest.raises(vecpact.InputError, match="`max_hops` is 0"):
        vecpact.sdg(tmp_path / "documents", embedder, tmp_path / "questions", max_hops=0)
