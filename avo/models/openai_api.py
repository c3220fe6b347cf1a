"""Models behind the OpenAI SDK: what its two protocols share."""

import json
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
import openai

from avo.errors import AvoError, unknown
from avo.memory.events import Replied, Sitting, ToolCall
from avo.models import service
from avo.models.model import Prompt
from avo.models.prices import Tariff

_DEFAULT_WINDOW = 32_768
_REASONING = ("gpt-5", "gpt-6", "o3", "o4")


class OpenAiModel(ABC):
    _LIMIT: str
    """The protocol's name for the longest reply."""

    def __init__(self, sitting: Sitting, model: str, resuming: bool) -> None:
        self.name, self._model, self._effort = sitting.model, model, sitting.effort
        self._client = _client(sitting.base_url)
        self._tariff = Tariff(sitting, "openai", model)
        served = service.first_contact(self._served_window, self._client.base_url, resuming)
        window = served or self._tariff.window or sitting.context
        self.window: int | None = window or _DEFAULT_WINDOW
        guess = "" if window else f"; its window is taken to be {_DEFAULT_WINDOW:,} tokens, which --context changes"
        sampling, said = service.temperature(sitting.temperature, allowed=not self._reasons)
        self._options = sampling | ({self._LIMIT: sitting.max_output} if sitting.max_output else {})
        self.description = f"{self.name} at {self._client.base_url}{said}{guess}{self._tariff.caveat}"

    @property
    def _reasons(self) -> bool:
        """OpenAI's reasoning models refuse a temperature."""
        return self._model.startswith(_REASONING)

    def _served_window(self) -> int | None:
        """vLLM and OpenRouter give it in their lists of models."""
        with self._translating():
            try:
                with service.reading_stream():
                    served = {model.id: model.to_dict() for model in self._client.models.list(timeout=30).data or []}
            except (openai.NotFoundError, openai.PermissionDeniedError):  # no list, or a key that may not read it
                return None
        forms = (self._model, f"{self._model}:latest", f"models/{self._model}")
        entry: Any = next((served[form] for form in forms if form in served), None)
        if entry is None and len(served) > 1:  # a server of one model may answer to any name
            raise unknown("model", self._model, list(served)[:200], f"That is the list of {self._client.base_url}.")
        return entry and (entry.get("max_model_len") or entry.get("context_length"))  # type: ignore[no-any-return]

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            with service.translating(openai, "OPENAI_API_KEY"):
                yield
        except openai.APIError as error:
            raise failure_in_stream(error.code, error.message) from error

    def reply(self, prompt: Prompt) -> Replied:
        with self._translating(), service.reading_stream():
            reply = self._stream(prompt)
        reply.cost = self._tariff.cost(reply.usage)
        return reply

    @abstractmethod
    def _stream(self, prompt: Prompt) -> Replied: ...


def failure_in_stream(code: object, message: str) -> Exception:
    lasting = code in (400, "context_length_exceeded", "invalid_prompt", "insufficient_quota")
    return service.failure(400 if lasting else 200, {"message": message, "code": code}, "", "OPENAI_API_KEY")


def function(tool: dict[str, Any]) -> dict[str, Any]:
    return {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}


def tool_call(identity: str | None, name: str, arguments: str) -> ToolCall:
    """Arguments that are no JSON object get a name that no tool takes, and so come back as an error."""
    try:
        parsed = json.loads(arguments or "{}")
    except ValueError:
        parsed = None
    parsed = parsed if isinstance(parsed, dict) else {"invalid JSON": arguments}
    return ToolCall(id=identity or f"call_{uuid.uuid4().hex[:24]}", tool=name, arguments=parsed)


def _client(base_url: str | None) -> openai.OpenAI:
    key = os.environ.get("OPENAI_API_KEY")
    if not (key or base_url or os.environ.get("OPENAI_BASE_URL")):
        raise AvoError("There is no API key. Set OPENAI_API_KEY, or name a local server with --base-url.")
    try:
        return openai.OpenAI(api_key=key or "none", base_url=base_url, max_retries=0, timeout=service.TIMEOUT)
    except (openai.OpenAIError, httpx2.InvalidURL) as error:
        raise AvoError(f"The client for OpenAI cannot be set up: {error}") from error
