"""The rest of a file on the Hub, appended to a stream by range requests.

The client's `http_get` refuses to start a file over 50 GB, which the Hub's CDN does not send in one
answer. It also empties the stream on any answer with status 200, a network's login page included.
"""

import re
import time
from collections import Counter
from http import HTTPStatus
from typing import BinaryIO

from huggingface_hub import constants
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    httpx,
    tqdm,
)

from billet.hub.errors import TRY_AGAIN
from billet.hub.revision import File, Revision
from billet.refusals import HubUnreachable

_TRIES = 6  # that end at the same byte
_PAUSE_SECONDS = 1
_CONTENT_RANGE = re.compile(r"bytes ([0-9]+)-[0-9]+/([0-9]+|\*)")


def append_rest(revision: Revision, file: File, stream: BinaryIO) -> None:
    """`stream` holds the start of `file`, and stands at its end. It never loses those bytes."""
    with tqdm(  # type: ignore[no-untyped-call]
        desc=file.name.rpartition("/")[2],
        total=file.nbytes,
        initial=stream.tell(),
        unit="B",
        unit_scale=True,
        disable=None,
    ) as bar:
        failures: Counter[int] = Counter()
        while stream.tell() < file.nbytes:
            try:
                _append_range(revision, file, stream, bar)
            except httpx.TransportError:
                failures[stream.tell()] += 1
                if failures[stream.tell()] == _TRIES:
                    raise
                time.sleep(_PAUSE_SECONDS)


def _append_range(revision: Revision, file: File, stream: BinaryIO, bar: tqdm) -> None:
    held = stream.tell()
    # 1 GB: far under the CDN's limit, and few enough requests for the Hub's limit on their rate.
    end = min(held + constants.MAX_HTTP_DOWNLOAD_SIZE // 50, file.nbytes)
    # Each range starts at the Hub, since the CDN's addresses expire. The client drops the token
    # when a redirect leaves the Hub.
    with http_stream_backoff(
        "GET",
        revision.url(file),
        headers=build_hf_headers()
        | {"Range": f"bytes={held}-{end - 1}", "Accept-Encoding": "identity"},
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        retry_on_exceptions=(),  # or it closes the connections of the other files too
    ) as response:
        hf_raise_for_status(response)
        offset = _first_offset(response, file)
        if offset is None or offset > held:
            raise _wrong_answer(revision, file, held)
        # A server that ignores ranges sends the start again, which is passed over.
        for chunk in response.iter_bytes():
            bar.update(stream.write(chunk[max(held - offset, 0) : file.nbytes - offset]))
            offset += len(chunk)
            if offset > file.nbytes:
                break
    in_part = response.status_code == HTTPStatus.PARTIAL_CONTENT and held < offset < file.nbytes
    if offset != file.nbytes and not in_part:
        stream.truncate(held)
        raise _wrong_answer(revision, file, held)


def _first_offset(response: httpx.Response, file: File) -> int | None:
    """Where in `file` the answer starts. None if its headers show it to be something else."""
    if response.status_code == HTTPStatus.PARTIAL_CONTENT:
        span = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        return int(span[1]) if span and span[2] in (str(file.nbytes), "*") else None
    fits = response.headers.get("Content-Length") in (None, str(file.nbytes))
    return 0 if fits or "Content-Encoding" in response.headers else None


def _wrong_answer(revision: Revision, file: File, held: int) -> HubUnreachable:
    return HubUnreachable(
        f"{constants.ENDPOINT} gave no usable answer about {revision.repo}: "
        f"what it sent is not {file.name} from byte {held:,} of {file.nbytes:,}.",
        TRY_AGAIN,
        repo=revision.repo,
    )
