import random


class InPlace:
    params = [100, 1000]
    param_names = ["n"]

    def setup(self, n):
        self.numbers = random.sample(range(n), n)

    def time_sort(self, n):
        self.numbers.sort()
