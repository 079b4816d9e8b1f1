from fractions import Fraction as F
from random import Random

import pytest
from hypothesis import strategies as st

from mentored.reference import Curve, Rounded, boosting, mentor
from mentored.reference.boosting import Ensemble
from tests.reference.cases import P, Q, close, forall, law, mp, pairs, real, refused

# Two examples and three tokens: a target, then a drafter.
LOGITS = [[[1, 0, 0], [0, 1, 2]], [[10, 9, 0], [1, 3, 0]]]
GOOD = [[0], {1}]
seeds = st.integers(0, 10**6)


def sample(seed, models, examples=5, size=4):
    rng = Random(seed)
    good = [rng.sample(range(size), rng.randint(1, size - 1)) for _ in range(examples)]
    logits = [
        [[F(rng.randint(-9, 9), 7) + (j in row) / F(2) for j in range(size)] for row in good]
        for _ in range(models)
    ]
    weights = [rng.randint(1, 5) for _ in good]
    return logits, good, [F(weight, sum(weights)) for weight in weights]


def contrast(row, good):
    """y·row."""
    size = len(row)
    return sum(x / (len(good) if j in good else len(good) - size) for j, x in enumerate(row))


def softmax(rows, sign=1):
    top = max(abs(x) for row in rows for x in row)
    powers = [[mp.exp(sign * real(F(x) / top)) for x in row] for row in rows]
    return [[x / sum(row) for x in row] for row in powers]


def test_a_small_ensemble_by_hand():
    ensemble = Ensemble(LOGITS, GOOD)
    assert ensemble.margins == (law("1/4 0"), law("11/40 1/8"))
    assert ensemble.weights[:2] == (law("1/2 1/2"), law("31/63 32/63"))
    assert (ensemble.edges, ensemble.flipped) == (law("1/8 167/840"), (False, False))
    assert (ensemble.advantage, type(ensemble.advantage)) == (F(19457, 352800), F)
    assert ensemble.largest_margin == F(2, 3) * F(19457, 352800) / F(272, 840)
    assert close(
        Ensemble(LOGITS, GOOD, digits=100).coefficients[0], mp.log(mp.mpf(9) / 7) / 4, 1e-99
    )


@forall(seeds, st.integers(1, 4), examples=25)
def test_an_ensemble_follows_the_papers_definitions(seed, models):
    logits, good, weights = sample(seed, models)
    ensemble = Ensemble(logits, good, weights)
    outputs = []
    for t, rows in enumerate(logits):
        top = max(abs(x) for row in rows for x in row)
        margins = [
            contrast(row, tokens) / (2 * top) for row, tokens in zip(rows, good, strict=True)
        ]
        edge = sum(w * z for w, z in zip(ensemble.weights[t], margins, strict=True))
        assert (ensemble.edges[t], ensemble.flipped[t]) == (abs(edge), edge < 0)
        assert sum(ensemble.weights[t + 1]) == 1
        after = [
            w * (1 - edge * z) / (1 - edge**2)
            for w, z in zip(ensemble.weights[t], margins, strict=True)
        ]
        assert list(ensemble.weights[t + 1]) == after
        outputs.append(softmax(rows, -1 if edge < 0 else 1))
        assert all(map(close, boosting.rescaled(rows)[0], softmax(rows)[0]))
    c = [mp.atanh(real(edge)) for edge in ensemble.edges]
    contrasts = []
    for i, found in enumerate(ensemble.distributions()):
        logs = [
            sum(c[t] * mp.log(outputs[t][i][j]) for t in range(models)) / sum(c) for j in range(4)
        ]
        total = sum(map(mp.exp, logs))
        assert all(close(mass, mp.exp(x) / total) for mass, x in zip(found, logs, strict=True))
        contrasts.append(contrast(logs, good[i]))
    for margin in (None, F(-1, 101)):
        theta = real(margin or ensemble.largest_margin)
        value, limit = ensemble.error(margin)
        assert value == sum(w for w, x in zip(weights, contrasts, strict=True) if x <= theta)
        assert close(limit, mp.exp(-real(ensemble.advantage) / 6))
        assert value <= limit


