"""What everything is drawn with."""

import math

KIB, MIB = 1 << 10, 1 << 20
ODD_ENDINGS = [
    " with spaces ",
    "/a%2Fb?c&d",
    "-größe-消息-🐇",
    "'\"\\{x}",
    "+(a|b)[$",
    "-" + "n" * 200,
]


class Registry:
    """The kinds of one thing. `@KINDS.add(weight)` on a class or function has it drawn."""

    def __init__(self):
        self._weights = {}

    def add(self, weight=1):
        def register(kind):
            self._weights[kind] = weight
            return kind

        return register

    def __iter__(self):
        return iter(self._weights)

    def draw(self, random, fits=lambda kind: True):
        """None if no kind fits."""
        kinds = [kind for kind in self._weights if fits(kind)]
        return random.choices(kinds, [self._weights[k] for k in kinds])[0] if kinds else None


def log_uniform(random, most):
    """From 0 to `most`, with each order of magnitude as likely as any other."""
    return min(most, int(math.exp(random.uniform(0, math.log(most + 2)))) - 1)


def name_of(kind):
    return getattr(kind, "__name__", type(kind).__name__)
