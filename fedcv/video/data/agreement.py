"""What real sites with cameras agree on before they train: class names, and how many clients each camera has."""

import logging
from typing import Any

from fedcv.data.policy import SAMPLES, Refusal
from fedcv.data.sites import agreed_names, common_description
from fedcv.errors import FedCVError, listing, require
from fedcv.video.data.splits import NO_LABELS, allot_clients
from fedcv.video.io.manifest import distinct

FADING = "No training clip has the label %s, which the model knows. A network forgets it unless some are kept."
_log = logging.getLogger("fedcv")


def agree_on_clips(
    offers: dict[str, dict[str, Any]], num_clients: int | None, by_label: bool, known: list[str] | None = None
) -> dict[str, Any]:
    """An offer has a ``description``, ``cameras``, the training ones' ``lots``, and by option the ``absent`` names.

    ``known`` has the classes of the model that the run starts from.
    """
    description = common_description(offers, apart_from=("classes", "unlabelled", "client_cameras"))
    owners: dict[str, str] = {}
    for site, offer in offers.items():
        for camera in offer["cameras"]:
            require(
                owners.setdefault(camera, site) == site,
                f"Sites {owners[camera]} and {site} both have a camera {camera}. Give each camera its own name.",
            )
    for option in next(iter(offers.values()))["absent"]:
        if nowhere := set.intersection(*(set(offer["absent"][option]) for offer in offers.values())):
            raise FedCVError(f"data.{option} names {listing(distinct(nowhere))}, which no site has.")
    lots = {camera: count for offer in offers.values() for camera, count in offer["lots"].items()}
    require(lots, "No site has a clip to train on. Check data.unseen_cameras, the subjects and the split column.")
    require(any(offer["labelled"] for offer in offers.values()), NO_LABELS)
    clients = allot_clients({camera: lots[camera] for camera in distinct(lots)}, num_clients, by_label)

    description["classes"] = agreed_names({site: o["description"]["classes"] for site, o in offers.items()}, "label")
    if not (description["classes"] or known):
        raise Refusal.of("No site has enough clips of any class to name it", SAMPLES)
    if fading := set(known or ()) - set(description["classes"]):
        _log.warning(FADING, listing(distinct(fading)))
        description["classes"] = distinct([*description["classes"], *fading])
    if any(offer["description"].get("unlabelled") for offer in offers.values()):
        description["unlabelled"] = True
    if "client_cameras" in description:
        description["client_cameras"] = [camera for camera, count in clients.items() for _ in range(count)]
    return {"description": description, "clients": clients}
