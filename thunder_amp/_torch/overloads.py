"""Finding an operator's siblings by their schemas."""

from thunder_amp._torch.dispatch import OpOverload, has_kernel


def out_variant(operator: OpOverload) -> OpOverload | None:
    """The overload with the same arguments and `out=`, if the CPU has a kernel that really writes there."""
    wanted = [*((x.name, str(x.type)) for x in operator._schema.arguments), ("out", "Tensor")]
    packet = operator.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        if [(x.name, str(x.type)) for x in overload._schema.arguments] == wanted:
            return overload if has_kernel(overload.name(), "CPU") else None
    return None
