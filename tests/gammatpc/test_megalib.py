import dataclasses
import gzip
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gammatpc_jax.io.megalib import is_megalib_name, read_megalib, write_evta, write_tra
from gammatpc_jax.sites import Ordering, Sites
from trackjax import ragged
from trackjax.errors import InputError

EVTA = """Type EVTA
Version 200

SE
ID 7
TI 1835478000.004037857
HT 5;1.0;2.0;-3.0;100.5;0.01;0.02;0.03;1.5
HT 5;  4.0;  5.0;  6.0; 200.25;0.01;0.02;0.03;2.5
SE
ID 9
TI 1835478000.5
BD veto
HT 5;0;0;1;50;0.1;0.1;0.1;1
EN

TE 1835478001
"""
TRA = """Type tra
Version 1

SE
ET CO
ID 1
TI 0.25
SQ 2
CT 0.5 0.75
TE 100
CE 300 3   100 2
CD 1 2 3   0.1 0.1 0.1   4 5 6   0.2 0.2 0.2   0 0 0   0 0 0
CH 0 1 2 3 100 0 0.1 0.1 0.1 2 1e+15
CH 1 4 5 6 300 0 0.2 0.2 0.2 3 1e+15
SE
ET PA
ID 2
TI 0.5
PE 900 1 0 0 1
PP 800 1 0 1 0
SE
ET PH
ID 3
TI 1e0
PE 250
PP 7 8 9
PW 0
EN
"""
SIM = """Type       SIM
Version    101
SE
ID 1 12
TI 0.000000001
ED 300
IA INIT  1; 0;0;0.0;0;0;50;0;0;0;0;0;0;0;0;1;0;0;-1;1;0;0;300
HTsim 5;   1.00000;   2.00000;   3.00000; 120.00000;1.5e-09;2;3
HTsim 5;  -1.00000;  -2.00000;  -3.00000; 180.00000;2.5e-09;4
EN
TS 12
"""


@pytest.fixture
def read(tmp_path):
    def read(content, name="events.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_megalib(tmp_path / name)

    return read


def assert_same(one, other):
    np.testing.assert_equal(dataclasses.asdict(one), dataclasses.asdict(other))


def test_evta(read, caplog):
    events = read(EVTA)
    sites = events.sites
    assert (events.format, events.order, events.cut_short, caplog.text) == ("evta", None, False, "")
    assert sites.offsets.tolist() == [0, 2, 3] and sites.event.tolist() == [7, 9]
    assert sites.time_ns.tolist() == [1835478000004037857, 1835478000500000000]
    assert sites.energy_keV.tolist() == [100.5, 200.25, 50] and sites.sigma_keV.tolist() == [1.5, 2.5, 1]
    np.testing.assert_allclose([sites.xyz_mm[0], sites.sigma_mm[0]], [[10, 20, -30], [0.1, 0.2, 0.3]])
    assert events.is_bad.tolist() == [False, True]


def test_sim(read):
    events = read(SIM)
    assert events.format == "sim" and events.sites.sigma_mm is None and events.sites.time_ns.tolist() == [1]
    assert events.sites.xyz_mm.tolist() == [[10, 20, 30], [-10, -20, -30]]
    assert events.sites.energy_keV.tolist() == [120, 180]
    assert_same(read(re.sub(r";\d\.5e-09.*", "", SIM)), events)  # Version 100.


def test_tra(read):
    events = read(TRA)
    assert events.event_type.tolist() == ["CO", "PA", "PH"] and events.sites.offsets.tolist() == [0, 2, 2, 3]
    assert events.order.tolist() == [0, 1, 0] and events.sites.direction is None
    assert events.sites.xyz_mm.tolist() == [[10, 20, 30], [40, 50, 60], [70, 80, 90]]
    assert events.sites.sigma_keV.tolist() == [2, 3, 5]  # The last is the default.
    np.testing.assert_equal(events.scores, [[0.5, 0.75], [np.nan] * 2, [np.nan] * 2])
    np.testing.assert_equal(events.energy_keV, [400, np.nan, 250])
    assert_same(read(re.sub(r"CH.*\n", "", TRA)), events)
    assert_same(read(re.sub(r"(CH 0.*\n)(CH 1.*\n)", r"\2\1", TRA)), events)


@pytest.mark.parametrize("text", [EVTA, TRA, SIM], ids=["evta", "tra", "sim"])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: b"\xef\xbb\xbf" + text[text.index("SE") :].replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace(" ", "\t").replace("\n", " \n\n").rstrip(),
        lambda text: text + "FT START\nSEVERAL NOTES\nINPUT 3\nID of the run\nFT STOP\n",
        lambda text: text.replace("\nTI", "\nCC caf\xe9\nTI").encode("latin-1"),
    ],
    ids=["bom-crlf-headerless", "cr", "gzip", "white space", "footer", "comment"],
)
def test_other_spellings_read_alike(read, text, change):
    assert_same(read(change(text)), read(text))


