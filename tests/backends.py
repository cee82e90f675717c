"""A backend for tests that need all of fusion and of the CPU's passes, but not the slow compiler."""

import thunder_amp
from thunder_amp._fusion.registry import register
from thunder_amp.executors.inductor import Inductor


class GraphBackend(Inductor):
    """Takes the regions that Inductor would, and runs their graphs as they are."""

    name, prefix = "graph", "Graph"

    def unavailable(self, device_type):
        return None

    def is_portable(self, device_type):
        return False

    def compile(self, graph, inputs):
        return graph


register(GraphBackend(), by_default=False)


def partitioned(fn, **options):
    return thunder_amp.jit(fn, executors=[GraphBackend.name], **options)
