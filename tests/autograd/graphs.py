"""Random autograd graphs in float64, where the order of a sum does not show and any missing term does."""

import dataclasses

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint


class Attach(torch.autograd.Function):
    """Makes a gradient of its own for a side loss, as a mixture of experts does for its router."""

    @staticmethod
    def forward(ctx, hidden, side_loss):
        return hidden.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones((), dtype=grad.dtype)


class Blocks(torch.autograd.Function):
    """Gives its second argument no gradient."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.other = b
        return a * b

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.other, None


class Pair(torch.autograd.Function):
    """Two results, one of them saved, and a backward that is not the derivative."""

    @staticmethod
    def forward(ctx, a, b):
        first = a.sigmoid()
        ctx.save_for_backward(first, b)
        return first, b.sin()

    @staticmethod
    def backward(ctx, first_grad, second_grad):
        first, b = ctx.saved_tensors
        return first_grad * first, second_grad * b.cos() * 2


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        return a.detach()

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Squashes(torch.autograd.Function):
    """Its backward is not linear, nor zero for zeros, so it must get its whole gradient at once."""

    @staticmethod
    def forward(ctx, a):
        return a.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.tanh() + 0.125


def recomputed(a, b, c):
    def block(a, b):
        inner = F.dropout((a @ b).tanh(), 0.25)
        return inner.sin() * c, inner

    return checkpoint(block, a, b, use_reentrant=False)


def without_grad(a):
    with torch.no_grad():
        return a.cos()


def overwritten(a, b):
    result = a * 0.5
    row = result[0]
    result[1:] *= b[1:].tanh()
    return result.relu_() + (row > 0) * row


# Every tensor is 4 x 4. Each statement makes {y}, and some make {z} too.
STATEMENTS = [
    *("{y} = {a} + {b}", "{y} = {a} * {b}.tanh()", "{y} = ({a} @ {b}) / 4", "{y} = {a}.tanh()", "{y} = F.silu({a})"),
    *("{y} = {a}.t()", "{y} = {a}[:1].expand(4, 4)", "{y} = {a}.softmax(0)", "{y} = F.layer_norm({a}, (4,), {b}[0])"),
    *("{y} = {a}.detach() * {b}", "{y} = without_grad({a}) + {b}", "{y} = F.dropout({a}, 0.3)", "{y} = {a}.round()"),
    *("{y} = overwritten({a}, {b})", "{y} = F.hardtanh({a} + {b}, inplace=True)", "{y} = {a} ** 0 + {b}"),
    *("{y}, {z} = torch.stack([{a}, {b}]).sin().unbind()", "{y}, {z} = recomputed({a}, {b}, {c})"),
    *("{y} = Blocks.apply({a}, {b})", "{y}, {z} = Pair.apply({a}, {b})", "{y} = Reverse.apply({a})"),
    "{y} = {a}.sin()\n    if {y}.requires_grad: {y}.register_hook(lambda grad: None if grad is None else grad * 3)",
    *["{y} = Attach.apply({a}, {b}.square().mean())", "{y} = Squashes.apply({a})"] * 2,
]


@dataclasses.dataclass(frozen=True)
class Graph:
    source: str
    used: tuple[int, ...]  # the results that the loss is made of
    blocked: tuple[int, ...]  # those that the caller's own custom backward gives None

    def __repr__(self):
        return f"\n{self.source}\nused = {self.used}, blocked = {self.blocked}"

    def run(self, jit):
        """The leaves and the results. `x` has a history and is then let go of, and `fixed` needs no gradient."""
        scope = dict(globals())
        exec(compile(self.source, "<random graph>", "exec"), scope)
        torch.manual_seed(0)
        u, v, w, fixed = leaves = [torch.randn(4, 4, dtype=torch.float64, requires_grad=True) for _ in range(4)]
        return leaves[:3], jit(scope["program"])(u.sin(), v, w, fixed.detach())

    def loss(self, results):
        weights = torch.arange(16.0).sin().view(4, 4)
        for index in self.blocked:
            weights = Blocks.apply(weights.double(), results[index]).clamp(-2, 2)
        return sum((results[index] * (weights + index)).sin().sum() for index in self.used)


def generate(rng, statements):
    names, lines = ["x", "v", "w", "fixed"], []
    for _ in range(rng.randint(2, 12)):
        holes = {key: rng.choice(names[-3:] if rng.random() < 0.5 else names) for key in "abc"}
        statement, made = rng.choice(statements), {"y": f"t{len(names)}", "z": f"t{len(names) + 1}"}
        lines.append(statement.format(**holes, **made))
        names += [name for key, name in made.items() if f"{{{key}}}" in statement]
    results = dict.fromkeys([names[-1], *(rng.choice(names[4:]) for _ in range(rng.randint(0, 4)))])
    source = "\n    ".join(["def program(x, v, w, fixed):", *lines, f"return [{', '.join(results)}]"])
    places = range(len(results))
    used = rng.sample(places, rng.randint(1, len(results)))
    return Graph(source, tuple(used), tuple(rng.sample(places, rng.random() < 0.3)))
