"""From the Hub client's exceptions to refusals."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from billet.refusals import HubUnreachable, Refusal, RepoDenied, RepoNotFound

TRY_AGAIN = "Check the network and HF_ENDPOINT, then try again; a download resumes."
_LOG_IN = "set HF_TOKEN or run `hf auth login`"
_FAILURES = (
    httpx.HTTPError,
    httpx.InvalidURL,
    RuntimeError,  # from Xet
    *(KeyError, TypeError, ValueError),  # from an answer that the client cannot read
)


@contextmanager
def asking_hub(repo: str) -> Iterator[None]:
    """Turn whatever goes wrong with a request about `repo` into a refusal."""
    try:
        yield
    except (errors.LocalEntryNotFoundError, errors.FileMetadataError) as error:
        raise _refusal(repo, error.__cause__ or error) from error
    except _FAILURES as error:
        raise _refusal(repo, error) from error
    except OSError as error:
        if error.errno:  # from the disk; the client's own have no number
            raise
        raise _refusal(repo, error) from error


def gated(repo: str, sign: str, **figures: int) -> RepoDenied:
    return RepoDenied(
        f"{repo} is gated ({sign}).",
        f"Accept its terms at {constants.ENDPOINT}/{repo}, then {_LOG_IN}.",
        repo=repo,
        **figures,
    )


def _refusal(repo: str, error: BaseException) -> Refusal:
    if isinstance(error, errors.HfHubHTTPError):
        return _status_refusal(repo, error)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return HubUnreachable(
            f"HF_HUB_OFFLINE is set, and the cache does not hold that model of {repo}.",
            "Unset HF_HUB_OFFLINE, or give a local file after -m.",
            repo=repo,
        )
    return HubUnreachable(
        f"{constants.ENDPOINT} gave no usable answer about {repo}: "
        f"{str(error).rstrip('.') or type(error).__name__}.",
        TRY_AGAIN,
        repo=repo,
    )


def _status_refusal(repo: str, error: errors.HfHubHTTPError) -> Refusal:
    status, headers = error.response.status_code, error.response.headers
    figures = {"repo": repo, "http_status": status}
    if isinstance(error, errors.GatedRepoError):
        return gated(repo, f"HTTP {status}", http_status=status)
    # To a stranger the Hub answers 401 for private and absent repositories alike.
    hidden = status == HTTPStatus.UNAUTHORIZED and "credentials" not in (error.server_message or "")
    if hidden or status == HTTPStatus.NOT_FOUND:
        return RepoNotFound(
            f"{constants.ENDPOINT} does not have {repo}, or keeps it private (HTTP {status}).",
            f"Check the spelling. For a private repository, {_LOG_IN}.",
            **figures,
        )
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return RepoDenied(
            f"{constants.ENDPOINT} denies access to {repo} (HTTP {status}).",
            f"Use a valid token that may read it: {_LOG_IN}. A proxy or mirror may also deny it.",
            **figures,
        )
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        limit = parse_ratelimit_headers(headers)
        seconds = limit.reset_in_seconds if limit else None
        return HubUnreachable(
            f"{constants.ENDPOINT} is limiting the rate of requests (HTTP {status}).",
            f"Try again in {f'{seconds} s' if seconds else 'a few minutes'}. "
            f"A token raises the limit: {_LOG_IN}.",
            retry_seconds=seconds,
            **figures,
        )
    return HubUnreachable(
        f"{constants.ENDPOINT} answered HTTP {status} about {repo}.", TRY_AGAIN, **figures
    )
