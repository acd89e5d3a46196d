# An FSDP2 script that keeps its state with muster.State: muster run examples/fsdp.yaml --workers 2
# It needs a `python` with PyTorch and the package `muster` on the workers' PATH.
name: fsdp
command: [python, fsdp_train.py]
files: [fsdp_train.py]
ranks: 2
