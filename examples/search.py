"""Lets Optuna search for a job's learning rate and weight decay, and stop poor trials early.

python search.py job.yaml --trials 20 --at-once 4

The job needs `data.eval` or `data.eval_fraction`. Each of its evaluations is a chance to stop it.
"""

import argparse
import math
import time

import optuna

import muster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--at-once", type=int, default=1)
    args = parser.parse_args()
    client = muster.Client()
    # A job would continue the run of an earlier search that had the same name.
    search = time.strftime("search-%Y%m%d-%H%M%S")

    def evaluation_loss(trial: optuna.Trial) -> float:
        keys = {
            "name": f"{search}-{trial.number}",
            "output_dir": None,
            "optimizer.lr": trial.suggest_float("lr", 1e-5, 1e-2, log=True),
            "optimizer.weight_decay": trial.suggest_float("weight_decay", 0, 0.2),
        }
        job = client.submit(args.job, set=keys)
        trial.set_user_attr("job", job.id)
        for row in job.stream_metrics():
            if row.get("eval_loss") is not None:
                trial.report(row["eval_loss"], row["step"])
                if trial.should_prune() and job.status()["end_time"] == 0:
                    job.cancel()
                    raise optuna.TrialPruned
        loss = job.wait(check=True)["eval_loss"]
        return math.inf if loss is None else loss

    study = optuna.create_study(direction="minimize", pruner=optuna.pruners.MedianPruner())
    study.optimize(evaluation_loss, n_trials=args.trials, n_jobs=args.at_once, catch=[muster.JobError])
    print(f"{study.best_trial.user_attrs['job']} is the best, at {study.best_value:.4f}, with {study.best_params}")


if __name__ == "__main__":
    main()