def test_an_example_on_the_margin_counts_as_an_error():
    ensemble = Ensemble(LOGITS[:1], GOOD)
    assert ensemble.error(0).value == ensemble.error(ensemble.largest_margin).value == F(1, 2)
    assert ensemble.error(-0.001).value == 0


def test_a_long_ensemble_is_rounded_and_stays_small():
    ensemble = Ensemble(*sample(1, 30))
    assert isinstance(ensemble.advantage, Rounded)
    assert close(sum(ensemble.weights[-1]), 1)


@pytest.mark.parametrize("seed", [0, 1, 2, 3])
def test_the_mentored_error_is_the_left_side_of_theorem_4_8(seed):
    logits, good, weights = sample(seed, 2, examples=30)
    odds = [Random(i).choice([1, F(21, 20), F(6, 5), 2]) for i in range(30)]
    ensemble = Ensemble(logits, good, weights)
    alpha = real(ensemble.exponents[1])
    scores = []
    for q, p, level, tokens in zip(*map(boosting.rescaled, logits), odds, good, strict=True):
        found = Curve(p, q).at_odds(level)
        k = mp.sqrt(real((1 + found.a) / (1 - found.b)))
        epsilon = real(min(min(x / y, y / x) for x, y in zip(p, q, strict=True)))
        score = contrast([mp.log(real(x)) for x in found.distribution], tokens)
        scores.append(score - 2 * mp.log(min(k * epsilon**alpha, 1 / k)))
    for margin in (None, 0, -0.2):
        theta = real(ensemble.largest_margin if margin is None else margin)
        value, limit = ensemble.mentored_error(odds, margin)
        assert value == sum(w for w, x in zip(weights, scores, strict=True) if x <= theta)
        assert value <= limit == ensemble.error().limit


@pytest.mark.parametrize("odds", [1, F(11, 10), 3])
def test_the_mentored_error_jumps_exactly_at_the_theorems_threshold(odds):
    logits, good = [[[2, 0], [0, 2]], [[2, 0], [1, 2]]], [[0], [0]]
    ensemble = Ensemble(logits, good, law("9/10 1/10"), digits=80)
    q, p = (softmax(rows)[1] for rows in logits)
    k2 = min(real(F(odds)), p[0] / p[1] * q[1] / q[0])
    epsilon = q[0] / p[0]
    allowance = mp.log(min(k2 * epsilon ** (2 * real(ensemble.exponents[1])), 1 / k2))
    threshold, step = F(str(mp.log(k2 * q[0] / q[1]) - allowance)), F(1, 10**75)
    assert ensemble.mentored_error([1, odds], threshold + step).value == F(1, 10)
    assert ensemble.mentored_error([1, odds], threshold - step).value == 0


def from_margins(*models):
    """Two-token logits with these margins, on examples whose first token is good."""
    return [[[z, -z] for z in margins] for margins in models], [[0]] * len(models[0])


@pytest.mark.parametrize("both_right", ["0.71", "0.7125", "0.72", "0.735", "0.74", "0.75"])
def test_swapping_beats_greed_exactly_within_lemma_6_4s_limit(both_right):
    # Edges of 9/10 and 1/2, with a covariance that grows with the weight on "both right".
    x = F(both_right)
    weights = [x, F(19, 20) - x, F(3, 4) - x, x - F(7, 10)]
    problem = (*from_margins([1, 1, -1, -1], [1, -1, 1, -1]), weights)
    covariance = 4 * x - F(12, 5) - F(9, 20)
    swapped = 0 < covariance < boosting.swap_limit(0.9, 0.5)
    assert swapped == (both_right in ("0.72", "0.735", "0.74", "0.75"))
    assert boosting.greedy_order(*problem) == (0, 1)
    assert boosting.best_order(*problem) == ((1, 0) if swapped else (0, 1))


