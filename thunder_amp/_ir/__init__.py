"""Thunder's traces, bound symbols and proxies, with what our passes need added: strides, aliasing and origins."""

from thunder_amp._ir.analysis import Storages, eliminate_dead_code, without_dead_code
from thunder_amp._ir.building import Builder, Flow, dense_meta, in_dependency_order, replaced, size_product
from thunder_amp._ir.ops import Op, flat
from thunder_amp._ir.sites import CastReason, Rule, Site
from thunder_amp._ir.trace import Trace
from thunder_amp._ir.trees import dtypes_in, leaves, map_leaves, substitute, tensors_in
from thunder_amp._ir.values import FLOAT_PREFIX, SIZE_FUNCTIONS, Handle, Named, Names, Number, TensorMeta, Value
from thunder_amp._ir.wrapping import wrapped

__all__ = [
    "FLOAT_PREFIX",
    "SIZE_FUNCTIONS",
    "Builder",
    "CastReason",
    "Flow",
    "Handle",
    "Named",
    "Names",
    "Number",
    "Op",
    "Rule",
    "Site",
    "Storages",
    "TensorMeta",
    "Trace",
    "Value",
    "dense_meta",
    "dtypes_in",
    "eliminate_dead_code",
    "flat",
    "in_dependency_order",
    "leaves",
    "map_leaves",
    "replaced",
    "size_product",
    "substitute",
    "tensors_in",
    "without_dead_code",
    "wrapped",
]
