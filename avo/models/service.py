"""What all model services share: which failures pass, which do not, and how long to wait for a stream."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import httpx2

from avo.errors import AvoError
from avo.models.model import Unavailable, Unreadable
from avo.text import one_line

T = TypeVar("T")

TIMEOUT = httpx2.Timeout(600, connect=30)  # of silence: a local server can take minutes to read a prompt
_CONNECT_TRIES = 3
_NO_MONEY = re.compile(r"spend.?limit|usage limits|credit balance|insufficient_quota|billing_", re.IGNORECASE)


def failure(status: int, body: object, retry_after: str, key: str) -> Exception:
    """An error in mid-stream has status 200. `key` names the credentials."""
    detail = body.get("error", body) if isinstance(body, dict) else body
    text = f"{status}: {one_line(str(detail.get('message', detail) if isinstance(detail, dict) else detail), 400)}"
    fixes = {401: f"Check {key}.", 403: f"Check what {key} may use.", 404: "Check --model and --base-url."}
    if status == 402 or (status in (400, 403, 429) and _NO_MONEY.search(str(body))):
        return AvoError(f"The model's service refused the request ({text}). Add credit, or raise the spend limit.")
    if status in (200, 408, 409, 429) or status >= 500:
        return Unavailable(text, int(retry_after) if retry_after.isdecimal() else None)
    if status in (400, 413, 422):
        return Unreadable(text)
    return AvoError(f"The model's service refused the request ({text}). {fixes.get(status, '')}".strip())


@contextmanager
def translating(sdk: Any, key: str) -> Iterator[None]:
    """The errors of `anthropic` or `openai`, which name them alike, as ours."""
    try:
        yield
    except sdk.APIStatusError as error:
        raise failure(error.status_code, error.body, error.response.headers.get("retry-after", ""), key) from error
    except sdk.APIConnectionError as error:
        raise Unavailable(one_line(str(error.__cause__ or "") or str(error), 200)) from error


def temperature(wanted: float | None, allowed: bool) -> tuple[dict[str, float], str]:
    """What to add to a request, and what to add to the model's description."""
    if wanted is None:
        return {}, ""
    if allowed:
        return {"temperature": wanted}, f", temperature {wanted:g}"
    return {}, f"; it takes no temperature, so {wanted:g} is not sent"


@contextmanager
def reading_stream() -> Iterator[None]:
    """The SDKs let a broken connection or malformed data through as they come."""
    try:
        yield
    except httpx2.TransportError as error:
        raise Unavailable(f"the reply broke off: {one_line(str(error), 200) or type(error).__name__}") from error
    except (ValueError, RuntimeError, LookupError, TypeError, AttributeError, AssertionError) as error:
        raise Unavailable(f"the reply was garbled: {one_line(str(error), 200)}") from error


def first_contact(ask: Callable[[], T], address: object, resuming: bool) -> T | None:
    """A free question before any work. A run that resumes in an outage goes on to wait for its end."""
    for count in range(1, _CONNECT_TRIES + 1):
        try:
            return ask()
        except Unreadable:
            break
        except Unavailable as error:
            if resuming:
                break
            if count == _CONNECT_TRIES:
                raise AvoError(f"{address} does not answer ({error}). Check the network and --base-url.") from error
            time.sleep(count)
    return None
