"""An operator's schema and name, and its siblings."""

from operator import attrgetter

from thunder_amp._torch.dispatch import OpOverload, has_kernel

schema_of = attrgetter("_schema")
bare_call_of = attrgetter("_op")  # the C function, without the overload's Python round it
qualified_name = attrgetter("_qualified_op_name")  # a packet's, such as "aten::add"


def out_variant(operator: OpOverload) -> OpOverload | None:
    """The overload with the same arguments and `out=`, if the CPU has a kernel that really writes there."""
    wanted = [*((x.name, str(x.type)) for x in operator._schema.arguments), ("out", "Tensor")]
    packet = operator.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        if [(x.name, str(x.type)) for x in overload._schema.arguments] == wanted:
            return overload if has_kernel(overload.name(), "CPU") else None
    return None