def test_the_swap_limit_is_where_both_orders_tie():
    mu, nu = F(3, 10), F(1, 5)
    together = boosting.swap_limit(mu, nu) + mu * nu
    weights = [(1 + s * mu + t * nu + s * t * together) / 4 for s in (1, -1) for t in (1, -1)]
    logits, good = from_margins([1, 1, -1, -1], [1, -1, 1, -1])
    assert (
        Ensemble(logits, good, weights).advantage == Ensemble(logits[::-1], good, weights).advantage
    )
    assert boosting.swap_limit(-mu, nu) == boosting.swap_limit(mu, -nu) == mu * nu - together


@forall(seeds, examples=15)
def test_greed_takes_the_largest_edge_under_the_current_weights(seed):
    logits, good, weights = sample(seed, 3)
    order = boosting.greedy_order(logits, good, weights)

    def boosted(models):
        return Ensemble([logits[t] for t in models], good, weights)

    for step in range(3):
        edges = [boosted((*order[:step], t)).edges[-1] for t in order[step:]]
        assert edges[0] == max(edges)
    assert boosted(boosting.best_order(logits, good, weights)).advantage >= boosted(order).advantage


def test_ordering_many_models():
    assert sorted(boosting.greedy_order(*sample(1, 14, examples=2))) == list(range(14))


def test_closed_forms():
    assert boosting.models_needed(0.1, 0.01) == 2764  # ⌈600 log 100⌉
    assert boosting.models_needed(1, 1) == 0
    assert boosting.clamped_edge(0.6, 0.5, 0.5) == F(1, 3)  # tanh(artanh(3/5)/2)
    assert boosting.clamped_edge(0.6, 0.25, 0.5) == F(1, 4)
    assert boosting.clamped_edge(0, 0, 0) == 0
    expected = mp.tanh(mp.atanh(0.5) / 4)
    assert close(boosting.clamped_edge(0.5, 0.5, 0.25, digits=100), expected, 1e-100)
    assert close(boosting.rescaled([[3, 0]], digits=100)[0][1], 1 / (1 + mp.e), 1e-100)


