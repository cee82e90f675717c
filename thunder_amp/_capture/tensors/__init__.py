"""The tensor half of capture: torch's own autocast and autograd run on fake tensors, and we write down the ops."""
