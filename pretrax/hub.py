"""Files from the Hugging Face hub. Every name may be given as NAME@REVISION."""

import errno
from collections.abc import Sequence
from pathlib import Path

from pretrax.errors import PretraxError

LONGEST_WAIT_SECONDS = 86_400


def limit_timeouts() -> None:
    """Mirrors' set-ups ask for waits of decades, and the HTTP client fails past 24 days."""
    from huggingface_hub import constants

    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), LONGEST_WAIT_SECONDS))


def split_revision(name: str) -> tuple[str, str | None]:
    """Split NAME@REVISION into the repository and the branch, tag or commit, if there is one."""
    repository, _, revision = name.partition("@")
    return repository, revision or None


def get_commit(snapshot_directory: Path) -> str:
    """Return the commit hash of a directory that `download` returned."""
    return snapshot_directory.name


def download(name: str, patterns: Sequence[str], otherwise: str) -> Path:
    """Download the files of `name` that match `patterns`, and return their snapshot directory.

    `otherwise` says what else `name` might have been, for the error about an unknown repository.
    """
    # With no route to the hub this fails at once, where `hf_hub_download` tries for half a minute.
    from huggingface_hub import snapshot_download

    limit_timeouts()
    repository, revision = split_revision(name)
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the client's own errors, or those of its HTTP library
        raise PretraxError(_describe_failure(error, name, otherwise)) from error


def _describe_failure(error: Exception, name: str, otherwise: str) -> str:
    """Return the cause and the remedy of a failed download of `name`."""
    from huggingface_hub import constants, errors

    repository, revision = split_revision(name)
    if isinstance(error, errors.GatedRepoError):  # a subclass of RepositoryNotFoundError
        return (
            f"{repository} is a gated repository, and you have no access to it. Request access on "
            "its hub page, then log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            f"{repository} has no revision {revision or 'main'!r}. "
            "Name one of its branches, tags or commits."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{name} is not {otherwise}, and the hub has no public repository of that name. Check "
            "the name. For a private repository, log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"There is no space for {name} in {constants.HF_HUB_CACHE}. "
            "Free some, or set HF_HOME to a directory on another disk."
        )
    # When a request fails, the client tries its cache, and reports that miss with the first cause.
    cause = error.__cause__ or error
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return (
            f"{name} is not {otherwise}, nor in the hub cache, and HF_HUB_OFFLINE forbids a "
            "download. Unset it, or name a local copy."
        )
    reason = (str(cause) or type(cause).__name__).splitlines()[0].rstrip(".")
    if isinstance(cause, errors.HfHubHTTPError):
        return (
            f"{name} is not {otherwise}, and the hub refused the request for it: {reason}. "
            "Check the name and HF_TOKEN, try again later, or name a local copy."
        )
    return (
        f"{name} is not {otherwise}, and the hub could not be reached: {reason}. "
        "Check the network, or name a local copy."
    )
