"""Secure aggregation on plain arrays. `tests/consortium` has it in jobs, and between real processes."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from causes import refused
from keys import give_keys
from wiretap import assert_is_noise, without_pairs_masks

from octjax.federation.core import masks
from octjax.federation.core.aggregator import Aggregator
from octjax.federation.core.fixed_point import add_up, decode, encode, narrowed, widened
from octjax.federation.core.masks import Masks, Unmasked
from octjax.federation.core.messages import (
    Cohort,
    ConfirmIns,
    KeysIns,
    MaskStep,
    Refusal,
    SumsIns,
    SumsRes,
    UnmaskIns,
    from_bytes,
    to_bytes,
)
from octjax.federation.core.summing import Summation
from octjax.federation.network.identity import OWN, Identity, known_fingerprints, make_key, parse_fingerprints
from octjax.federation.network.kits import Kit

SITES = tuple("ABCDE")
VALUES = {site: np.random.default_rng(n).normal(size=5) for n, site in enumerate(SITES)}
CHANGES = np.arange(2**16, dtype=np.uint32) % 7  # as regular as can be


class Sites:
    """Sites that add up `VALUES` and `CHANGES`. Each in `failing` answers nothing from that step on."""

    def __init__(self, folder):
        self.folder, self.failing, self.gone, self.asked, self.sent = folder, {}, set(), {}, {}
        self.kits = {x: Kit(give_keys(folder / x, x), x, None, SITES, {}) for x in SITES}
        self.aggregators = {}
        for site in SITES:
            self.start(site)

    def start(self, site, kit=None, fingerprints=None):
        signer = Identity(kit := kit or self.kits[site], fingerprints or {}, SITES)
        own = Masks(signer, "job", SITES, Unmasked(kit.path / "unmasked"))
        self.aggregators[site] = Aggregator(masked=True, masks=own)

    def answer(self, site, request):
        aggregator, request = self.aggregators[site], from_bytes(type(request), to_bytes(request))
        if isinstance(request, MaskStep):
            return aggregator.mask_step(request)
        return SumsRes(aggregator.summand({"x": VALUES[site]}, request.cohort, {"changes": CHANGES}))

    def exchange(self, requests):
        replies, faults = {}, {}
        for site, request in requests.items():
            self.asked[site, request.verb] = request
            self.gone |= {site} if self.failing.get(site) == request.verb else set()
            try:
                if site in self.gone:
                    raise Refusal("it is gone")
                reply = from_bytes(request.reply_type(), to_bytes(self.answer(site, request)))
                self.sent[site, request.verb] = replies[site] = reply
            except Refusal as error:
                faults[site] = str(error)
        return replies, faults

    def total(self, sites=SITES, record="coordinator", **options):
        summation = Summation(self.exchange, Unmasked(self.folder / record), **options)
        total, self.faults = summation.total(dict.fromkeys(sites, SumsIns())), summation.faults
        return total

    def verbs(self):
        return {verb for _, verb in self.sent}


@pytest.fixture
def sites(tmp_path):
    return Sites(tmp_path)


def test_fixed_point_adds_exactly_in_any_order():
    values = np.random.default_rng(0).normal(size=(7, 200)) * 10.0 ** np.linspace(-2, 15, 200)
    exact = [float(sum(map(Fraction, column))) for column in values.T]
    one, other = (add_up(encode({"x": x}, 7) for x in rows)["x"] for rows in (values, values[::-1]))
    assert np.array_equal(one, other)
    np.testing.assert_allclose(decode({"x": one})["x"], exact, rtol=2**-52, atol=2**-61)
    for value in np.nan, np.inf, 2.0**60:
        with refused("not-finite"):
            encode({"x": value}, 7)


def test_a_measurements_sums_keep_their_digits_in_any_unit():
    values = np.array([[3.1e-20, -(8.4e9**2), 7.7e30], [1.2e-20, 2.0, 1e28]])
    total = decode(add_up(encode({"x": widened(x)}, 2) for x in values))["x"]
    np.testing.assert_allclose(narrowed(total), values.sum(axis=0), rtol=1e-12)


@pytest.mark.parametrize("step", [None, "keys", "shares", "sums", "confirm", "unmask"])
def test_the_total_is_the_plain_one_wherever_two_sites_drop_out(sites, step):
    sites.failing = {"B": step, "E": step}
    total, summed = sites.total(), "ACD" if step in ("keys", "shares", "sums") else "ABCDE"
    assert total.sites == list(summed) and set(sites.faults) == set(SITES) - set(summed)
    plain = decode(add_up(encode({"x": VALUES[site]}, 5) for site in summed))
    assert np.array_equal(total.values["x"], plain["x"])
    assert np.array_equal(total.values["changes"], len(summed) * CHANGES)


def test_a_recorded_message_looks_like_noise_and_so_does_its_difference_from_the_next(sites):
    sites.total()
    first = sites.sent["A", "sums"].summand["changes"]
    sites.total()
    for words in first, first - sites.sent["A", "sums"].summand["changes"]:
        assert_is_noise(words, CHANGES)
    with pytest.raises(AssertionError):
        assert_is_noise(CHANGES, CHANGES[::-1])


def test_a_message_that_comes_after_its_site_was_dropped_reveals_nothing(sites):
    sites.failing = {"E": "sums"}
    sites.total()
    late = sites.answer("E", sites.asked["E", "sums"]).summand
    own_seed = sites.aggregators["E"].masks._secrets.own

    # The coordinator has been given E's key for its pairs, and takes those masks off.
    given = [sites.sent[site, "unmask"] for site in "ABCD"]
    late = without_pairs_masks(late, "E", sites.asked["A", "shares"].keys, given)
    assert_is_noise(late["changes"], CHANGES)

    # It asks for the shares of E's own mask, as if E had been in time.
    for site, request in [(x, y) for x in "ABCD" for y in (ConfirmIns(SITES), sites.asked[x, "unmask"])]:
        with refused("refused"):
            sites.answer(site, request)
    masks._apply(late, [(own_seed, True)])  # Only that seed was missing.
    assert np.array_equal(late["changes"], CHANGES)


@pytest.mark.parametrize(("asked", "spare", "summed"), [("ABC", None, None), ("ABCDE", 0, "ABDE")])
def test_nothing_is_unmasked_over_too_few_sites_and_the_others_may_begin_again(sites, asked, spare, summed):
    sites.failing = {"C": "sums"}
    total = sites.total(asked, spare=spare)
    if summed:
        assert total.sites == list(summed) and total.cohort.fewest == 4
    else:
        assert total is None and sites.verbs() == {"keys", "shares", "sums"}


def test_sites_refuse_a_coordinator_that_asks_for_too_few_or_tells_them_different_things(sites):
    def masked():
        sites.failing, sites.gone = dict.fromkeys(SITES, "confirm"), set()
        sites.total()

    masked()
    keys = {site: sites.answer(site, KeysIns(SumsIns.purpose)) for site in SITES}
    for site, names, fewest in ("A", ("A", "B"), 2), ("B", SITES, 2):
        cohort = Cohort(SumsIns.purpose, names, fewest)
        with refused("refused", "too few"):
            sites.answer(
                site, replace(sites.asked[site, "shares"], cohort=cohort, keys={x: keys[x] for x in names})
            )
    masked()
    with refused("refused", "too few"):
        sites.answer("A", ConfirmIns(("A", "B")))
    told = {"B": SITES, "C": SITES, "D": SITES[:4]}
    signatures = {site: sites.answer(site, ConfirmIns(names)).signature for site, names in told.items()}
    with refused("bad-key"):
        sites.answer("B", UnmaskIns(signatures))
    with refused("refused", "too few"):
        sites.answer("C", UnmaskIns({site: signatures[site] for site in "BC"}))


def test_a_sum_that_was_unmasked_is_never_unmasked_over_other_sites_even_after_restarts(sites):
    first = sites.total("ABCD")
    for site in SITES:
        sites.start(site)
    again = sites.total()
    assert again.sites == first.sites and np.array_equal(again.values["x"], first.values["x"])
    sites.sent.clear()
    assert sites.total("ABC") is None and sites.total("ABC", record="forgetful") is None
    assert sites.verbs() == {"keys"}


def test_a_site_refuses_a_round_in_which_the_others_count_for_nothing(sites):
    share = sites.aggregators["A"].share
    assert share("A", 10, Cohort(sizes={"A": 10, "B": 30})) == 0.25
    for sizes in {"A": 10, "B": 0}, {"A": 1e9, "B": 30}, {}:
        with refused("refused"):
            share("A", 10, Cohort(sizes=sizes))


@pytest.mark.parametrize("forger", ["coordinator", "stranger", "organiser"])
def test_nobody_can_stand_in_for_a_site(sites, tmp_path, forger):
    """The coordinator has a certificate in its own name, and the organiser could have kept the site's."""
    name, root = {"coordinator": ("coordinator", "octjax"), "stranger": ("C", "other")}.get(
        forger, ("C", "octjax")
    )
    if forger == "organiser":
        for site in SITES:
            sites.start(site, fingerprints={x: make_key(kit) for x, kit in sites.kits.items()})
    sites.start("C", Kit(give_keys(tmp_path / forger / "kit", name, root), "C", None, SITES, {}))
    assert sites.total() is None and "sums" not in sites.verbs()
    assert ("fingerprint" if forger == "organiser" else "not signed") in sites.faults["A"]


def test_a_sites_new_key_is_refused_until_its_fingerprint_is_given(sites):
    sites.total()
    assert known_fingerprints(sites.kits["A"]) == {site: make_key(kit) for site, kit in sites.kits.items()}
    (sites.kits["C"].keys / OWN).unlink()
    sites.start("C")
    assert sites.total() is None
    given = {site: make_key(kit).upper().replace("-", " ") for site, kit in sites.kits.items()}
    for site in SITES:
        sites.start(site, fingerprints=given)
    assert sites.total().sites == list(SITES)
    with refused("refused", "C, D, E"):
        sites.start("A", fingerprints={"B": given["B"]})
    for texts in ["Z=" + given["B"]], ["B=12ab"], "B", [f"B={given['B']}", f"B={given['C']}"]:
        with refused("bad-option"):
            parse_fingerprints(texts, sites.kits["A"])
