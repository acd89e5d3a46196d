"""Fine-tunes with TRL, alone or under torchrun, and notes each event in FOLDER/events.jsonl."""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from .peer_rank import join_ranks


def note(folder: Path, event: str, **facts: object) -> None:
    line = {"event": event, "time": time.time(), "rank": int(os.environ.get("RANK", 0)), "pid": os.getpid(), **facts}
    with (folder / "events.jsonl").open("a") as file:
        file.write(json.dumps(line) + "\n")


class Notes(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        note(self.folder, "ready")

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs and state.is_world_process_zero:
            note(self.folder, "step", step=state.global_step, loss=logs["loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", help="a folder")
    parser.add_argument("rows", type=Path, help="JSONL, with a prompt and either a completion or two answers")
    parser.add_argument("settings", type=json.loads, help="of the trainer's configuration")
    parser.add_argument("--lora", action="store_true")
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        join_ranks()
        # Trainer resumes on the device "cpu:0", which torch.load does not know.
        torch.serialization.register_package(
            11, lambda _: None, lambda storage, place: storage if place.startswith("cpu") else None
        )
    rows = [json.loads(line) for line in arguments.rows.read_text().splitlines()]
    trainer, config = (trl.DPOTrainer, trl.DPOConfig) if "chosen" in rows[0] else (trl.SFTTrainer, trl.SFTConfig)
    settings = {
        "output_dir": str(arguments.folder / "output"),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "max_length": None,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
    }
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    # A kill may have left a later one unfinished.
    whole = sorted(arguments.folder.glob("output/checkpoint-*/trainer_state.json"), key=os.path.getmtime)
    trainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32),
        args=config(**(settings | arguments.settings)),
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=adapter if arguments.lora else None,
        callbacks=[Notes(arguments.folder)],
    ).train(resume_from_checkpoint=str(whole[-1].parent) if whole else None)


if __name__ == "__main__":
    main()
