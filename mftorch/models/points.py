"""Choosing points that cover a data set."""

import torch
from torch import Tensor


def farthest_points(points: Tensor, count: int) -> Tensor:
    """The rows of at most `count` distinct points, each as far as possible from those before it."""
    distance = torch.full((len(points),), torch.inf, dtype=points.dtype, device=points.device)
    rows, gaps = [], []
    for _ in range(min(count, len(points))):
        gap, row = distance.max(0, keepdim=True)
        rows.append(row)
        gaps.append(gap)
        distance = torch.minimum(distance, (points - points[row]).square().sum(1))
    return torch.cat(rows)[torch.cat(gaps) > 1e-12]
