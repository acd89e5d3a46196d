"""`muster-track`, which `muster track` becomes once it has read its flags."""

import argparse
import contextlib
import json
import sys

from ..client.client import Client
from ..client.errors import Error, InvalidError


def main() -> None:
    parser = argparse.ArgumentParser(prog="muster track")
    parser.add_argument("job")
    for flag in ("--to", "--project", "--coordinator", "--token-file", "--tls-dir"):
        parser.add_argument(flag, default="")
    for flag in ("--json", "--no-wait"):
        parser.add_argument(flag, action="store_true")
    flags = parser.parse_args()
    try:
        job = Client(flags.coordinator, token_file=flags.token_file, tls_dir=flags.tls_dir).job(flags.job)
        # The trackers' clients print remarks of their own.
        with contextlib.redirect_stdout(sys.stderr):
            result = job.track(flags.to, project=flags.project, wait=not flags.no_wait)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidError) else 1)
    except KeyboardInterrupt:
        sys.exit("error: interrupted; running it again goes on from here")
    print(json.dumps(result, indent=2) if flags.json else f"{result['url']} has {job.id} up to step {result['step']}.")
