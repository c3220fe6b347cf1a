"""Chat completions, as vLLM, Ollama, llama.cpp, Gemini and OpenRouter serve them."""

import json
from collections import defaultdict
from typing import Any, Literal

from avo.memory.events import Called, Replied, Usage
from avo.models.model import Prompt, Turn, Unavailable
from avo.models.openai_api import OpenAiModel, function, tool_call

_STOPS: dict[str, Literal["done", "cut", "refused"]] = {"length": "cut", "content_filter": "refused"}
_TEXTS = ("content", "refusal", "reasoning_content", "reasoning")


class Chat(OpenAiModel):
    _LIMIT = "max_tokens"

    def _stream(self, prompt: Prompt) -> Replied:
        messages = [{"role": "system", "content": prompt.system}, *filter(None, map(_message, prompt.turns))]
        request: dict[str, Any] = {"messages": messages, "stream_options": {"include_usage": True}, **self._options}
        if prompt.tools:
            request["tools"] = [{"type": "function", "function": function(tool)} for tool in prompt.tools]
        if self._effort:
            request["reasoning_effort"] = self._effort
        answer = _Answer()
        with self._client.chat.completions.create(model=self._model, stream=True, **request) as stream:
            for chunk in stream:
                answer.add(chunk.to_dict(warnings=False))
        return answer.reply(self.name, request)


class _Answer:
    """The chunks of a stream, put together."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = defaultdict(str)
        self._calls: list[dict[str, Any]] = []
        self._finish = ""
        self._usage: dict[str, Any] = {}

    def add(self, chunk: dict[str, Any]) -> None:
        self._usage = chunk.get("usage") or self._usage
        for choice in chunk.get("choices") or []:
            self._finish, delta = choice.get("finish_reason") or self._finish, choice.get("delta") or {}
            for field in filter(delta.get, _TEXTS):
                self._texts[field] += delta[field]
            for part in delta.get("tool_calls") or []:
                self._add_to_call(part)

    def _add_to_call(self, part: dict[str, Any]) -> None:
        call = next((call for call in reversed(self._calls) if call["index"] == part.get("index")), None)
        if call is None or (part.get("id") or call["id"]) != call["id"]:  # some servers give every call index 0
            self._calls.append(call := {"index": part.get("index"), "id": part.get("id"), "name": "", "arguments": ""})
        piece = part.get("function") or {}
        call["name"] = piece.get("name") or call["name"]
        call["arguments"] += piece.get("arguments") or ""
        if "extra_content" in part:  # Gemini's signature of its thinking, which it wants back
            call["extra"] = {"extra_content": part["extra_content"]}

    def reply(self, model: str, request: dict[str, Any]) -> Replied:
        if self._finish in ("", "error", "abort"):
            raise Unavailable("the reply was cut off")
        calls = [tool_call(call["id"], call["name"], call["arguments"]) for call in self._calls]
        message: dict[str, Any] = {"role": "assistant", "content": "", **self._texts}
        if calls:
            message["tool_calls"] = [
                {"id": c.id, "type": "function", "function": {"name": c.tool, "arguments": json.dumps(c.arguments)}}
                | sent.get("extra", {})
                for c, sent in zip(calls, self._calls, strict=True)
            ]
        cached = (self._usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        usage = Usage(  # estimated, high, if the server counts nothing
            input=(self._usage.get("prompt_tokens") or len(json.dumps(request)) // 3) - cached,
            cache_read=cached,
            output=self._usage.get("completion_tokens") or len(json.dumps(message)) // 3,
        )
        stop = _STOPS.get("content_filter" if "refusal" in message else self._finish, "done")
        text = message.get("refusal") or message["content"]
        return Replied(model=model, text=text, calls=calls, blocks=[message], stop=stop, usage=usage)


def _message(turn: Turn) -> dict[str, Any]:
    if isinstance(turn, Replied):
        return turn.blocks[0] if turn.stop == "done" and (turn.text or turn.calls) else {}
    if isinstance(turn, Called):
        return {"role": "tool", "tool_call_id": turn.id, "content": "Error: " * turn.failed + turn.result}
    return {"role": "user", "content": turn.text}
