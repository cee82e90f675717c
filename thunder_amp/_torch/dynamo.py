"""What `torch.compile` returns."""

from torch._dynamo import eval_frame
from torch._dynamo.eval_frame import OptimizedModule

__all__ = ["OptimizedModule", "eval_frame"]
