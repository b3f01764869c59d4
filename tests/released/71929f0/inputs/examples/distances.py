"""The cosine distance between each row of x and each row of y, in two ways."""

from torch.nn.functional import cosine_similarity, normalize


def broadcast(x, y):
    return 1 - cosine_similarity(x[:, None], y, dim=-1)


def matmul(x, y):
    return 1 - normalize(x) @ normalize(y).T