def test_gampys_missing_semicolon_and_version_201(read):
    assert_same(read(EVTA.replace("100.5;", "100.5 ")), read(EVTA))
    timed = re.sub(r"(HT(?:[^;]*;){5})(.*)", r"\g<1>1e-9;\2;1e-10", EVTA).replace("Version 200", "Version 201")
    assert_same(read(timed), read(EVTA))


def test_hits_without_energy_are_left_out(read, caplog):
    assert read(EVTA.replace("100.5", "-0.5")).sites.energy_keV.tolist() == [200.25, 50]
    assert "1 hits with no positive energy" in caplog.text


def test_a_tra_file_cut_anywhere_gives_only_whole_events(read, caplog):
    whole, counts = read(TRA).sites, []
    for size in [*range(TRA.index("CH 1"), TRA.index("ET PA"), 2), *range(TRA.index("PE 250"), TRA.index("EN"), 2)]:
        events = read(TRA[:size])
        assert events.cut_short and f"{len(events)} events were read" in caplog.messages[-1]
        for name in ("offsets", "event", "xyz_mm", "energy_keV"):
            np.testing.assert_equal(getattr(events.sites, name), getattr(whole.select(np.arange(len(events))), name))
        assert len(events) >= TRA[:size].count("SE\n") - 1
        counts.append(len(events))
    assert set(counts) == {0, 1, 2, 3}


def test_a_list_of_hits_that_stops_within_a_line_loses_that_event(read):
    assert len(read(EVTA[: EVTA.index("EN")])) == 2
    assert len(read(EVTA[: EVTA.index("EN") - 1])) == 1


