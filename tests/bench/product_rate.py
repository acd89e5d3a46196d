"""Prints, as JSON, the best fp32 matrix-product rate that one core reaches in each library, in FLOP a second."""

import json
import time
from collections.abc import Callable
from functools import partial

import torch

# Rows, depth and columns.
SHAPES = ((512, 384, 1152), (512, 1024, 384), (1024, 768, 3072), (1536, 1536, 1536))
SECONDS_A_SHAPE = 0.25


def shortest_seconds(product: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < SECONDS_A_SHAPE:
        start = time.perf_counter()
        product()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    torch.set_num_threads(1)
    rates: dict[str, float] = {}
    for rows, depth, columns in SHAPES:
        x, weight = torch.randn(rows, depth), torch.randn(columns, depth)
        # oneDNN gets its weights packed beforehand, since this is a limit.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        products = {
            "MKL": partial(torch.mm, x, weight.T.contiguous(), out=torch.empty(rows, columns)),
            "oneDNN": partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""),
        }
        for library, product in products.items():
            rates[library] = max(rates.get(library, 0), 2 * rows * depth * columns / shortest_seconds(product))
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
