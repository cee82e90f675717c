"""Random programs for test_random_programs.py: their source, their inputs, and what running one shows."""

import copy
import dataclasses
import random

import torch
import torch.nn.functional as F

from tests.helpers import eager, gradients

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
DTYPES = ["torch.float32", "torch.float32", "torch.bfloat16", "torch.float16", "torch.float64"]

# {a}, {b} and {c} are tensors that exist. A line that eager refuses is dropped, so these need not fit each other.
COMPUTATIONS = [
    *("{a} + {b}", "{a} * {b}", "{a} - 0.5 * {b}", "torch.add({a}, {b}, alpha=2)", "{a} / ({b} * {b} + 1)", "-{a}"),
    *("{a}.sin()", "{a}.tanh()", "{a}.sigmoid().exp()", "F.gelu({a})", "F.silu({a})", "{a}.relu()", "{a}.clone()"),
    *("{a} @ {b}", "{a} @ {b}.t()", "{a}.t() @ {b}", "{a} @ w", "{a} @ w.t()", "F.linear({a}, w, bias)"),
    *("torch.addmm({a}, {b}, {c})", "torch.einsum('ij,kj->ik', {a}, {b})", "F.mse_loss({a}, {b}.expand_as({a}))"),
    *("{a}.sum(0)", "{a}.mean(-1, keepdim=True)", "{a}.sum()", "{a}.tanh().prod(0)", "{a}.cumsum(0)", "{a} / len({b})"),
    *("{a}.softmax(-1)", "{a}.log_softmax(0)", "F.layer_norm({a}, {a}.shape[-1:])", "F.layer_norm({a}, (4,), bias)"),
    *("torch.cat([{a}, {b}])", "torch.stack([{a}, {b}]).sum(0)", "torch.where({a} > 0, {b}, {c})", "{a}[[-1, 0, -1]]"),
    *("{a}.to({dtype})", "{a}.type_as({b})", "{a}.to({device!r})", "{a}.contiguous()", "torch.ones_like({a})"),
    *("F.dropout({a}, 0.3)", "{a} + torch.rand_like({a})", "{a}.new_zeros({b}.shape)"),
    "{a} * 2 if {b}.dtype == torch.float32 else {a} + 1",
    "{a}.to(({b}.to('meta') @ {b}.to('meta').t()).dtype)",
    # Small values, on which a formula that cancels shows.
    *("{a} * 1e-6", "({a} * 1e-6).expm1()", "({a}.tanh() * 1e-5).atanh()", "({a} * 1e-5).sinh()", "F.elu({a} * 1e-6)"),
    # Sizes that change.
    *("{a}[: len({b}) // 2 + 1]", "{a} * {b}.numel() ** -0.5", "F.pad({a}, (0, len({b}) % 3))"),
    *("{a}.repeat(len({b}) - 1, 1)", "{a} + torch.arange({a}.shape[-1], device={a}.device)"),
    # Containers: `memo` and `log` are the caller's, and last from call to call.
    *("memo.setdefault('first', {a}.detach().sum()) * {b}", "{a} * len(log)", "sum([{a}, {b}, {c}][1:])"),
    *("{{'p': {a}, 'q': {b}}}.pop('q') * 2", "torch.stack([x * i for i, x in enumerate({a}.unbind(), 1)])"),
]
# {z} and {y} are complex numbers made of tensors that exist.
COMPLEX = [
    *("{z}.conj().imag * 2", "({z} * {y}.conj()).real", "({z} @ {y}.mH).imag", "{z}.conj().imag", "{z}.abs()"),
    *("torch.view_as_real({z} * 1j)[..., 0]", "torch.fft.fft({z}).conj().imag + 1", "(-{z}.conj()).exp().real"),
]
VIEWS = [
    *("{a}.t()", "{a}[0]", "{a}[:, 1]", "{a}[1:]", "{a}[..., ::2]", "{a}.view(-1, 4)", "{a}.reshape(4, -1)"),
    *("{a}.flatten()", "{a}[None]", "{a}.expand_as({b})", "{a}.chunk(2, -1)[1]", "{a}.diagonal()", "{a}.detach()"),
    *("{a}.view_as({a})", "{a}.unfold(-1, 2, 2)[..., 0]", "{a}.narrow(0, 1, 2)", "{a}.mT", "{a}.unbind(-1)[-1]"),
    *("{a}.split(2)[-1]", "{a}.unflatten(-1, (2, 2))", "{a}.movedim(0, -1)", "{a}.squeeze()", "{a}[-2:, None]"),
]
WRITES = [
    *("{a}.mul_(0.5)", "{a} += {b}.clone()", "{a}.add_({b})", "{a}.mul_({b}.tanh())", "{a}.relu_()", "{a}.tanh_()"),
    *("{a}.copy_({b}.clone())", "{a}.zero_()", "{a}[0] = 1.5", "{a}[1:] *= 2", "{a}[0] = {b}[1].clone()"),
    *("{a}.masked_fill_({b} > 0, 0.25)", "{a}.clamp_(-1, 1)", "F.dropout({a}, 0.5, inplace=True)"),
    *("{a}.addcmul_({b}.sin(), {c}.cos())", "{a}.data.mul_(0.5)", "torch.mul({b}, 2, out={a}.view_as({b}))"),
    *("log.append({a}.detach() * 2)", "memo['last'] = {a}.detach().clone()", "memo['length'] = len({a})"),
]
BLOCKS = [
    *("torch.autocast({device!r}, torch.bfloat16)", "torch.autocast({device!r}, torch.float16)"),
    *("torch.autocast({device!r}, enabled=False)", "torch.autocast({device!r})", "torch.no_grad()"),
    "torch.enable_grad()",
]
# How an argument is made. `n` varies from call to call.
SHAPES = ["n, 4", "n, 4", "n, 4", "4, 4", "4, n", "4,", ""]
PREPARATIONS = ["{}", "{}", "{} * 1", "{}.t().contiguous().t()", "{}.detach()", "{}.detach()"]
ALIASES = ["{}", "{}[1:]", "{}.t()", "{}.detach()"]


