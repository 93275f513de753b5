"""A distribution on each query's own bins, which may be points or whole numbers."""

from flax import struct

from ppd_icl.support.arrays import Array, namespace


@struct.dataclass(eq=False)
class Histogram:
    """A distribution for each of q queries, spread evenly over each of its K bins.

    A bin of no width is an *atom*, a value with a probability of its own. The methods
    work in NumPy on NumPy arrays, and in JAX on JAX's.

    Attributes:
      edges: in the target's units, [q, K + 1]. They never fall along a row.
      masses: each bin's probability, [q, K].
      step: 1 where labels are whole numbers, and else 0, [q]. With 1 the edges lie
        halfway between whole numbers, and a bin's mass is on those inside it.
    """

    edges: Array
    masses: Array
    step: Array

    runs_in_numpy = True

    @classmethod
    def of_classes(cls, probabilities: Array) -> "Histogram":
        """The distribution of a class's place, from their probabilities, [q, C]."""
        xp, (q, count) = namespace(probabilities), probabilities.shape
        edges = xp.arange(count + 1, dtype=probabilities.dtype) - 0.5
        return cls(xp.tile(edges, (q, 1)), probabilities, xp.ones(q, edges.dtype))

    def _each(self, value: Array) -> Array:
        """One number, or one for each query, as a column."""
        return namespace(self, value).broadcast_to(value, self.step.shape)[:, None]

    @property
    def _widths(self) -> Array:
        return self.edges[:, 1:] - self.edges[:, :-1]

    @property
    def _middles(self) -> Array:
        return (self.edges[:, 1:] + self.edges[:, :-1]) / 2

    def _per_width(self, value: Array, otherwise: Array = 0) -> Array:
        xp, widths = namespace(self, value), self._widths
        return xp.where(widths > 0, value / xp.where(widths > 0, widths, 1), otherwise)

    def _shares_below(self, y: Array) -> Array:
        """How much of each bin lies at or below y."""
        xp, y = namespace(self, y), self._each(y)
        y = xp.where(self.step[:, None], xp.floor(y) + 0.5, y)
        inside = xp.clip(y - self.edges[:, :-1], 0, self._widths)
        return self._per_width(inside, y >= self.edges[:, 1:])

    @property
    def mean(self) -> Array:
        """The mean, [q], in the target's units."""
        return (self.masses * self._middles).sum(1)

    @property
    def variance(self) -> Array:
        """The variance, [q], in the target's units squared."""
        within = (self._widths**2 - self.step[:, None]).clip(0) / 12
        offsets = self._middles - self.mean[:, None]
        return (self.masses * (offsets**2 + within)).sum(1)

    @property
    def sd(self) -> Array:
        """The standard deviation, [q], in the target's units."""
        return self.variance**0.5

    def cdf(self, y: Array) -> Array:
        """P(Y ≤ y), for one y or one for each query."""
        return (self.masses * self._shares_below(y)).sum(1).clip(0, 1)

    def survival(self, y: Array) -> Array:
        """P(Y > y), which keeps its digits in the upper tail."""
        return (self.masses * (1 - self._shares_below(y))).sum(1).clip(0, 1)

    def probability(self, y: Array) -> Array:
        """P(Y = y), which is 0 unless y is an atom or the labels are whole numbers."""
        xp, y = namespace(self, y), self._each(y)
        low, high = self.edges[:, :-1], self.edges[:, 1:]
        is_inside = (low < y) & (y < high) & (y == xp.round(y))
        shares = self._per_width(self.step[:, None] * is_inside, y == low)
        return (self.masses * shares).sum(1)

    def log_density(self, y: Array) -> Array:
        """The log of the density at y, or of y's probability if that is greater."""
        xp, at = namespace(self, y), self._each(y)
        is_inside = (self.edges[:, :-1] < at) & (at <= self.edges[:, 1:])
        density = self._per_width(self.masses * is_inside).sum(1)
        found = xp.maximum(density, self.probability(y))
        return xp.where(found > 0, xp.log(xp.where(found > 0, found, 1)), -xp.inf)

    def quantile(self, level: Array) -> Array:
        """The least y with P(Y ≤ y) ≥ level, for one level or one for each query."""
        xp, sums = namespace(self, level), self.masses.cumsum(1)
        wanted = self._each(level) * sums[:, -1:]
        index = xp.argmax((sums >= wanted) & (self.masses > 0), 1)[:, None]
        low, high, above, mass = (
            xp.take_along_axis(a, index, 1)[:, 0]
            for a in (self.edges[:, :-1], self.edges[:, 1:], sums - wanted, self.masses)
        )
        y = high - (high - low) * (above / mass).clip(0, 1)
        return xp.where(self.step, xp.maximum(xp.ceil(y - 0.5), low + 0.5), y) + 0.0

    def crps(self, y: Array) -> Array:
        """The continuous ranked probability score, E|Y − y| − ½ E|Y − Y′|."""
        xp, y, step = namespace(self, y), self._each(y), self.step[:, None]
        low, high = self.edges[:, :-1], self.edges[:, 1:]
        nearest = xp.clip(y, low, high)
        within = ((nearest - low) ** 2 + (high - nearest) ** 2) / 2
        within -= step * (0.5 - abs(nearest - xp.round(nearest))) ** 2
        error = abs(y - nearest) + self._per_width(within)
        rank = 2 * self.masses.cumsum(1) - self.masses - 1
        own = self.masses * self._per_width(self._widths**2 - step) / 6
        # The ranks average to 0, so any centre will do. This one is near y, and finite.
        offsets = self._middles - xp.clip(y, low[:, :1], high[:, -1:])
        return (self.masses * (error - rank * offsets - own)).sum(1)
