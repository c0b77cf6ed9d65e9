import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate

from gammatpc_jax.cli.verbs import command
from gammatpc_jax.io.megalib import read_megalib
from gammatpc_jax.io.sites import read_sites
from gammatpc_jax.sites import Sites, default_sigma_keV
from gammatpc_jax.telescope import likelihood as terms
from gammatpc_jax.telescope.cross_sections import attenuation_per_mm
from gammatpc_jax.telescope.photons import Source, simulate_photons
from gammatpc_jax.telescope.scattering import PAIR
from gammatpc_jax.telescope.sequencing import sequence, sequence_file
from trackjax import ragged
from trackjax.errors import InputError

NO_ESCAPE = terms.Assumptions(threshold_keV=0.0, wall_mm=np.inf, outliers=0.001, escape_worth=0.05)


def observed(energy_keV, count):
    """Returns photons, and their sites in the true order with the default errors."""
    photons = simulate_photons(jax.random.key(7), Source(energy_keV, 35.0, 110.0), count)
    photons, rng = photons.select(np.flatnonzero(np.diff(photons.offsets))), np.random.default_rng(7)
    deposit_keV = rng.normal(photons.energy_keV, default_sigma_keV(photons.energy_keV))
    return photons, Sites(photons.offsets, np.arange(len(photons)), rng.normal(photons.xyz_mm, 0.35), deposit_keV)


@pytest.fixture(scope="module")
def line():
    return observed(1000.0, 1500)


def chosen(line, least, most, *, contained=True):
    counts = np.diff(line[0].offsets)
    return np.flatnonzero((counts >= least) & (counts <= most) & ((line[0].escaped_keV == 0) == contained))


def first_two_right(sites, ordering):
    return (ordering.order[sites.offsets[:-1]] == 0) & (ordering.order[sites.offsets[:-1] + 1] == 1)


def assert_well_formed(sites, ordering):
    expected = np.arange(len(sites.energy_keV)) - sites.offsets[ragged.owners(sites.offsets)]
    np.testing.assert_array_equal(ordering.order[np.lexsort((ordering.order, ragged.owners(sites.offsets)))], expected)
    assert all(np.isfinite(field).all() for field in ordering)
    assert all(((each >= 0) & (each <= 1)).all() for each in (ordering.probability, ordering.escape_probability))


def test_contained_photons_are_ordered_with_an_honest_probability(line):
    sites = line[1].select(chosen(line, 3, 99))
    ordering = sequence(sites)
    right = first_two_right(sites, ordering)
    assert_well_formed(sites, ordering)
    assert right.mean() > 0.96
    assert ordering.probability.mean() == pytest.approx(right.mean(), abs=0.025)
    assert right[ordering.probability > 0.99].mean() > 0.99 and ordering.probability[~right].mean() < 0.8
    assert (ordering.escape_probability > 0.5).mean() < 0.03


def test_escaped_photons_are_flagged_and_get_their_energy_back(line):
    sites = line[1].select(chosen(line, 3, 8, contained=False))
    ordering = sequence(sites, escape_worth=1)
    right = first_two_right(sites, ordering)
    assert right.mean() > 0.8 and (ordering.escape_probability > 0.5).mean() > 0.9
    pulls = (ordering.energy_keV - 1000)[right] / ordering.sigma_keV[right]
    assert np.median(np.abs(ordering.energy_keV[right] - 1000)) < 25 and 0.55 < (np.abs(pulls) < 1).mean() < 0.8


