"""Sweeps the learning rate of a LoRA job on the cluster, picks the best by evaluation loss, and exports it.

python sweep.py hf://HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl --to best
"""

import argparse

import muster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--to", required=True, help="the folder for the merged model")
    parser.add_argument("--rates", type=float, nargs="+", default=[5e-5, 2e-4, 8e-4])
    args = parser.parse_args()

    client = muster.Client()
    job = {
        "name": "sweep",
        "model": {"from": args.model},
        "lora": {"rank": 16},
        "data": {"train": [args.data], "eval_fraction": 0.1},
        "train": {"epochs": 1},
    }
    jobs = client.sweep(job, {"optimizer.lr": args.rates})
    for one in jobs:
        status = one.wait()
        print(f"{one.name}: {status['state']}, evaluation loss {status.get('eval_loss')}")

    best = client.job(client.compare(jobs, by="eval_loss")[0]["id"])
    print(f"{best.name} is the best, and is now in {best.export(args.to)['path']}")


if __name__ == "__main__":
    main()
