"""What the client raises. The messages are the command line's."""

from .results import JobStatus


class Error(Exception):
    """A call has failed."""


class InvalidError(Error, ValueError):
    """A job or an argument is bad. The command line ends with status 2 for these."""


class NotFoundError(Error, LookupError):
    """There is no such job."""


class UnavailableError(Error, ConnectionError):
    """The coordinator has not answered, or could not serve, for as long as the client waits."""


class WaitTimeoutError(Error, TimeoutError):
    """The `timeout` has passed. The job goes on."""


class JobError(Error):
    """The job has come to rest, and has not completed."""

    def __init__(self, status: JobStatus) -> None:
        super().__init__(status)
        self.status = status

    def __str__(self) -> str:
        job = self.status
        steps = f"{job['step']}/{job['total_steps']}" if job["total_steps"] else job["step"]
        reason = job["reason"] and f": {job['reason']}"
        return f"{job['name']} ({job['id']}) is {job['state']} at step {steps}{reason}"
