"""Evidence of optimality that needs no rival."""

from fractions import Fraction

from hypothesis import strategies as st

from mentored.proofs_checks.claim import OURS, Evidence, Topic, Trial
from mentored.proofs_checks.claims.helpers.definitions import (
    RATIONAL,
    SHARES,
    TOLERANCE,
    Generator,
    acceptance_at,
    excess,
    overlap,
    ratios,
)
from mentored.proofs_checks.claims.helpers.rivals import Contest, contests
from mentored.proofs_checks.proofs import optimality as proofs
from mentored.proofs_checks.strategies import Pair, divergences, pairs
from mentored.reference import Curve
from mentored.reference.duals import certificate, dual_value, duality_gap, multipliers

TOPIC = Topic("Certificates", order=38)


@TOPIC.claim(
    "duality.certificate",
    source=OURS,
    statement=r"""A certificate for every $f$ at once. Any law with rejection at most $R$ has
    $$\sum (\pi - tq)_+ \ge (\sum (p - tq)_+ - R)_+$$ for $t \ge 1$, and likewise with
    $(tq - \pi)_+$ for $t \le 1$. The clamp meets all of these with equality. Both sides are
    piecewise linear, and the check visits every kink.""",
    evidence=Evidence.EXACT,
    code=[certificate, Curve.at_acceptance],
    strategy=contests(pairs(zeros=True)),
    proof=proofs.CERTIFICATE,
)
def one_certificate(contest: Contest, trial: Trial) -> None:
    (p, q), rival = contest
    curve, accepted = Curve(p, q), overlap(p, rival)
    if not overlap(p, q) < accepted <= curve.breakpoints[-1].acceptance:
        return
    pi = curve.at_acceptance(accepted).distribution
    kinks = {x / y for values in (p, pi, rival) for x, y in zip(values, q, strict=True) if y}
    for t in kinks | {Fraction(0), Fraction(1), max(kinks) + 1}:
        # Σ(tq − x)₊ = Σ(x − tq)₊ + t − 1
        of_p, of_pi, of_rival = (excess(x, q, t) + min(t - 1, 0) for x in (p, pi, rival))
        floor = max(of_p - (1 - accepted), 0)
        trial.equal(of_pi, floor, f"the clamp's hinge at {t}")
        trial.at_most(floor, of_rival, f"the floor under the rival at {t}")
    trial.require(certificate(p, q, pi).optimal, "the reference does not certify the clamp")
    # chi2 is strictly convex, so only the clamp is optimal for every f.
    trial.equal(certificate(p, q, rival).optimal, rival == pi, "the verdict on the rival")


@TOPIC.claim(
    "duality.gap",
    source=OURS,
    statement=r"""With $\lambda = 1/(f'(1 + a) - f'(1 - b))$ as in (106) and
    $\mu = -\lambda f'(1 - b)$, the dual value
    $$\lambda D + \mu + \sum_i q_i \max_z [\min(z, p_i/q_i) - \lambda f(z) - \mu z]$$ equals $P$,
    and other multipliers give no less.""",
    evidence=Evidence.EXACT,
    code=[multipliers, dual_value, duality_gap],
    strategy=st.tuples(pairs(ties=False), st.sampled_from(RATIONAL), SHARES, SHARES),
    effort=0.5,
    proof=proofs.GAP,
)
def gap(case: tuple[Pair, Generator, Fraction, Fraction], trial: Trial) -> None:
    pair, f, share, factor = case
    solution = Curve(*pair).at_acceptance(acceptance_at(pair, share))
    upper, lower = f.right(1 + solution.a), f.left(1 - solution.b)
    price, shift = Fraction(1) / (upper - lower), Fraction(-lower) / (upper - lower)
    trial.equal(multipliers(solution, f.name), (price, shift), "(λ, μ)")
    spent = f.divergence(solution.distribution, pair.target)
    value = price * spent + shift
    for q, ratio, z in zip(
        pair.target, ratios(*pair), ratios(solution.distribution, pair.target), strict=True
    ):
        rising = (z <= ratio) - price * f.left(z) - shift
        falling = (z < ratio) - price * f.right(z) - shift
        trial.require(rising >= 0 >= falling, "π/q does not maximise the bracket")
        value += q * (min(z, ratio) - price * f.f(z) - shift * z)
    trial.equal(value, solution.acceptance, "the dual value")
    trial.equal(duality_gap(solution, f.name), 0, "the reference's gap")
    other = dual_value(*pair, f.name, spent, (2 * factor * price, factor * shift))
    trial.at_most(solution.acceptance, other, "the acceptance, against another dual value")


@TOPIC.claim(
    "duality.every_divergence",
    source=OURS,
    statement="The duality gap is zero for every named divergence.",
    evidence=Evidence.FLOATING,
    code=[duality_gap],
    strategy=st.tuples(pairs(ties=False), divergences(), SHARES),
    effort=0.4,
)
def every_divergence(case: tuple[Pair, str, Fraction], trial: Trial) -> None:
    pair, name, share = case
    solution = Curve(*pair).at_acceptance(acceptance_at(pair, share))
    trial.close(duality_gap(solution, name), 0, TOLERANCE, "the duality gap")