@jax.jit
def log_likelihood_of(xyz_mm, deposit_keV):
    """One contained order at a time, with no search: `[sites, 3, ...]` and `[sites, ...]`."""
    variance_mm2 = jnp.full_like(xyz_mm[0], 0.35**2)
    deposits = [terms.Energy(keV, jnp.maximum(0.1 * keV, 0.15**2)) for keV in deposit_keV]
    steps = [terms.step_between(a, b, 2 * variance_mm2) for a, b in itertools.pairwise(xyz_mm)]
    photon = deposits[-1]._replace(keV=jnp.maximum(deposits[-1].keV, 1))
    total = terms.log_absorption(photon.keV, NO_ESCAPE) + terms.log_flight(
        terms.medium_at(photon.keV, NO_ESCAPE), steps[-1]
    )
    for site in range(len(xyz_mm) - 2, 0, -1):
        scatter = terms.scatter_into(photon, deposits[site])
        corner = terms.corner_between(steps[site - 1], steps[site], (variance_mm2,) * 3)
        before, after = (terms.medium_at(keV, NO_ESCAPE) for keV in (scatter.before.keV, photon.keV))
        kinks = before.kinks_per_mm * steps[site - 1].length_mm + after.kinks_per_mm * steps[site].length_mm
        total += jnp.log(terms.interior_rate(scatter, corner, kinks, after.kink_rad2, NO_ESCAPE))
        total += terms.log_flight(before, steps[site - 1])
        photon = terms.refined(scatter, corner, NO_ESCAPE)
    scatter, depth_mm = terms.scatter_into(photon, deposits[0]), terms.least_depths_mm(xyz_mm.swapaxes(0, 1))[:, 0]
    total += jnp.log(terms.end_rate(scatter, NO_ESCAPE)) + terms.log_source(scatter.before.keV)
    return total + terms.log_entry(scatter, steps[0], depth_mm, NO_ESCAPE)


def test_the_search_finds_what_trying_every_order_finds():
    soft = observed(250.0, 1500)  # Many orders compete at this energy.
    sites, orders = soft[1].select(chosen(soft, 5, 5)), np.array(list(itertools.permutations(range(5))))
    xyz_mm, deposit_keV = sites.xyz_mm.reshape(-1, 5, 3)[:, orders], sites.energy_keV.reshape(-1, 5)[:, orders]
    every = np.asarray(log_likelihood_of(xyz_mm.transpose(2, 3, 0, 1), deposit_keV.transpose(2, 0, 1)))
    by_pair = jax.nn.softmax(every.reshape(len(sites), 20, 6).max(axis=2), axis=1)
    ordering = sequence(sites, wall_mm=np.inf)
    same = (np.argsort(ordering.order.reshape(-1, 5), axis=1) == orders[every.argmax(axis=1)]).all(axis=1)
    assert len(sites) > 100 and same.mean() > 0.98
    assert np.quantile(np.abs(ordering.probability - by_pair.max(axis=1)), 0.95) < 0.01


@pytest.mark.parametrize("energy_keV", [150.0, 1000.0])
def test_the_rates_match_the_tabulated_cross_sections(energy_keV):
    after_keV = np.linspace(energy_keV / (1 + 2 * energy_keV / 511), energy_keV, 200)
    scatter = terms.scatter_into(terms.Energy(after_keV, 0.0), terms.Energy(energy_keV - after_keV, 0.0))
    per_mm = integrate.simpson(np.asarray(terms.klein_nishina_per_mm_keV(scatter, scatter.cosine)), x=after_keV)
    tabulated, medium = attenuation_per_mm(energy_keV), terms.medium_at(jnp.float32(energy_keV), NO_ESCAPE)
    np.testing.assert_allclose([per_mm, medium.sites_per_mm], [tabulated.compton, tabulated.depositing], rtol=0.03)
    np.testing.assert_allclose(medium.kinks_per_mm, tabulated.rayleigh, rtol=0.05)


def test_rows_neighbours_and_the_origin_do_not_matter(line):
    sites = line[1].select(np.flatnonzero(np.diff(line[1].offsets) <= 8)[:200])
    whole, rng = sequence(sites), np.random.default_rng(0)
    events = rng.permutation(len(sites))[:70]
    part, (offsets, rows) = sites.select(events), ragged.select(sites.offsets, events)
    rank = rng.random(len(rows))
    shuffled = part.in_order(rank)
    moved = sequence(dataclasses.replace(shuffled, xyz_mm=shuffled.xyz_mm + np.array([3e7, -2e6, 5e5])))
    np.testing.assert_array_equal(moved.order, whole.order[rows][np.lexsort((rank, ragged.owners(offsets)))])
    np.testing.assert_allclose(moved.probability, whole.probability[events], atol=2e-3)


def test_directions_and_each_sites_own_errors_are_used():
    soft = observed(300.0, 3000)
    events, rng = chosen(soft, 3, 5), np.random.default_rng(1)
    photons, sites = soft[0].select(events), soft[1].select(events)

    def share_right(**changes):
        return first_two_right(sites, sequence(dataclasses.replace(sites, **changes))).mean()

    direction, cone68_deg = rng.normal(photons.direction, 0.2), np.full(len(sites.energy_keV), 18.0)
    assert share_right(direction=direction, cone68_deg=cone68_deg) > share_right() + 0.04
    assert share_right(direction=0 * direction, cone68_deg=cone68_deg) == pytest.approx(share_right(), abs=0.005)
    sigma_mm = np.broadcast_to([0.05, 0.05, 6.0], sites.xyz_mm.shape)
    xyz_mm = rng.normal(photons.xyz_mm, sigma_mm)
    assert share_right(xyz_mm=xyz_mm, sigma_mm=sigma_mm) > share_right(xyz_mm=xyz_mm) + 0.03