@dataclasses.dataclass(frozen=True)
class Program:
    leaves: tuple[str, ...]  # code for leaves[0], leaves[1], ...
    arguments: tuple[str, ...]  # code for x0, x1, ...
    lines: tuple[str, ...]
    results: tuple[str, ...]
    with_gradient: tuple[bool, ...]  # which of the results and the arguments the loss is made of
    region: str
    sizes: tuple[int, ...]
    caller_writes: bool = False  # into the results, before the backward

    @property
    def has_aliases(self):
        return any(code.startswith("x") for code in self.arguments)

    @property
    def has_product(self):
        """Eager's gradient of `prod` divides if it sees no zero. A trace multiplies the other elements."""
        return ".prod(" in self.source

    @property
    def source(self):
        parameters = "".join(f"x{index}, " for index in range(len(self.arguments)))
        body = [*self.lines, f"return [{', '.join(self.results)}]"]
        return "\n    ".join([f"def program({parameters}w, bias):", *body])

    def __repr__(self):
        fields = (f"{name} = {value}" for name, value in vars(self).items() if name not in ("lines", "results"))
        return "\n".join(["", self.source, *fields])

    def run(self, jit):
        """For each size: the results, the gradients, the arguments afterwards, and which of them share memory."""
        scope = {"torch": torch, "F": F, "__name__": "random_program", "memo": {}, "log": []}
        exec(compile(self.source, "<random program>", "exec"), scope)
        program = jit(scope["program"])
        torch.manual_seed(0)
        weights = [(torch.randn(shape) / 2).to(DEVICES[-1]).requires_grad_() for shape in ((4, 4), (4,))]
        # Eager's cache serves stale casts and sums gradients in low precision. Ours must act as if there were none.
        region = f"torch.autocast({self.region}, cache_enabled={jit is not eager})"
        seen = []
        for n in self.sizes:
            names = {"torch": torch, "n": n}
            names["leaves"] = leaves = [eval(code, names).requires_grad_() for code in self.leaves]
            for index, code in enumerate(self.arguments):
                names[f"x{index}"] = eval(code, names)
            arguments = [names[f"x{index}"] for index in range(len(self.arguments))]
            with eval(region, names):
                results = program(*arguments, *weights)
            tensors = [*results, *arguments]
            sharing = [[torch._C._is_alias_of(x, y) for y in (*tensors, *weights)] for x in tensors]
            roots = [x for x, flag in zip(tensors, self.with_gradient, strict=False) if flag and x.requires_grad]
            # Gradients that reach an input or a result from outside too are added up in another order.
            chained = _feed_each_other(roots)
            returns_input = any(torch._C._is_alias_of(x, y) for x in roots for y in (*arguments, *weights))
            for x, row in zip(results, sharing, strict=False):
                if self.caller_writes and sum(row) == 1:
                    x.mul_(2)
            seen.append(
                {
                    "needs grad": [x.requires_grad for x in tensors],
                    "results": [x.detach().clone() for x in results],
                    "arguments": [x.detach().clone() for x in (*arguments, *weights)],
                    "containers": copy.deepcopy([scope["memo"], scope["log"]]),
                    "sharing": sharing,
                    "grads": gradients(roots, *leaves, *weights) if roots else None,
                    "same order": not (self.has_aliases or self.has_product or chained or returns_input),
                    "next random number": torch.rand(()),
                }
            )
        return seen

    def runs_eagerly(self):
        try:
            self.run(eager)
        except (RuntimeError, IndexError, TypeError, ValueError):
            return False
        return True


