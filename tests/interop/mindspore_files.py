"""Runs in the environment that has MindSpore, as `mindspore_files.py FOLDER`.

It writes each FOLDER/NAME.npz as NAME.ckpt, and FOLDER/records.json, a list of files' rows, as FOLDER/mindrecord.
"""

import json
import sys
from pathlib import Path

import mindspore
import numpy as np
from mindspore.mindrecord import FileWriter

if __name__ == "__main__":
    mindspore.set_device("CPU")
    folder = Path(sys.argv[1])
    for file in folder.glob("*.npz"):
        tensors = [{"name": name, "data": mindspore.Tensor(values)} for name, values in np.load(file).items()]
        mindspore.save_checkpoint(tensors, str(file.with_suffix(".ckpt")), append_dict={"step_num": 7})

    (folder / "mindrecord").mkdir()
    for number, rows in enumerate(json.loads((folder / "records.json").read_text())):
        writer = FileWriter(str(folder / f"mindrecord/part{number}"), shard_num=1)
        writer.add_schema({"input_ids": {"type": "int32", "shape": [-1]}}, "records")
        writer.write_raw_data([{"input_ids": np.array(row, np.int32)} for row in rows])
        writer.commit()