def test_a_known_threshold_makes_up_for_lost_sites(line):
    sites = line[1].select(chosen(line, 3, 99))
    sites = sites.where(sites.energy_keV > 20)
    sites = sites.select(np.flatnonzero((np.diff(sites.offsets) >= 3) & (np.diff(sites.offsets) <= 8)))
    told, untold = (first_two_right(sites, sequence(sites, threshold_keV=keV)).mean() for keV in (20, 0))
    assert told > untold + 0.03


def test_a_contained_pair_is_not_taken_for_a_sure_compton_event():
    photons, sites = observed(3000.0, 4000)
    is_pair = (photons.process[photons.offsets[:-1]] == PAIR) & (photons.escaped_keV == 0)
    pairs = sites.select(np.flatnonzero(is_pair & (np.diff(photons.offsets) <= 16)))
    assert len(pairs) > 15 and (sequence(pairs).probability < 0.6).mean() > 0.85


def test_crowded_events_keep_their_first_two_sites(line):
    sites, rng = line[1].select(chosen(line, 7, 10)[:31]), np.random.default_rng(2)
    pieces = np.ones(len(sites.energy_keV), int)
    pieces[sites.offsets[1:] - 1] = [9_990, *[20] * 30]  # The last site falls apart.
    xyz_mm, energy_keV = np.repeat(sites.xyz_mm, pieces, axis=0), np.repeat(sites.energy_keV / pieces, pieces)
    offsets = ragged.offsets_from_counts(pieces)[sites.offsets]
    crowded = Sites(offsets, sites.event, rng.normal(xyz_mm, 0.05), energy_keV)
    ordering = sequence(crowded)
    assert_well_formed(crowded, ordering)
    assert first_two_right(crowded, ordering).mean() > 0.9


SITE = st.tuples(
    *[st.sampled_from([0.0, 1e-9, 30.0, -200.0, 1e9])] * 3,
    st.sampled_from([-50.0, 0.0, 1e-6, 5.0, 511.0, 1022.0, 1e5, 1e12]),
    st.sampled_from([0.0, 0.05, 5.0, 1e6]),
)


@given(st.lists(st.lists(SITE, max_size=5), min_size=1, max_size=30), st.sampled_from([0.0, 200.0]), st.booleans())
def test_odd_sites_give_a_whole_order_and_no_nan(events, threshold_keV, directed):
    rows = np.reshape([site for event in events for site in event], (-1, 5))
    offsets = ragged.offsets_from_counts([len(event) for event in events])
    errors = np.repeat(rows[:, 4:], 3, axis=1), rows[:, 4]
    sites = Sites(offsets, np.arange(len(events)), rows[:, :3], rows[:, 3], *errors, rows[:, :3] if directed else None)
    assert_well_formed(sites, sequence(sites, threshold_keV=threshold_keV))
    assert all(np.isfinite(field).all() for field in sequence(sites, method="classic"))


def test_events_of_no_site_one_and_two():
    xyz_mm = np.array([[0.0, 0, 0], [0, 0, 0], [0, 0, 20], [0, 0, 0], [0, 0, 20]])
    sites = Sites(np.array([0, 0, 1, 3, 5]), np.arange(4), xyz_mm, np.array([80.0, 110, 20, 170, 330]))
    ordering = sequence(sites, wall_mm=np.inf)
    assert ordering.order.tolist() == [0, 1, 0, 1, 0] and ordering.probability[:2].tolist() == [0, 1]
    # A 130 keV photon cannot leave 110 keV in a scatter, but a 500 keV one can leave either 170 or 330.
    assert sequence(sites, method="classic").order.tolist() == [0, 1, 0, -1, -1]
    assert sequence(sites, method="classic", keep_ambiguous=True).order.tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("name", ["cosipy_crab10sec", "ObsTime_1sec_complete.inc1.id1"])
