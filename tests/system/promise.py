"""What the manual promises for one flow. It starts at its strictest: each confirmed message
arrives once, and in order. A feature or a condition weakens it by just what the manual allows.
"""


class Promise:
    def __init__(self):
        self.is_ordered = True
        self.losses = set()  # The reasons for which any message may be dropped.
        self.kept = set()  # Those for which it may be dropped only if it is set aside.
        self.spare = set()  # Those for which only a copy, or a refused message, may be dropped.
        self.unbound = set()  # The numbers that may have met an exchange with nothing bound.
        self.diverted = set()  # Those that may have reached only a twin, or a replaced stream.
        self.repeats = 0  # Extra copies, in all.
        self.interruptions = 0
        self.may_refuse = False
        self.counts_survived = True  # A restart sets the broker's counts of drops to zero.
        self.counts_delivered_too = False  # As when a stream drops what was read long ago.
        self.may_vanish = False  # Transient messages met a restart.
        self.has_replies = False

    def interrupt(self, in_flight):
        if self.has_replies:  # Whoever asked may have gone.
            self.spare.add("unroutable")
            self.counts_delivered_too = True
        self.interruptions += 1
        self.repeats += in_flight