def test_a_gzip_stream_that_is_cut_short(read, caplog):
    text = "".join(f"SE\nID {i}\nHT 5;{i};0;0;9;1;1;1;1\nHT 5;0;{i};0;9;1;1;1;1\n" for i in range(2000))
    packed = gzip.compress(f"{text}EN\n".encode())
    sites = read(packed[: len(packed) // 2], "cut.evta.gz").sites
    assert 700 < len(sites) < 1300 and f"{len(sites)} events were read" in caplog.text
    assert sites.event.tolist() == list(range(len(sites))) and set(np.diff(sites.offsets)) == {2}


def test_included_and_continued_files(read, tmp_path, caplog):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "a.evta").write_text(EVTA.replace("EN\n", "SE\nNF b.evta\n"))
    (tmp_path / "parts" / "b.evta.gz").write_bytes(gzip.compress(EVTA.replace("ID ", "ID 1").encode()))
    (tmp_path / "c d.evta").write_text(EVTA)
    events = read("Type EVTA\nIN parts/a.evta\nIN c d.evta\n")
    assert events.sites.event.tolist() == [7, 9, 17, 19, 7, 9] and not events.cut_short
    assert "2 events repeat" in caplog.text
    (tmp_path / "c d.evta").write_text(EVTA.replace("100.5", "x"))
    with pytest.raises(InputError, match=r"c d\.evta, line 7"):
        read("IN parts/a.evta\nIN c d.evta\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("event,x_mm\n1,2\n", "no SE line"),
        ("Type sim\nSTARTBINARYSTREAM\n", "binary"),
        ("Type dat\nSE\nID 1\nUH 3 4\nEN\n", "no HT or ET"),
        ("IN gone.sim\n", "line 1.*not there"),
        ("\nIN events.txt\n", "line 2.*read already"),
        (EVTA.replace("100.5", "100,5"), "line 7.*'100,5', not a finite"),
        (EVTA.replace("200.25", "nan"), "line 8.*not a finite"),
        (EVTA.replace(";2.5", ""), "line 8.*9 numbers"),
        (EVTA.replace(";2.5", ";2.5;1;2"), "line 8.*9 numbers"),
        (EVTA.replace(";2.5", ";-2.5"), "line 8.*negative error"),
        (EVTA.replace("ID 9", "ID nine"), "line 10.*whole number"),
        (EVTA.replace("ID 9\n", ""), "line 9.*no ID"),
        (EVTA.replace("SE\nID 9", "ID 9"), "line 9.*second ID"),
        (EVTA.replace("SE\nID 7", "ID 7"), "line 6.*outside any event"),
        (EVTA.replace("SE\nID 9", "SE x\nID 9"), "line 9.*plain SE"),
        (EVTA.replace("1835478000.5", "noon"), "line 11.*time in seconds"),
        (SIM.replace("   2.00000", ""), "line 8.*empty field"),
        (SIM.replace("; 120.00000;1.5e-09;2;3", ""), "line 8.*at least 5"),
        (TRA.replace("CH 1", "CH 2"), "line 14.*count of sites"),
        (TRA.replace("SQ 2", "SQ 3"), "line 8.*number of CH"),
        (TRA.replace("ET PA", "ET XX"), "line 16.*types"),
        (TRA.replace("PP 7 8 9\n", ""), "line 21.*no PP"),
        (TRA.replace("CT 0.5 0.75", "CT"), "line 9.*1 or 2"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_bad_files_are_refused_with_the_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@st.composite
def ordered_sites(draw):
    counts = np.array(draw(st.lists(st.integers(0, 5), max_size=6)), int)
    events, rows, rng = len(counts), counts.sum(), np.random.default_rng(draw(st.integers(0, 99)))

    def per_event(values, dtype):
        return np.array(draw(st.lists(values, min_size=events, max_size=events, unique=True)), dtype)

    direction = rng.normal(size=(rows, 3))
    sites = Sites(
        offsets=ragged.offsets_from_counts(counts),
        event=per_event(st.text(), object) if draw(st.booleans()) else per_event(st.integers(-1, 2**63 - 1), np.int64),
        xyz_mm=rng.normal(size=(rows, 3)) * 10 ** rng.uniform(-5, 4, (rows, 1)),
        energy_keV=10 ** rng.uniform(-2, 4, rows),
        sigma_mm=rng.random((rows, 3)),
        sigma_keV=rng.random(rows),
        direction=direction / np.linalg.norm(direction, axis=1, keepdims=True),
        cone68_deg=rng.uniform(1, 170, rows),
        time_ns=per_event(st.integers(0, 2 * 10**18), np.int64),
    )
    order = np.array(
        [i for count in counts for i in (rng.permutation(count) if rng.random() < 0.8 else [-1] * count)], int
    )
    total_keV = ragged.sum_rows(sites.offsets, sites.energy_keV) + rng.random(events)
    return sites, Ordering(order, total_keV, np.full(events, 5.0), *np.ones((2, events)), rng.normal(size=(events, 2)))


def assert_alike(found, expected, names):
    assert list(map(str, found.event)) == list(map(str, expected.event))
    assert found.offsets.tolist() == expected.offsets.tolist()
    assert not len(expected) or found.time_ns.tolist() == expected.time_ns.tolist()
    for name in names if len(expected.energy_keV) else ():
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), rtol=0, atol=1e-6)


@given(ordered_sites(), st.sampled_from(["a.evta", "a.evta.gz"]))
def test_evta_round_trip(tmp_path_factory, drawn, name):
    write_evta(path := tmp_path_factory.mktemp("evta") / name, drawn[0])
    assert path.read_bytes().startswith(b"\x1f\x8b" if name.endswith("gz") else b"Type EVTA\nVersion 200\n")
    assert_alike(read_megalib(path).sites, drawn[0], ["xyz_mm", "energy_keV", "sigma_mm", "sigma_keV"])


@given(ordered_sites())
def test_tra_round_trip(tmp_path_factory, drawn):
    sites, ordering = drawn
    write_tra(path := tmp_path_factory.mktemp("tra") / "a.tra.gz", sites, ordering)
    events, alone = read_megalib(path), np.diff(sites.offsets) == 1
    expected = sites.in_order(np.where(alone[ragged.owners(sites.offsets)], 0, ordering.order))
    assert_alike(events.sites, expected, ["xyz_mm", "energy_keV"])
    counts = np.diff(expected.offsets)
    assert events.event_type.tolist() == [["UN", "PH", "CO"][min(count, 2)] for count in counts]
    if (compton := counts > 1).any():
        np.testing.assert_allclose(events.scores[compton], ordering.scores[compton], rtol=1e-6)
        np.testing.assert_allclose(events.energy_keV[compton], ordering.energy_keV[compton], atol=1e-6)
        first = expected.offsets[:-1][compton]
        for name in ("sigma_mm", "sigma_keV", "direction", "cone68_deg"):
            np.testing.assert_allclose(getattr(events.sites, name)[first], getattr(expected, name)[first], atol=1e-4)


def ordering_of(events):
    sigma_keV = np.sqrt(ragged.sum_rows(events.sites.offsets, events.sites.sigma_keV**2))
    return Ordering(events.order, events.energy_keV, sigma_keV, *np.ones((2, len(events))), events.scores)


def test_writing_refuses_what_megalib_would_misread_and_leaves_no_file(read, tmp_path):
    events, path = read(TRA), tmp_path / "out" / "a.tra"
    sites, ordering = events.sites, ordering_of(events)
    for write, message in [
        (lambda: write_evta(path, dataclasses.replace(sites, time_ns=np.array([0, -1, 0]))), "event 2 is at -1 ns"),
        (lambda: write_evta(path, dataclasses.replace(sites, time_ns=np.zeros(3))), "whole numbers"),
        (lambda: write_evta(path, dataclasses.replace(sites, event=np.array(["a", "b", "c" * 999]))), "too long"),
        (lambda: write_evta(path, sites, geometry="a\nSE"), "one line"),
        (lambda: write_tra(path, sites, ordering._replace(order=np.zeros(2))), "order has shape"),
        (lambda: write_tra(path, sites, ordering._replace(energy_keV=np.full(3, np.nan))), "event 1.*not finite"),
    ]:
        with pytest.raises(InputError, match=message):
            write()
    assert not list(tmp_path.glob("out/*"))


def test_names():
    assert [is_megalib_name(name) for name in ("a.sim", "a.TRA.gz", "a.csv.gz", "extra")] == [True, True, False, False]


SAMPLES = [
    ("ObsTime_1sec_complete.inc1.id1.tra.gz", 21, 59, 11003748),
    ("ObsTime_1sec_incomplete.inc1.id1.tra.gz", 21, 59, 11003748),
    ("cosipy_crab10sec.tra.gz", 621, 1918, 1835478000004037857),
]


@pytest.mark.parametrize(("name", "count", "sites", "first_ns"), SAMPLES)
def test_revans_own_files_open(reference, caplog, name, count, sites, first_ns):
    events = read_megalib(reference / "megalib" / name)
    assert (len(events), len(events.order), events.sites.time_ns[0]) == (count, sites, first_ns)
    assert (f"{count} events were read" in caplog.text) == events.cut_short == ("_complete" not in name)


@pytest.mark.parametrize("name", [SAMPLES[0][0], SAMPLES[2][0]])
def test_we_write_what_revan_wrote_line_for_line(reference, tmp_path, name):
    def event_lines(text):
        lines = [line.split() for line in text[text.index("SE\n") :].split("EN\n")[0].splitlines()]
        return [line for line in lines if line and line[0] not in ("GX", "GZ")]

    events = read_megalib(reference / "megalib" / name)
    write_tra(tmp_path / "again.tra", events.sites, ordering_of(events))
    theirs = event_lines(gzip.decompress((reference / "megalib" / name).read_bytes()).decode())
    for ours, expected in zip(event_lines((tmp_path / "again.tra").read_text()), theirs, strict=True):
        if expected[0] in ("SE", "ET", "ID", "TI", "SQ", "TL"):
            assert ours == expected
        else:
            assert ours[0] == expected[0]
            assert list(map(float, ours[1:])) == pytest.approx(list(map(float, expected[1:])), rel=1e-4, abs=1e-6)
