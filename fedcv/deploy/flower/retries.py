"""Which failed requests a site makes again."""

from collections.abc import Callable
from functools import partial

import httpx
from flwr.supercore.retry import RetryInvoker, exponential

PASSING = (429, 500, 502, 503, 504)
"""The statuses of a server or proxy that is busy or broken for a moment. Flower's client retries the last three."""

_NEVER_READ = (429, 503)
_BROKEN = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError)
_ONCE_ONLY = ("/pull-messages", "/push-messages", "/activate-node")
"""The server acts on these once. If one may have reached it, the site connects anew, and is sent the request again."""

_TRIES, _FIRST_WAIT, _LONGEST_WAIT = 10, 0.05, 5


def retrying(connected: Callable[[], bool]) -> RetryInvoker:
    """Exponential back-off with jitter. A site that is not ``connected`` waits for the server in a loop of its own."""

    def hopeless(error: Exception) -> bool:
        assert isinstance(error, httpx.HTTPError)
        once_only = error.request.url.path.endswith(_ONCE_ONLY)
        if isinstance(error, httpx.HTTPStatusError):
            return error.response.status_code not in (_NEVER_READ if once_only else PASSING)
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            return not connected() or "SSL" in str(error)
        return once_only or not connected()

    waits = partial(exponential, _FIRST_WAIT, max_delay=_LONGEST_WAIT)
    return RetryInvoker(waits, (*_BROKEN, httpx.HTTPStatusError), _TRIES, None, should_giveup=hopeless)
