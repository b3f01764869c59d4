def weighted(x, y, w):
    return w[0] * x + w[1]


def plus_one(x, y, stream):
    return x + 1


def doubled(x, y):
    y.copy_(2 * x)
