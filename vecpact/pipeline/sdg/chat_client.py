"""A client for the chat completions of an OpenAI-compatible endpoint."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import override
from urllib.parse import unquote

import httpx2
import openai

from vecpact.contract.errors import UnavailableError, VecpactError
from vecpact.contract.json_types import JsonObject
from vecpact.serving.backends.openai_client import build_base_url, read_response_body, select_model_name
from vecpact.utils.http import CONNECT_TIMEOUT_SECONDS, call_model_with_retries, call_with_retries, parse_url
from vecpact.utils.settings import LLM_KEY_VARIABLE, get_request_timeout, read_api_key

_DEFAULT_MAX_COMPLETION_TOKENS = 1024
_PLACEHOLDER_KEY = "unused"  # openai requires a key, and reads OPENAI_API_KEY if it gets none
_INVALID_URL_MESSAGE = (
    "the URL of a language model must have the form http(s)://HOST/v1[#MODEL], with no password or query. "
    f"Put a key in {LLM_KEY_VARIABLE}."
)


class _IsolatedOpenAI(openai.OpenAI):
    """Sends no headers from the OPENAI_* environment variables, which are not meant for the user's endpoint."""

    @property
    @override
    def default_headers(self) -> dict[str, str | openai.Omit]:
        return {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": self.user_agent}


class ChatClient:
    """A thread-safe client for one model. It sends the key in VECPACT_LLM_KEY, if that variable is set.

    Args:
        url: The endpoint, as http(s)://HOST/v1. It must end in #MODEL if the endpoint serves several models.

    Attributes:
        base_url: The base URL of the API.

    Raises:
        InputError: If the URL or the key is invalid, or if the model is ambiguous.
    """

    def __init__(self, url: str) -> None:
        url_parts = parse_url(url, ("http", "https"), _INVALID_URL_MESSAGE)
        self.base_url = build_base_url(url_parts)

        api_key = read_api_key(LLM_KEY_VARIABLE)
        self._authorization: dict[str, str | openai.Omit] = {
            "Authorization": f"Bearer {api_key}" if api_key else openai.omit
        }
        self._client = _IsolatedOpenAI(
            api_key=_PLACEHOLDER_KEY,
            base_url=self.base_url,
            timeout=httpx2.Timeout(get_request_timeout(), connect=CONNECT_TIMEOUT_SECONDS),
            max_retries=0,  # utils.http retries
            http_client=httpx2.Client(),  # openai's default would follow a redirect with the user's documents
        )
        self._model_name = unquote(url_parts.fragment) or self._fetch_model_name()

    def create_completion(self, prompt: str, request_options: Mapping[str, object]) -> JsonObject | None:
        """Send one user message, and retry while the endpoint is temporarily unavailable.

        Args:
            prompt: The content of the message.
            request_options: Fields to add to the request's body. They override the default fields.

        Returns:
            The body of the response, or None if it is not JSON.

        Raises:
            InputError: If the endpoint rejects the content or the size of the request.
            VecpactError: For any other failure.
        """

        def post_completion() -> httpx2.Response:
            return self._client.chat.completions.with_raw_response.create(
                model=self._model_name,
                messages=[{"role": "user", "content": prompt}],
                max_completion_tokens=_DEFAULT_MAX_COMPLETION_TOKENS,
                extra_headers=self._authorization,
                extra_body=request_options,
            ).http_response

        body = call_model_with_retries(partial(self._send, post_completion))
        if body is not None and not isinstance(body, dict):
            raise VecpactError(f"the response of {self.base_url} is not a JSON object. Check the URL.")
        return body

    def _fetch_model_name(self) -> str:
        def get_models() -> httpx2.Response:
            return self._client.models.with_raw_response.list(extra_headers=self._authorization).http_response

        return select_model_name(call_with_retries(partial(self._send, get_models)), self.base_url)

    def _send(self, request: Callable[[], httpx2.Response]) -> object:
        """Return the body of a response, and convert openai's errors to vecpact's."""
        try:
            response = request()
        except openai.APIConnectionError as error:
            raise UnavailableError(
                f"{self.base_url} cannot be reached ({error.__cause__!r}). Check the server and the URL."
            ) from error
        except openai.APIStatusError as error:
            # This error is not chained, because its message contains the response's body, which may repeat the key.
            response = error.response
        return read_response_body(response, self.base_url, LLM_KEY_VARIABLE)
