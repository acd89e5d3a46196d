"""Benchmarks. Each measures Muster beside its peer or its prediction in one run, and asserts no speed."""
