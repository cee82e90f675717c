"""What thunder_amp raises and warns of when it cannot give eager's result."""


class UnsupportedError(RuntimeError):
    """The function does something that a trace cannot reproduce. The message names the line and a way out."""


class UnguardedValueWarning(UserWarning):
    """Tracing read a value whose later changes cannot be noticed."""


class CompilationLimitWarning(UserWarning):
    """A function has been compiled as often as allowed, so calls that fit no trace run eagerly."""


USE_DYNAMO = 'Move it out of the compiled function, or use torch.compile(fn, backend="thunder_amp"), which allows it.'


def value_needed() -> UnsupportedError:
    return UnsupportedError(f"Control flow or a Python number depends on the values of a tensor. {USE_DYNAMO}")
