"""A mock chat endpoint whose questions are random words from the context."""

import json
import random
import re
from dataclasses import dataclass

from helpers import servers

_OUTPUT_FIELD = re.compile(r'^- "(\w+)"', re.MULTILINE)


@dataclass
class RawChoice:
    """A reply that specifies all fields of the response's choice."""

    fields: dict


def make_valid_reply(prompt):
    """Return a reply that passes all checks to a prompt for scores, concepts or a question."""
    if '"overall"' in prompt:
        return dict.fromkeys(_OUTPUT_FIELD.findall(prompt), 9)

    context, _, task = prompt.rpartition("\n\nWrite one question")
    if not context:
        return {"concepts": prompt.split()[1:4]}

    words = re.findall(r"[^\W\d]{1,6}", re.sub(r"Text:|Segment \d:", "", context))
    question = " ".join(random.Random(prompt).choices(words, k=6)) + "?"
    return dict.fromkeys(_OUTPUT_FIELD.findall(task), "so it says") | {"question": question}


def run_chat_server(answer=make_valid_reply, bodies=None):
    """Return a context manager that yields the endpoint's URL.

    `answer(prompt)` returns a JSON object, the message's text, a RawChoice, or an HTTP status. The body of each request
    is appended to the list `bodies`.
    """

    def create_response(body):
        if bodies is not None:
            bodies.append(body)

        reply = answer(body["messages"][0]["content"])
        if isinstance(reply, int):
            return reply
        if isinstance(reply, RawChoice):
            choice = reply.fields
        else:
            choice = {"message": {"content": reply if isinstance(reply, str) else json.dumps(reply)}}
        return {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 1}}

    return servers.run_mock_server(create_response)
