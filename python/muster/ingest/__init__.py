"""The ingest helper: what the programs leave to Jinja2, pyarrow and huggingface_hub. It never runs in a step."""
