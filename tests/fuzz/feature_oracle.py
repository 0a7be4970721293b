"""The rates that a user means when features meet, from what happened in a run. It shares no code with the package."""

import math

SHAPES = {"Constant": lambda x: 1, "Linear": lambda x: 1 - x, "Cosine": lambda x: (1 + math.cos(math.pi * x)) / 2}
RESTART_WARMUP = 2


class Rule:
    """One rule with a peak of 1. The run's `clock` counts steps, or samples under a budget."""

    def __init__(self, run, curve, warmup, patience, restore_best):
        self.run, self.patience, self.restore_best = run, patience, restore_best
        self.scale, self.in_file, self.cooldown, self.cooldown_wanted = 1, None, None, False
        self.begin(curve, warmup, 0.25)

    def begin(self, curve, warmup, start):
        self.shape, self.start, self.warmup = SHAPES[curve], start, warmup
        self.first_step, self.decay_from = self.run.step, self.run.clock
        self.stretch = self.cuts = self.rewinds = 1
        self.best, self.best_weights, self.bad = math.inf, None, 0

    @property
    def warmed_for(self):
        return self.run.step - self.first_step

    def curve(self):
        if self.warmed_for < self.warmup:
            return self.start + (1 - self.start) * self.warmed_for / self.warmup
        return self.stretch * self.shape((self.run.clock - self.decay_from) / (self.run.total - self.decay_from))

    def rate(self):
        if self.cooldown is None:
            return self.curve() * self.cuts * self.scale * self.rewinds
        start, since, length = self.cooldown
        return start * (1 - (self.run.clock - since) / length) * self.scale * self.rewinds

    def cool_if_wanted(self):
        if self.cooldown_wanted and self.cooldown is None:
            length = min(self.run.cooldown_length, self.run.total - self.run.clock)
            self.cooldown = self.curve() * self.cuts, self.run.clock, length
            self.run.met.add("cooldown")

    def read_file(self):
        if self.in_file is not None:
            self.scale, self.in_file = self.in_file, None
            self.run.met.add("scale file")

    def read(self, value, weights):
        if self.patience is None or self.cooldown or 0 < self.warmup >= self.warmed_for:
            return
        if value < self.best:
            self.best, self.best_weights, self.bad = value, weights, 0
        elif (bad := self.bad + 1) <= self.patience:
            self.bad = bad
        else:
            self.cuts, self.bad = self.cuts / 2, 0
            self.run.met.add("restore_best" if self.restore_best else "cut")
            if self.restore_best and self.run.restored is None:  # Of two rules that stall together, the first wins.
                self.run.restored = self.best_weights


class Run:
    """Plays a trace. Each entry is the name of a method here, and its arguments."""

    def __init__(self, case, trace):
        self.budget, self.cooldown_length, self.total = case["budget"], case["cooldown"], case["total"]
        self.step = self.clock = self.samples = self.batches = 0
        self.rules = [Rule(self, **rule) for rule in case["rules"]]
        self.rates = {}  # By step, one for each rule.
        self.weights = []  # Pairs of the weights that a batch found after a cut, and those that it should have found.
        self.met = {"budget"} if self.budget else set()  # The features that have had an effect.
        self.met |= {"weight averaging"} if case["averaged"] else set()
        self.met |= {"several rules"} if len(self.rules) > 1 else set()
        self.in_batch, self.updated, self.read_at, self.longer, self.restored = False, False, None, None, None
        for name, *arguments in trace:
            getattr(self, name)(*arguments)

    def forward(self, weights):
        if self.restored is not None:
            self.weights.append((weights, self.restored))
        self.restored = None

    def batch_start(self, first_of_epoch):
        self.in_batch = True
        if first_of_epoch and self.longer:
            self.replan()
        for rule in self.rules:
            if self.batches % 10 == 0:
                rule.read_file()
            rule.cool_if_wanted()

    def replan(self):
        """Each curve goes on from its present value, and ends with the longer run."""
        before = [rule.curve() for rule in self.rules]
        self.total, self.longer = self.total if self.budget else self.longer, None
        for rule, value in zip(self.rules, before, strict=True):
            rule.stretch *= value / rule.curve()
        self.met.add("re-plan")

    def update(self, spoiled, bad):
        self.in_batch, self.updated = False, True
        if spoiled:
            self.met.add("rewind")
            for rule in self.rules:
                rule.rewinds /= 2
        elif bad:
            self.met.add("skip")
        else:
            self.rates[self.step] = [rule.rate() for rule in self.rules]

    def batch_end(self, samples):
        self.in_batch, self.batches, self.samples = False, self.batches + 1, self.samples + samples
        if self.updated:
            self.updated, self.step = False, self.step + 1
            self.clock = self.samples if self.budget else self.step
            for rule in self.rules:
                rule.decay_from = self.clock if rule.warmed_for == rule.warmup else rule.decay_from

    def reading(self, value, weights):
        if self.read_at != self.batches:  # A resume may run a validation again.
            self.read_at = self.batches
            for rule in self.rules:
                rule.read(value, weights)

    def set_scale(self, index, factor):
        self.rules[index].scale, self.rules[index].in_file = factor, None
        self.met.add("set_scale")

    def write_file(self, index, factor):
        self.rules[index].in_file = factor

    def start_cooldown(self, index):
        self.rules[index].cooldown_wanted = True
        if self.in_batch:
            self.rules[index].cool_if_wanted()

    def lengthen(self, total):
        self.longer = total

    def resume(self, restart):
        self.in_batch = False
        self.met |= {"resume", "restart"} if restart else {"resume"}
        for rule in self.rules:
            rule.read_file()
            if restart and rule.cooldown is None:
                rule.begin("Linear", RESTART_WARMUP, rule.curve() * rule.cuts * rule.rewinds)
