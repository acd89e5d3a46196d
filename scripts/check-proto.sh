#!/usr/bin/env bash
# Fails if a .proto file no longer reads what the last release wrote or sent. With --renew, makes today's files the
# baseline, as a release does. It also fails if the Python client's copy of the contract is stale, which --python
# renews. Needs protoc and buf, which `./run lint` installs.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."

baseline=tests/formats/proto-baseline.binpb
# WIRE_JSON alone would let a call or a whole service go.
# A job key's default may change, since a stored job has every default written out.
rules='{"version": "v2", "breaking": {"use": ["WIRE_JSON", "RPC_NO_DELETE", "PACKAGE_SERVICE_NO_DELETE"],
        "ignore_only": {"FIELD_SAME_DEFAULT": ["muster/v1/job.proto"]}}}'

# describe FILE [PROTOC_FLAG]...
describe() {
  protoc -I proto -I . --include_imports --descriptor_set_out="$1" "${@:2}" \
    proto/muster/v1/*.proto coordinator/core/records.proto
}

python_contract=python/muster/client/contract.binpb
describe_client() { protoc -I proto --include_imports --descriptor_set_out="$1" proto/muster/v1/client.proto; }

case ${1:-} in
  --python) describe_client "$python_contract" ;;
  --renew) describe "$baseline" ;;
  '')
    today=$(mktemp --suffix .binpb)
    trap 'rm -f "$today"' EXIT
    describe_client "$today"
    cmp --silent "$today" "$python_contract" || {
      echo "$python_contract is stale; run $0 --python" >&2
      exit 1
    }
    describe "$today" --include_source_info
    buf breaking "$today" --against "$baseline" --config "$rules" --exclude-path google >&2 || {
      echo "These changes break the last release's files or clients; docs/formats.md says what to do instead." >&2
      exit 1
    }
    ;;
  *)
    echo "usage: $0 [--renew | --python]" >&2
    exit 2
    ;;
esac
