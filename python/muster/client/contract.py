"""The messages of proto/muster/v1/client.proto, and their JSON as common/base/json.h spells it.

They are built from contract.binpb, which scripts/check-proto.sh keeps current, in a pool of their own. So they suit any
version of protobuf, and do not clash with stubs that a user has generated.
"""

import base64
import functools
import math
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

POOL = descriptor_pool.DescriptorPool()
for file in descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_name("contract.binpb").read_bytes()).file:
    POOL.Add(file)
METHODS = POOL.FindServiceByName("muster.v1.ClientService").methods_by_name


def class_of(descriptor: Any) -> Any:
    return message_factory.GetMessageClass(descriptor)


@functools.cache
def has_option(descriptor: Any, name: str) -> bool:
    option = POOL.FindExtensionByName(f"muster.v1.{name}")
    return bool(
        class_of(option.containing_type).FromString(descriptor.GetOptions().SerializeToString()).Extensions[option]
    )


def spelling(enum: Any, number: int) -> str | int:
    if number not in enum.values_by_number:
        return number
    name: str = enum.values_by_number[number].name.removeprefix(enum.values[0].name.removesuffix("UNSPECIFIED"))
    return "" if number == 0 else name if has_option(enum, "upper_case") else name.lower()


def plain(field: Any, value: Any) -> Any:
    if field.message_type is not None:
        free_form = field.message_type.full_name == "google.protobuf.Struct"
        return json_format.MessageToDict(value) if free_form else as_json(value)
    if field.enum_type is not None:
        return spelling(field.enum_type, value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(message: Any) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if field.message_type is not None and field.message_type.GetOptions().map_entry:
            entries = {key: plain(field.message_type.fields_by_name["value"], value[key]) for key in sorted(value)}
            result |= entries if has_option(field, "inlined") else {field.name: entries}
        elif field.is_repeated:
            result[field.name] = [plain(field, item) for item in value]
        else:
            result[field.name] = plain(field, value)
    return result