def _feed_each_other(results):
    edges, waiting = set(), [x.grad_fn for x in results]
    while waiting:
        if (node := waiting.pop()) is not None:
            new = set(node.next_functions) - edges
            edges |= new
            waiting += [following for following, _ in new]
    return any(x.grad_fn is not None and (x.grad_fn, x.output_nr) in edges for x in results)


def _inputs(rng):
    leaves, arguments = [], []
    for index in range(rng.randint(1, 3)):
        if index and rng.random() < 0.2:
            arguments.append(rng.choice(ALIASES).format(f"x{rng.randrange(index)}"))
        else:
            arguments.append(rng.choice(PREPARATIONS).format(f"leaves[{len(leaves)}]"))
            leaves.append(f"torch.randn(({rng.choice(SHAPES)})).to({rng.choice(DEVICES)!r}, {rng.choice(DTYPES)})")
    return tuple(leaves), tuple(arguments)


def generate(rng: random.Random, length: int, sizes: tuple[int, ...]) -> Program:
    """A program of up to `length` statements that eager can run, forward and backward."""
    while True:
        region = f"{rng.choice(DEVICES)!r}, {rng.choice(DTYPES[2:4])}, enabled={rng.random() < 0.8}"
        program = Program(*_inputs(rng), (), (), (True,) * (length + 3), region, sizes)
        if program.runs_eagerly():
            break
    names, depth = ["w", "bias", *(f"x{index}" for index in range(len(program.arguments)))], 0
    for _ in range(4 * length):
        if len(program.lines) >= length:
            break
        # Recent tensors are likelier, which makes long chains.
        holes = {key: rng.choice(names[-3:] if rng.random() < 0.6 else names) for key in "abc"}
        holes |= {"dtype": rng.choice(DTYPES), "device": rng.choice(DEVICES)}
        holes |= {
            key: f"torch.complex({holes[re]}.float(), {holes[im]}.float().tanh())" for key, re, im in ("zab", "ybc")
        }
        indent, lines, made = depth if rng.random() < 0.75 else rng.randint(0, depth), [], []
        if rng.random() < 0.15:
            lines.append(f"{'    ' * indent}with {rng.choice(BLOCKS).format(**holes)}:")
            indent += 1
        (kind,) = rng.choices([COMPUTATIONS, COMPLEX, VIEWS, WRITES], [6, 0.7, 2.5, 2.5])
        statement = rng.choice(kind).format(**holes)
        if kind is not WRITES:
            made = [f"v{len(names)}"]
            statement = f"{made[0]} = {statement}"
        lines.append("    " * indent + statement)
        longer = dataclasses.replace(program, lines=(*program.lines, *lines), results=(*program.results, *made))
        if longer.runs_eagerly():
            program, depth = longer, indent
            names += made
    results = (names[-1], *(rng.choice(names) for _ in range(rng.randint(0, 3))))
    with_gradient = tuple(rng.random() < (0.7 if index < len(results) else 0.2) for index in range(len(results) + 3))
    shorter = dataclasses.replace(program, results=results, with_gradient=with_gradient)
    endings = [dataclasses.replace(shorter, caller_writes=rng.random() < 0.5), shorter, program]
    return next(ending for ending in endings if ending.runs_eagerly())