def test_the_classic_method_gives_revans_orders_and_scores(reference, name):
    theirs = read_megalib(reference / "megalib" / f"{name}.tra.gz")
    counts, ours = np.diff(theirs.sites.offsets), sequence(theirs.sites, method="classic", max_sites=7)
    # The files keep six digits, which leaves a score near zero with fewer.
    np.testing.assert_allclose(ours.scores[counts >= 3], theirs.scores[counts >= 3], rtol=0.01, atol=1e-6)
    ambiguous = (counts == 2) & (theirs.scores[:, 0] > 0)
    np.testing.assert_array_equal(ours.order, np.where(np.repeat(ambiguous, counts), -1, theirs.order))
    accepted = sequence(theirs.sites, method="classic").probability > 0
    np.testing.assert_array_equal(accepted, (counts > 0) & (counts <= 5) & ~ambiguous)


@pytest.mark.parametrize(
    "option", [{"method": "best"}, {"beam_width": 5}, {"max_sites": 12}, {"wall_mm": np.nan}, {"threshold_keV": -1}]
)
def test_bad_options_are_named(line, option):
    with pytest.raises(InputError, match=next(iter(option))):
        sequence(line[1], **option)


@pytest.fixture
def table(line):
    """Shuffled rows, with the true order in a column of the same name as ours."""
    sites = line[1].select(chosen(line, 3, 5)[:40])
    owner = ragged.owners(sites.offsets)
    columns = {"order": np.arange(len(owner)) - sites.offsets[owner], "event": [f"photon {event}" for event in owner]}
    columns |= dict(zip(("x_mm", "y_mm", "z_mm"), sites.xyz_mm.T, strict=True)) | {"energy_keV": sites.energy_keV}
    return pl.DataFrame(columns | {"note": "a, b"}).sample(fraction=1, shuffle=True, seed=0)


def test_the_command_returns_each_row_in_its_place(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table.write_csv("sites.csv")
    assert command.main(["sequence", "sites.csv", "--out=ordered.csv"]) == 0
    assert command.main(["sequence", "sites.csv", "--out=ordered.tra.gz"]) == 0
    assert command.main(["sequence", "ordered.tra.gz", "--out=again.csv"]) == 0
    ordered, again = pl.read_csv("ordered.csv"), pl.read_csv("again.csv")
    assert ordered[:, : table.width].equals(table.rename({"order": "input_order"}))
    assert (ordered["order"] == ordered["input_order"]).mean() > 0.9
    assert ordered["incident_keV"].median() == pytest.approx(1000, abs=10)
    ordered, again = (each.sort("event", "order") for each in (ordered, again))
    np.testing.assert_allclose(again["x_mm"], ordered["x_mm"], atol=1e-4)


def test_a_heads_file_serves_and_its_rows_with_no_signal_are_not_sites(table, tmp_path):
    heads = table.rename({f"{axis}_mm": f"head_{axis}_mm" for axis in "xyz"}).with_columns(status=pl.lit("ok"))
    blank = heads[:2].with_columns(
        status=pl.Series(["empty", "no_signal"]), event=pl.Series([heads["event"][0], "none"])
    )
    pl.concat([blank.with_columns(head_x_mm=pl.lit(np.nan)), heads]).write_csv(tmp_path / "heads.csv")
    table.write_csv(tmp_path / "sites.csv")
    for name in ("heads", "sites"):
        sequence_file(tmp_path / f"{name}.csv", tmp_path / f"{name}_ordered.csv")
    from_heads, from_sites = (pl.read_csv(tmp_path / f"{name}_ordered.csv")["order"] for name in ("heads", "sites"))
    assert from_heads.to_list() == [-1, -1, *from_sites]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (pl.col("^._mm$") / 1000, "in metres"),
        (pl.col("^._mm$") / 10, "in centimetres"),
        (pl.col("energy_keV") / 1000, "in MeV"),
        (pl.col("energy_keV") * 1000, "in eV"),
        (pl.lit(0.1).alias("sigma_x_mm"), "missing column sigma_y_mm, sigma_z_mm"),
        (pl.lit(-1).alias("sigma_keV"), "sigma_keV is negative"),
    ],
)
def test_bad_tables_are_refused_with_the_cause(table, tmp_path, change, message):
    table.with_columns(change).write_csv(tmp_path / "sites.csv")
    with pytest.raises(InputError, match=message):
        read_sites(tmp_path / "sites.csv")
    if message.startswith("in "):
        assert len(read_sites(tmp_path / "sites.csv", check_units=False)) == 40
