"""A secure sum counts sites, however many clients each has, and a signature holds for one client in one sum."""

import hashlib
from types import SimpleNamespace

import pytest
import torch

import fedcv
from callbacks import ClientDP, SecureSum
from fedcv import Callback, FedCVError
from fedcv.privacy import noise_for, secure_site
from fedcv.privacy.primitives import as_tensor
from tests.helpers import Quadratic, Quadratics, Tapped

TARGETS = [[1.0], [2], [4], [8], [16], [32]]


class Signer:
    """It stands in for a site's key. A proof is the site's letter, and a hash of that and the content."""

    def __init__(self, site):
        self.site = site.encode()

    def sign(self, content):
        return self.site + hashlib.sha256(self.site + content).digest()

    def verify(self, proof, content):
        return proof[:1] if proof[1:33] == hashlib.sha256(proof[:1] + content).digest() else None


class AtSites(Tapped):
    """``sites`` has a letter for each client. Those in ``lost`` do not answer in training."""

    def __init__(self, sites, lost=(), callbacks=(), **options):
        class Places(Callback):
            def on_eligibility(self, server):
                server.sites.update(enumerate(sites))

        super().__init__(**{"rounds": 1, **options}, wire="fp32", stack_clients=1, callbacks=[Places(), *callbacks])
        self.letters, self.lost = sites, lost

    def _connect(self, local):
        self.loop = local.worker.loop
        return super()._connect(local)

    def deliver(self, call, messages):
        for site, message in messages:
            self.loop.identity = Signer(self.letters[site])
            if call.exchange != "train" or site not in self.lost:
                yield from super().deliver(call, [(site, message)])


def mean_at(sites, lost=(), targets=TARGETS, *others):
    AtSites(sites, lost, [SecureSum(), *others]).fit(model := Quadratic(), Quadratics(targets))
    return 10 * model.w.item()


def test_the_threshold_counts_sites():
    assert mean_at("aaaabc") == pytest.approx(63 / 6)
    assert mean_at("aaaabc", lost=(0, 1, 2, 3)) == pytest.approx(24)
    assert mean_at("aaabbb", lost=(1, 2, 5)) == pytest.approx(25 / 3)
    with pytest.raises(FedCVError, match="only 1 of 3 sites are left"):
        mean_at("aaaabc", lost=(4, 5))
    with pytest.raises(FedCVError, match="only 1 of the sites"):
        mean_at("aaaaaa")


def test_a_site_stays_in_the_sum_if_the_client_that_holds_its_shares_diverges():
    assert mean_at("aaabbb", (), [[torch.nan], *TARGETS[1:]]) == pytest.approx(62 / 5)


def test_a_site_without_all_of_its_noise_does_not_count():
    with pytest.raises(FedCVError, match="only 1 of 2 sites are left"):
        mean_at("aaabbb", (5,), TARGETS, ClientDP())


def test_a_draw_of_clients_holds_two_sites():
    trainer = AtSites("aaaaab", callbacks=[SecureSum()], participation=1 / 3, rounds=4, seed=0)
    trainer.fit(Quadratic(), Quadratics(TARGETS))
    assert [sent.site for sent in trainer.trained()][1::2] == [5] * 4


@pytest.mark.parametrize(("sites", "variances"), [("aaaaab", 2), ("aaabbc", 3), ("aabcde", 5 / 3)])
def test_the_noise_suffices_without_that_of_any_one_site(sites, variances):
    """With a threshold of t, each site adds 1 / (t − 1) of the variance."""
    model, stack = Quadratic((0.0,) * 20_000), [ClientDP(2), SecureSum()]
    AtSites(sites, callbacks=stack).fit(model, Quadratics(torch.zeros(6, 20_000)))
    assert model.w.std().item() == pytest.approx(noise_for(2, 1e-5) * variances**0.5 / 6, rel=0.03)


def meet(sites="abc", exchange="train"):
    """Clients that have announced their keys, and the list that an honest server would send them."""
    plan = fedcv.Trainer().plan
    clients = [
        SimpleNamespace(id=i, round=1, exchange="train", plan=plan, identity=Signer(site), secrets={"other": 1})
        for i, site in enumerate(sites)
    ]
    for client in clients:
        client.secret_bytes = lambda count, i=client.id: bytes(range(i, i + count))
    replies = [secure_site.announce(client, {"exchange": as_tensor(exchange.encode())}) for client in clients]
    keys, proofs = (torch.stack([reply[name] for reply in replies]) for name in ("keys", "proof"))
    return clients, {"ids": torch.arange(len(sites)), "keys": keys, "proofs": proofs, "threshold": torch.tensor(2)}


def share(client, given):
    return secure_site.share(client, given, SecureSum().fewest)


def test_a_signature_holds_for_one_client_round_and_exchange():
    (first, *_), given = meet()
    with pytest.raises(FedCVError, match="client 2 in the secure sum are not signed"):
        share(first, given | {"ids": torch.tensor([0, 2, 1])})
    stale = meet(exchange="norms")[1]["proofs"]
    with pytest.raises(FedCVError, match="client 1 in the secure sum are not signed"):
        share(first, given | {"proofs": torch.cat([given["proofs"][:1], stale[1:]])})
    share(first, given)
    for changed in ({"round": 2}, {"exchange": "norms"}):
        with pytest.raises(FedCVError, match="the keys of another sum"):
            secure_site.mask(SimpleNamespace(**vars(first) | changed), given, [])


def test_a_site_that_signs_for_other_clients_counts_once():
    clients, given = meet("aab")
    with pytest.raises(FedCVError, match="a threshold of 2 for 1 sites"):
        share(clients[0], {name: t[:2] if t.ndim else t for name, t in given.items()})
    resigned = given | {"proofs": meet("abb")[1]["proofs"]}
    with pytest.raises(FedCVError, match="other keys as this client's"):
        share(clients[1], resigned)
    # The first client takes the second for one of b's. Then it cannot open the boxes of those who know better.
    boxes = [share(client, told)["boxes"][0] for client, told in zip(clients, (resigned, given, given), strict=True)]
    with pytest.raises(FedCVError, match="shares that client 1 did not make"):
        secure_site.mask(clients[0], {"ids": given["ids"], "boxes": torch.stack(boxes)}, [])


def test_a_sum_leaves_the_secrets_of_others_and_none_of_its_own():
    clients, given = meet()
    boxes = torch.stack([share(client, given)["boxes"] for client in clients], 1)
    secure_site.mask(clients[0], {"ids": given["ids"], "boxes": boxes[0]}, [])
    assert len(secure_site.unmask(clients[0], given)["shares"]) == 3 and clients[0].secrets == {"other": 1}