@forall(pairs(zeros=False, count=4).filter(lambda laws: len(laws[0]) > 1), examples=30)
def test_mentoring_is_one_round_of_boosting(laws):
    targets, weights = laws[2:], law("1/3 2/3")
    pis = [mentor(p, q, "odds=3") for p, q in zip(laws[:2], targets, strict=True)]
    value, limit = boosting.mentoring_loss(pis, targets, [[0], [1]], weights, digits=90)
    assert value == sum(weights[i] * (1 / pis[i][i] - 1) for i in (0, 1))
    ratios = [
        [real(x / y) for x, y in zip(*rows, strict=True)] for rows in zip(pis, targets, strict=True)
    ]
    k = max(max(row) / min(row) for row in ratios)
    expected = 0
    for i in (0, 1):
        for j in set(range(len(laws[0]))) - {i}:
            edge = mp.log(ratios[i][i] / ratios[i][j]) / mp.log(k) if k > 1 else 0
            odds = real(weights[i] * targets[i][j] / targets[i][i])
            expected += odds * ((1 - edge) * k + (1 + edge) / k) / 2
    assert close(limit, expected, 1e-89)
    assert value <= limit + F(1, 10**80)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Ensemble([], GOOD), "^logits must hold at least one model, .* tokens$"),
        (lambda: Ensemble(3, GOOD), "^logits must be a list"),
        (lambda: Ensemble([3], GOOD), r"^logits\[0\] must be a list"),
        (lambda: Ensemble([[[]]], GOOD), r"^logits\[0\]\[0\] is empty$"),
        (lambda: Ensemble([[[1, 0]], [[1, 0, 0]]], [[0]]), "^logits must hold"),
        (lambda: Ensemble([[[1, 0], [1]]], GOOD), "rows of equal length$"),
        (lambda: Ensemble([[[0, 0]]], [[0]]), r"^logits\[0\] is 0 everywhere"),
        (lambda: Ensemble([[[1, -1]]], [[0]]), "^a model has an edge of 1, .* boost$"),
        (lambda: Ensemble(LOGITS, []), "^the sample is empty$"),
        (lambda: Ensemble(LOGITS, 3), "^good must be a list"),
        (lambda: Ensemble(LOGITS, [0, 1]), "^good must be a list"),
        (lambda: Ensemble(LOGITS, [[0]]), "^there are 1 examples but 2 rows$"),
        (lambda: Ensemble(LOGITS, [[0], []]), "^each example needs some, not all, of the 3"),
        (lambda: Ensemble(LOGITS, [[0], [3]]), "^each example needs"),
        (lambda: Ensemble(LOGITS, [[0], [0, 1, 2]]), "^each example needs"),
        (lambda: Ensemble(LOGITS, GOOD, [1]), "^there are 2 examples but 1 weights$"),
        (lambda: Ensemble(LOGITS, GOOD, []), "^weights is empty$"),
        (lambda: Ensemble([[[1, 1]]], [[0]]).distributions(), "^every edge is 0, .* ensemble$"),
        (lambda: Ensemble([[[1, 1]]], [[0]]).largest_margin, "^every edge is 0"),
        (lambda: Ensemble(LOGITS, GOOD).error(1), "^the bound needs a margin ≤ 0.1135"),
        (lambda: Ensemble(LOGITS, GOOD).error([]), "^the margin must be a number"),
        (lambda: Ensemble(LOGITS, GOOD).mentored_error([2]), "^there are 2 examples but 1 odds$"),
        (lambda: Ensemble(LOGITS, GOOD).mentored_error(2), "^odds must be a list"),
        (lambda: Ensemble(LOGITS[:1], GOOD).mentored_error([2, 2]), "^this needs two .* above 0$"),
        (lambda: Ensemble([[[1, 0]], [[0, 1]]], [[0]]).mentored_error([2]), "^this needs two"),
        (lambda: Ensemble([[[1, 0]], [[1, 1]]], [[0]]).mentored_error([2]), "^this needs two"),
        (lambda: boosting.rescaled([]), "^logits must hold at least one row"),
        (lambda: boosting.best_order(LOGITS * 4, GOOD), "^at most 7 models"),
        (lambda: boosting.models_needed(0, 0.1), "^the edge and the error must be above 0$"),
        (lambda: boosting.models_needed(0.1, 0), "^the edge and the error must be above 0$"),
        (lambda: boosting.models_needed(2, 0.1), "^edge must be between 0 and 1"),
        (lambda: boosting.models_needed(0.1, 2), "^error must be between 0 and 1"),
        (lambda: boosting.clamped_edge(1, 0, 0), "^an edge of 1 leaves nothing to boost$"),
        (lambda: boosting.clamped_edge(0, 0, 2), "^share must be between 0 and 1"),
        (lambda: boosting.swap_limit(-2, 0), "^an edge must be between -1 and 1"),
        (lambda: boosting.swap_limit(0, -2), "^an edge must be between -1 and 1"),
        (
            lambda: boosting.mentoring_loss([P], [Q], [[0, 1]]),
            "^this needs exactly one .* example$",
        ),
        (
            lambda: boosting.mentoring_loss([[1, 0, 0, 0]], [Q], [[0]]),
            "^pis and targets .* tokens$",
        ),
        (lambda: boosting.mentoring_loss([[0.5, 0.5]], [Q], [[0]]), "^pis and targets"),
        (lambda: boosting.mentoring_loss([[1, 1]], [Q], [[0]]), "^the probabilities of pis sum"),
        (lambda: boosting.mentoring_loss([P], 3, [[0]]), "^targets must be a list"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with refused(message):
        call()
