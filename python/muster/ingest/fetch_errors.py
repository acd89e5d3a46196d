"""Why an hf:// name could not be fetched. The message is for the user."""


class FetchError(Exception):
    pass


class RefusedError(FetchError):
    """Trying again cannot help."""


class UnreachableError(FetchError):
    """The Hub is down, slow or out of reach."""
