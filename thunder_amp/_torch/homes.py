"""The private modules that torch's functions live in, by what we must do about a call of one."""

# All that they do goes through the dispatcher.
TRACED = (
    *("torch._tensor", "torch._VF", "torch._ops", "torch._library", "torch._refs", "torch._prims", "torch._decomp"),
    *("torch._prims_common", "torch._lowrank", "torch._linalg_utils", "torch._functorch", "torch._vmap_internals"),
    *("torch._higher_order_ops", "torch._subclasses", "torch._jit_internal", "torch._dynamo", "torch.nn._reduction"),
    *("torch.utils._device", "torch.utils._python_dispatch", "torch._C._nn", "torch._C._fft", "torch._C._linalg"),
    *("torch._C._special", "torch._C._sparse", "torch._C._nested", "torch._C._functorch", "torch._C._autograd"),
)
# These hold or call the user's code and state.
CALLING_BACK = (
    "torch._dynamo.external_utils",
    "torch._functorch.functional_call",
    "torch.distributed.algorithms._checkpoint",
)
# `vmap`, `grad` and their like.
FUNCTION_TRANSFORMS = ("torch._functorch", "torch.func", "torch.autograd.functional")
# These run torch.compile on the functions that they are given.
HIGHER_ORDER = ("torch._higher_order_ops", "torch.nn.attention.flex_attention")
# Inductor's threads that wait for its compiling processes.
COMPILE_WORKERS = "torch._inductor.compile_worker"
