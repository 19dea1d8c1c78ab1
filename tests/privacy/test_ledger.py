"""A site's budget belongs to its key. Only moving the ledger away renews it."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcv import FedCVError, Site
from fedcv.storage.vault import LEDGER, Budget, SiteVault, folder_without_keys

TERMS = [8.0, 1e-5, 0.0]


def opened(runs="runs", data="x", seed=0, **clients):
    vault = SiteVault(Path("keys"), Path(runs))
    vault.open_for([Site(name, [], samples, fingerprint=data) for name, samples in clients.items()], seed)
    return vault


def spend(vault, **shares):
    for client, share in shares.items():
        vault.take(client, {LEDGER: {"terms": torch.tensor(TERMS, dtype=torch.float64), "spent": torch.tensor(share)}})
    vault.flush()
    return vault


def spent(vault):
    return {client: ledger["spent"] for client, ledger in vault.ledgers.items()}


def test_no_folder_name_or_row_renews_the_budget():
    spend(opened(a=10, b=20), a=0.25, b=0.75).close()
    assert spent(opened("elsewhere", a=10, b=20)) == {"a": 0.25, "b": 0.75}
    for changed in ({"a": 11}, {"data": "y"}, {"seed": 1}):
        assert spent(opened(**{"a": 10, "b": 20} | changed)) == {"a": 0.75, "b": 0.75}
    assert spent(opened(p=10, q=10, r=10)) == dict.fromkeys("pqr", 0.75)
    spend(opened(whole=30), whole=1.0).close()
    assert spent(opened(a=10, b=20)) == {"a": 1, "b": 1}


def test_two_runs_cannot_both_spend():
    first, second, third = opened(a=10), opened("other", a=10), opened("third", a=10)
    assert not Path("keys").exists()
    spend(first, a=0.5)
    with pytest.raises(FedCVError, match="Another run is spending"):
        spend(second, a=0.25)
    first.close()
    with pytest.raises(FedCVError, match="has changed during this run"):
        spend(third, a=0.25)
    assert spent(opened(a=10)) == {"a": 0.5}


def earlier(folder, terms=TERMS, **shares):
    """As the first release left it in a site's folder."""
    ledgers = {client: {"terms": terms, "spent": share} for client, share in shares.items()}
    Path(folder).mkdir()
    content = {"format_version": 1, "clients": dict.fromkeys(shares, 10), "ledgers": ledgers}
    Path(folder, "ledger.json").write_text(json.dumps(content))
    return folder


def test_ledgers_in_folders_of_runs_are_taken_over_once_and_add_up():
    opened(earlier("one", a=0.25, b=0.5), a=10, b=10).close()
    assert not Path("one/ledger.json").exists()
    assert spent(opened("one", a=10, b=10)) == {"a": 0.25, "b": 0.5}
    opened(earlier("two", renamed=0.125), a=10, b=10).close()
    assert spent(opened(a=10, b=10)) == {"a": 0.375, "b": 0.625}
    opened(earlier("three", [1.0, 1e-5, 0.0], a=0.125, b=0.125), a=10, b=10).close()
    assert spent(opened(a=10, b=10)) == {"a": 1, "b": 1}


def test_a_ledger_that_cannot_be_read_or_written_stops_the_site():
    vault = opened(a=10)
    Path("keys").write_text("")
    with pytest.raises(FedCVError, match="cannot be recorded in keys"):
        spend(vault, a=0.5)
    Path("keys").unlink()
    for text in ("", '{"format_version": 1, "clients": {}, "ledgers": {"a": 1}}'):
        Path("keys").mkdir(exist_ok=True)
        Path("keys/ledger.json").write_text(text)
        with pytest.raises(FedCVError, match="is damaged"):
            opened(a=10)


def test_without_keys_it_belongs_to_the_name_and_the_place_of_the_data(monkeypatch):
    here = folder_without_keys("a", "data.csv")
    Path("inner").mkdir()
    monkeypatch.chdir("inner")
    assert here == folder_without_keys("a", "../data.csv")
    assert here not in (folder_without_keys("b", "../data.csv"), folder_without_keys("a", "data.csv"))


def private_run(records, trained=None, epsilon=8.0, share=1.0, budget=None, resumes=False, client=0.0):
    """Spend on the records that may be used. Return those, and the share that their client began with."""
    vault, terms = SiteVault(Path("keys"), Path("runs"), budget), [epsilon, 1e-5, client]
    barred = vault.spent(list(records), terms, resumes)
    used, before = "".join(record for record in trained or records if record not in barred), None
    if used or not (records or barred):
        vault.open_for([Site("a", [], len(used), fingerprint=used, records=tuple(used))], 0)
        before = spent(vault).get("a", 0)
        entry = {"terms": terms, "spent": min(1, before + share)}
        vault.take("a", {LEDGER: {name: torch.tensor(value, dtype=torch.float64) for name, value in entry.items()}})
        vault.flush()
    vault.close()
    return used, before


def test_each_record_has_its_own_budget():
    assert private_run("abc", trained="ab") == ("ab", 0)
    assert private_run("abc", trained="ab", resumes=True) == ("ab", 1)
    assert private_run("abcd", share=0.25) == ("cd", 0)
    assert private_run("abcd", epsilon=4) == ("", None)  # which does not cost the run that was cut short its rest
    assert SiteVault(Path("keys"), Path("runs")).share_left(list("abcde")) == (0.75 + 0.75 + 1) / 5
    assert private_run("abcd") == ("cd", 0.25)
    assert private_run("") == private_run("", client=1.0) == ("", None)
    assert private_run("abcde", epsilon=2, budget=Budget(10, 1e-4)) == ("abcde", 0)
    assert private_run("abcde", epsilon=2, budget=Budget(10, 1e-4)) == ("e", 0)
    assert private_run("abcde", epsilon=2, budget=Budget(10, 2e-5)) == ("", None)


def test_a_ledger_of_the_last_release_covers_the_records_that_are_there_when_it_is_opened():
    earlier("keys", a=1.0)
    assert private_run("ab", trained="a") == ("", None)
    assert private_run("abc") == ("c", 0)


def test_no_new_record_renews_a_whole_clients_budget():
    private_run("", client=1.0)
    assert private_run("ab") == private_run("abc", budget=Budget(99, 1)) == ("", None)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sets(st.sampled_from("abc"), min_size=1), st.sampled_from([1, 3]), st.booleans()), max_size=6)
)
def test_no_sequence_of_runs_takes_a_record_over_its_budget(runs):
    Path("keys/ledger.json").unlink(missing_ok=True)
    paid = Counter()
    for records, epsilon, cut_short in runs:
        used, before = private_run(sorted(records), None, epsilon, share := 0.5 if cut_short else 1, Budget(4, 1))
        paid.update({record: epsilon * min(share, 1 - before) for record in used})
    assert max(paid.values(), default=0) <= 4
