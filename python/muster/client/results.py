"""The dicts that the client returns, with the keys of `--json`. proto/muster/v1/client.proto describes each key.

A number that is not finite is None.
"""

from typing import Any, Literal, TypedDict

Json = dict[str, Any]
# A step's row. A `command` job adds keys of its own.
Metrics = dict[str, Any]
JobState = Literal["PENDING", "STARTING", "RUNNING", "RECOVERING", "PAUSED", "COMPLETED", "FAILED", "CANCELLED"]


class Incident(TypedDict):
    cause: str
    rank: int
    node: str
    steps_lost: int
    recovery_ms: float
    restored_from: str
    detail: str
    log_tail: list[str]
    time: float
    generation: int
    step: int
    phases: dict[str, float]


class _LaterInJobStatus(TypedDict, total=False):
    parallel: Json
    time_split: dict[str, float]
    profile: Json
    eval_loss: float | None


class JobStatus(_LaterInJobStatus):
    id: str
    name: str
    state: JobState
    reason: str
    step: int
    total_steps: int
    loss: float | None
    loss_scale: float
    grad_norm: float | None
    generation: int
    last_checkpoint_step: int
    weights_digest: str
    ranks: list[Json]
    incidents: list[Incident]
    warnings: list[str]
    output_dir: str
    step_seconds: float
    tokens_per_second: float
    skipped_steps: int
    empty_steps: int
    last_snapshot_step: int
    snapshot_bytes: int
    submit_time: float
    end_time: float
    protection_cost: float
    owner: str
    priority: int
    exit_status: int
    goodput: float
    remaining_seconds: float
    model_flops_per_second: float
    last_good_checkpoint: str
    eval_step: int
    spikes: list[Json]


class Event(TypedDict):
    id: int
    time: float
    severity: Literal["info", "warning", "error"]
    message: str


class LogLine(TypedDict):
    rank: int
    time: float
    text: str


class _Evaluated(TypedDict, total=False):
    eval_loss: float | None


class Checkpoint(_Evaluated):
    step: int
    generation: int
    path: str
    bytes: int
    time: float
    milestone: bool
    last_good: bool
    best: bool
    verified: bool


class Compared(TypedDict):
    id: str
    name: str
    state: JobState
    step: int
    output_dir: str
    by: str
    value: float | None
    keys: Json
