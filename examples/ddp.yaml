# A plain PyTorch script as a job: muster run examples/ddp.yaml --workers 2
# It needs a `python` with PyTorch on the workers' PATH. Kill a rank, and both start again from the script's checkpoint.
name: ddp
command: [python, ddp_train.py, --checkpoint, runs/ddp/state.pt]
ranks: 2
