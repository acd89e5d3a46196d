"""Reports the steps and evaluations of transformers' Trainer."""

import numbers
import re
from typing import Any

import transformers

from .reports import report

RENAMED = {"learning_rate": "lr"}
# The summary of a whole run, and what Muster measures itself.
LEFT_OUT = re.compile(r"train_.*|total_flos|step|.*_runtime|.*_per_second")


class TrainerCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """`Trainer(..., callbacks=[muster.TrainerCallback()])`. A step is charted if the Trainer logs it."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        report(state.global_step, total_steps=state.max_steps)

    # A long evaluation, or a step of many parts, is no hang.
    on_train_begin = on_substep_end = on_prediction_step = on_step_end

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        values = {
            RENAMED.get(name) or re.sub(r"[^\w./-]", "_", name, flags=re.ASCII): value
            for name, value in (logs or {}).items()
            if isinstance(value, numbers.Real) and not LEFT_OUT.fullmatch(name)
        }
        report(state.global_step, **values)
