"""Likelihoods: how a label comes from the function f."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppd_icl.distributions import Normal
from ppd_icl.errors import InputError
from ppd_icl.likelihoods.bernoulli import BERNOULLI
from ppd_icl.likelihoods.normal import NORMAL
from ppd_icl.likelihoods.poisson import NEGATIVE_BINOMIAL, POISSON
from ppd_icl.likelihoods.record import Likelihood
from ppd_icl.likelihoods.student_t import DF, student_t
from ppd_icl.support import naming

LIKELIHOODS = {
    "normal": NORMAL,
    "bernoulli": BERNOULLI,
    "poisson": POISSON,
    "negative_binomial": NEGATIVE_BINOMIAL,
    "student_t": student_t(DF),
}


class LikelihoodTraits(NamedTuple):
    """What is known of a likelihood besides its record. Of a user's own, nothing is.

    Attributes:
      is_conjugate: a normal f gives a normal label, and a normal posterior.
      sums_repeats: rows with the same features say no more than the sum of their labels
        at the sum of their exposures.
      overdispersed: a likelihood with more scatter, which the fit compares it with.
      with_df: gives the same likelihood with other degrees of freedom.
    """

    is_conjugate: bool = False
    sums_repeats: bool = False
    overdispersed: Likelihood | None = None
    with_df: Callable[[float], Likelihood] | None = None


_TRAITS = [
    (NORMAL, LikelihoodTraits(is_conjugate=True)),
    (POISSON, LikelihoodTraits(sums_repeats=True, overdispersed=NEGATIVE_BINOMIAL)),
    (student_t(DF), LikelihoodTraits(with_df=student_t)),
]


def traits(likelihood: Likelihood) -> LikelihoodTraits:
    """What a likelihood can do."""
    return next((own for k, own in _TRAITS if k == likelihood), LikelihoodTraits())


def has_closed_form(likelihood: Likelihood, is_censored: bool) -> bool:
    """Whether a GP's posterior is exactly normal, given labels of this kind."""
    return traits(likelihood).is_conjugate and not is_censored


def get(likelihood: Any, df: float | None = None) -> Likelihood:
    """The record of a name, of `module:name`, or of a function `(y, f)`."""
    if isinstance(likelihood, dict):  # As `stored` wrote it.
        return Likelihood(
            **{
                field: naming.resolve(v, {}, field) if ":" in str(v) else v
                for field, v in likelihood.items()
            }
        )
    if not isinstance(likelihood, Likelihood):
        likelihood = naming.resolve(likelihood, LIKELIHOODS, "likelihood")
    if df is not None:
        if with_df := traits(likelihood).with_df:
            return with_df(float(df))
        raise InputError(
            "df belongs to Student-t noise; leave it out, or use likelihood=student_t"
        )
    if isinstance(likelihood, Likelihood):
        return likelihood
    try:
        record = Likelihood(likelihood)
        inspect.signature(likelihood).bind(
            0, 0, **{"noise": 1} if record.has_noise else {}
        )
    except (TypeError, ValueError):
        raise InputError(
            "the likelihood cannot be called as log_density(y, f); give such a function"
        ) from None
    return record


def can_exponentiate(likelihood: Likelihood) -> bool:
    """Whether its labels can be log y: the mean of y is then their `mgf` at 1."""
    if not (likelihood.additive and likelihood.average):
        return False
    found = jax.eval_shape(
        lambda: likelihood.predictive(Normal(jnp.zeros(1), jnp.ones(1)), 1.0)
    )
    return hasattr(found, "mgf")


def stored(likelihood: Likelihood) -> dict[str, Any]:
    """A user's record, fit for JSON."""
    fields = vars(likelihood).items()
    return {
        name: naming.stored_name(v, "likelihood") if callable(v) else v
        for name, v in fields
    }
