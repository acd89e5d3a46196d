"""Muster trains language models on a cluster, and keeps them training when machines fail.

`Client` submits and follows jobs. `State`, `report` and `TrainerCallback` are for a job's own script.
"""

import importlib
import pkgutil

# protoc puts a user's own gRPC client in muster/v1, which this package must not hide.
__path__ = pkgutil.extend_path(__path__, __name__)

# Each is imported when it is first used, so that the client needs no PyTorch and the programs start quickly.
_HOMES = {
    "Client": "client.client",
    "Job": "client.job",
    "Error": "client.errors",
    "InvalidError": "client.errors",
    "JobError": "client.errors",
    "NotFoundError": "client.errors",
    "UnavailableError": "client.errors",
    "WaitTimeoutError": "client.errors",
    "State": "state.state",
    "report": "reports",
    "TrainerCallback": "trainer_callback",
}

# As typing's, whose import takes longer than all the rest.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from .client.client import Client as Client
    from .client.errors import Error as Error
    from .client.errors import InvalidError as InvalidError
    from .client.errors import JobError as JobError
    from .client.errors import NotFoundError as NotFoundError
    from .client.errors import UnavailableError as UnavailableError
    from .client.errors import WaitTimeoutError as WaitTimeoutError
    from .client.job import Job as Job
    from .reports import report as report
    from .state.state import State as State
    from .trainer_callback import TrainerCallback as TrainerCallback
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'muster' has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return list(_HOMES)
