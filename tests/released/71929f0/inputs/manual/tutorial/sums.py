# sums.py
def plain(x, window):
    return x.unfold(0, window, 1).sum(1)
